"""uvicorn's server, with a limit on connections that leaves recovery the file descriptors it needs."""

import asyncio
import fcntl
import ipaddress
import resource
import socket
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from rankguard.api import limits
from rankguard.api.http.app import server_options
from rankguard.api.http.outlets import Outlet, SendQueue
from rankguard.api.http.upgrades import NoUpgradeProtocol
from rankguard.spec.settings.schema import HttpSettings, Settings

# Descriptors for the front's own files and sockets, a new zygote, and the links to old and new groups' ranks.
RESERVED_DESCRIPTORS, RESERVED_FOR_EACH_RANK = 96, 16
GATEWAY_SOCKETS_EACH = 3  # A request has the client's socket, and two replicas' sockets during a hand-over.
LAST_WRITES_SECONDS = 2
# A drain closes idle connections after this long. A busy one is closed by its next answer, which loses no request.
DRAINING_IDLE_SECONDS = 0.5
# Kept low, since a connection that is dropped to make room keeps its descriptor until the loop's next turn.
ACCEPTS_IN_A_TURN = 8
# Without this limit, Linux buffers megabytes for each client that stops reading. Bytes in flight do not count.
MAX_UNSENT_BYTES = 2**17
_TCP_NOTSENT_LOWAT = 25  # Some builds of Python lack this constant.
_SIOCOUTQNSD = 0x894B  # Asks Linux how many of a socket's bytes it has not sent.
_FULL = b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 2\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class HttpServer(uvicorn.Server):
    """Accepts connections itself, since uvicorn learns of a connection only after its TLS handshake."""

    def __init__(self, settings: HttpSettings, app: ASGIApp, listener: socket.socket) -> None:
        options = server_options(settings)
        options["timeout_graceful_shutdown"] = LAST_WRITES_SECONDS + 1  # By then `shutdown` has dropped every client.
        super().__init__(uvicorn.Config(app, ws="none", lifespan="off", log_config=None, access_log=False, **options))
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if isinstance(settings, Settings):
            room = descriptors - RESERVED_DESCRIPTORS - RESERVED_FOR_EACH_RANK * settings.tensor_parallel_size
        else:
            room = (descriptors - RESERVED_DESCRIPTORS) // GATEWAY_SOCKETS_EACH
        self.max_connections = min(max(room, descriptors // 8), limits.MAX_CONNECTIONS)
        self.connections: set[Connection] = set()
        # The connections that wait for their client, each with the time when it began to wait, oldest first.
        self.idle: OrderedDict[Connection, float] = OrderedDict()  # These wait for a request's head.
        self.slow: OrderedDict[Connection, float] = OrderedDict()  # These wait for a body, or for the client to read.
        self.send_queue = SendQueue()
        self.app_state = {"on_loopback": ipaddress.ip_address(listener.getsockname()[0]).is_loopback}
        self.is_draining = False
        self._listener = listener

    @property
    def answering(self) -> int:
        """How many connections still have a response to send."""
        return sum(connection.owes_bytes and not connection.is_endless for connection in self.connections)

    def drain(self) -> None:
        """Stops keeping connections alive, so that clients reconnect through their load balancer."""
        self.is_draining = True
        for connection in self.connections:
            connection.stop_keeping_alive()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The command handles signals, since /health must go on answering while requests drain.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        def drop_all() -> None:
            for connection in list(self.connections):
                connection.drop()

        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        for connection in [connection for connection in self.connections if connection.is_endless]:
            connection.drop()
        asyncio.get_running_loop().call_later(LAST_WRITES_SECONDS, drop_all)
        await super().shutdown([self._listener])
        drop_all()

    async def _accept(self) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # For example, the host is out of descriptors or memory.
                await asyncio.sleep(0.1)
                continue
            self._take(client)
            # A turn of a busy loop lasts a whole step, in which several clients may come.
            with suppress(OSError):
                for _ in range(ACCEPTS_IN_A_TURN - 1):
                    self._take(self._listener.accept()[0])

    def _take(self, client: socket.socket) -> None:
        client.setblocking(False)
        if len(self.connections) >= self.max_connections and (useless := self._least_useful()):
            useless.drop()
        if len(self.connections) < self.max_connections:
            Connection(self, client)
            return
        with client, suppress(OSError):
            if not self.config.ssl:
                client.send(_FULL)
                client.recv(limits.MAX_HEAD_BYTES)  # Unread bytes would turn the close into a reset.

    def _least_useful(self) -> "Connection | None":
        for waiting, seconds in ((self.idle, 0), (self.slow, limits.SLOW_CLIENT_SECONDS)):
            if (oldest := next(iter(waiting), None)) and time.monotonic() - waiting[oldest] >= seconds:
                return oldest
        return None


class Connection(NoUpgradeProtocol):
    """Tells the server what the connection waits for, and times out a request's head.

    uvicorn's own idle timer is not enough: it starts only after an answer, and any byte cancels it.
    """

    def __init__(self, server: HttpServer, client: socket.socket) -> None:
        super().__init__(server.config, server.server_state, server.app_state)
        self._owner = server
        self._client = client
        self._outlet: Outlet | None = None
        self._head_bytes = 0
        self._head_timer: asyncio.TimerHandle | None = None
        server.connections.add(self)
        self._note_state()
        self._opening = asyncio.create_task(self._open())

    @property
    def owes_bytes(self) -> bool:
        """Whether a request that has fully arrived still has some of its response to be sent."""
        return not self.cycle.more_body if self._has_request else self._has_unsent_bytes

    @property
    def is_endless(self) -> bool:
        return self._has_request and "endless" in self.cycle.scope

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _has_unsent_bytes(self) -> bool:
        if self.transport is None:
            return False
        if self.config.ssl:  # The transport counts only what is not yet encrypted.
            with suppress(OSError, ValueError):
                if any(fcntl.ioctl(self._client, _SIOCOUTQNSD, bytes(4))):
                    return True
        return self.transport.get_write_buffer_size() > 0

    def stop_keeping_alive(self) -> None:
        if self._has_request:
            self.cycle.keep_alive = False
        elif self.cycle is not None and not self._head_bytes:
            self._cancel_timer()
            self._head_timer = self.loop.call_later(DRAINING_IDLE_SECONDS, self._time_out)

    def drop(self) -> None:
        self._forget()
        if self.transport is not None:
            self.transport.abort()
        else:
            with suppress(OSError):
                self._client.shutdown(socket.SHUT_RDWR)

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > limits.MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's head is larger than {limits.MAX_HEAD_BYTES} bytes.")
        self._note_state()

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= limits.MAX_PIPELINED:
            raise OverflowError  # The parser stops, and uvicorn answers 400.
        self._head_bytes = 0
        super().on_headers_complete()
        if self._owner.is_draining:
            self.stop_keeping_alive()
        if self._outlet is None:
            plain = None if self.config.ssl else self._client
            self._outlet = Outlet(self._owner.send_queue, self.flow, self.transport, plain)
        self.scope["outlet"] = self._outlet  # type: ignore[typeddict-unknown-key]

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0  # The trailers of a chunked body are buffered like a head, and have the same limit.
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._note_state()

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._outlet and self._outlet.on_pause:
            self._outlet.on_pause()
        self._note_state()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._note_state()

    async def _open(self) -> None:
        try:
            self._client.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, MAX_UNSENT_BYTES)
            await self.loop.connect_accepted_socket(lambda: self, self._client, ssl=self.config.ssl)
        except OSError:  # The handshake failed.
            self._forget()
            self._client.close()

    def _note_state(self) -> None:
        server = self._owner
        if self not in server.connections:
            return
        self._stop_waiting()
        if self._has_request:
            if self.cycle.more_body or self.flow.write_paused:
                server.slow[self] = time.monotonic()
            self._cancel_timer()
        else:
            (server.slow if self._has_unsent_bytes else server.idle)[self] = time.monotonic()
            self._head_timer = self._head_timer or self.loop.call_later(self.timeout_keep_alive, self._time_out)

    def _time_out(self) -> None:
        if self._has_unsent_bytes:
            self.transport.close()  # This closes once the bytes are sent.
        else:
            self.drop()

    def _forget(self) -> None:
        self._owner.connections.discard(self)
        self._stop_waiting()
        self._cancel_timer()

    def _stop_waiting(self) -> None:
        self._owner.idle.pop(self, None)
        self._owner.slow.pop(self, None)

    def _cancel_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
