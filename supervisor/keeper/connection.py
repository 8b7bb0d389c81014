"""The front's one connection to a keeper on another host: calls, replies and heartbeats, over ZeroMQ with CURVE.

A connection is never repaired. Once it breaks or falls silent, the front counts the host as lost, and the keeper kills
its ranks and exits. So no call or reply from before a loss can arrive after it.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any

import zmq
from msgspec import Raw, msgpack
from zmq.asyncio import Context
from zmq.auth.asyncio import AsyncioAuthenticator

from rankguard.rpc.keeper import Call, Endpoint, HostLostError, KeeperCall, PlayDead, R, Reply
from rankguard.supervisor.clock import RunClock

MAX_MESSAGE_BYTES = 1 << 24
BEAT = b""
BEAT_SECONDS = 0.1

Handler = Callable[[Call[Any]], Awaitable[object]]


def _context() -> Context:
    """A broken connection takes its linger when it breaks. Set only at the close, the close could wait for ever."""
    context = Context()
    context.setsockopt(zmq.LINGER, 0)
    return context


async def _beat_until_silence(beat: Callable[[], Awaitable[object]], heard: asyncio.Event, seconds: float) -> None:
    """Sends heartbeats until the other end is silent for `seconds`. Time in which we did not run does not count."""
    clock, heard_at = RunClock(), 0.0
    while clock.now() - heard_at <= seconds:
        await beat()
        await asyncio.sleep(min(BEAT_SECONDS, seconds / 10))
        if heard.is_set():
            heard.clear()
            heard_at = clock.now()


class Connection:
    """The front's end."""

    def __init__(self, endpoint: Endpoint, keys: tuple[bytes, bytes], silence_seconds: float) -> None:
        self.loss: str | None = None
        self.address, self.port = endpoint.address, endpoint.port
        self._ids = count()
        self._replies: dict[int, asyncio.Future[Raw | None]] = {}
        self._heard = asyncio.Event()
        self._context = _context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.curve_serverkey = endpoint.public_key.encode()
        self._socket.curve_publickey, self._socket.curve_secretkey = keys
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        self._socket.reconnect_ivl = -1
        self._socket.sndhwm = 0  # No limit on the queue, so that a send never waits.
        self._breaks = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._socket.connect(f"tcp://{endpoint.address}:{endpoint.port}")
        watches = self._receive(), self._watch_for_break(), self._watch_for_silence(silence_seconds)
        self._tasks = [asyncio.create_task(watch) for watch in watches]

    def send(self, call: Call[Any]) -> int:
        call_id = next(self._ids)
        if not self.loss:
            self._socket.send(msgpack.encode((call_id, call)))
        return call_id

    async def call(self, call: Call[R]) -> R:
        """A call has no deadline while the keeper's heartbeats come. Raises HostLostError once they stop."""
        if not self.loss:
            call_id = self.send(call)
            reply = self._replies[call_id] = asyncio.get_running_loop().create_future()
            try:
                if (value := await reply) is not None:
                    return call.decode_result(value)
            finally:
                del self._replies[call_id]
        raise HostLostError(f"the keeper on {self.address} {self.loss}")

    def close(self, reason: str = "was dismissed") -> None:
        if self.loss:
            return
        self.loss = reason
        for task in self._tasks:
            task.cancel()
        for call_id in self._replies:
            self._settle(call_id, None)
        self._socket.disable_monitor()
        self._context.destroy()

    def _settle(self, call_id: int, value: Raw | None) -> None:
        if (reply := self._replies.get(call_id)) and not reply.done():
            reply.set_result(value)

    async def _receive(self) -> None:
        while not self.loss:
            payload = await self._socket.recv()
            self._heard.set()
            if payload != BEAT:
                reply = msgpack.decode(payload, type=Reply)
                if reply.failure:
                    self.close(f"failed: {reply.failure}")
                self._settle(reply.id, reply.value)

    async def _watch_for_break(self) -> None:
        await self._breaks.recv_multipart()
        self.close("closed or refused the connection")

    async def _watch_for_silence(self, seconds: float) -> None:
        await _beat_until_silence(lambda: self._socket.send(BEAT), self._heard, seconds)
        self.close(f"was silent for {seconds:g} s")


class Listener:
    """The keeper's end, which admits only the holder of one key."""

    def __init__(self, address: str, front_key: str) -> None:
        self.is_mute = False  # An injected fault.
        self._front_key = front_key.encode()
        self._front: bytes | None = None
        self._heard = asyncio.Event()
        self._context = _context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._guard = AsyncioAuthenticator(self._context)
        self._guard.configure_curve_callback(credentials_provider=self)
        self._guard.start()
        public_key, self._socket.curve_secretkey = zmq.curve_keypair()
        self._socket.curve_server = True
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        self._socket.router_mandatory = True  # A send then fails once the front's connection has closed.
        self._socket.sndhwm = 0
        self._socket.bind(f"tcp://{address}:*")
        port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.endpoint = Endpoint(address, port, public_key.decode())

    def callback(self, _domain: str, key: bytes) -> bool:
        """ZeroMQ's authenticator calls this to ask whether a key may connect."""
        return key == self._front_key

    async def serve(self, handle: Handler, lease_seconds: float) -> None:
        """Returns once the front has closed its connection, or has been silent for the length of the lease."""
        receiving = asyncio.create_task(self._receive(handle))
        try:
            with suppress(zmq.ZMQError):
                await _beat_until_silence(lambda: self._send(BEAT), self._heard, lease_seconds)
        finally:
            receiving.cancel()
            self._guard.stop()
            self._context.destroy()

    async def _receive(self, handle: Handler) -> None:
        async with asyncio.TaskGroup() as calls:
            while True:
                self._front, payload = await self._socket.recv_multipart()
                if not self.is_mute:
                    self._heard.set()
                    if payload != BEAT:
                        calls.create_task(self._answer(handle, *msgpack.decode(payload, type=tuple[int, KeeperCall])))

    async def _answer(self, handle: Handler, call_id: int, call: Call[Any]) -> None:
        self.is_mute = self.is_mute or isinstance(call, PlayDead)
        try:
            reply = Reply.of(call_id, await handle(call))
        except Exception as error:
            reply = Reply.of(call_id, failure=f"{type(error).__name__}: {error}")
        with suppress(zmq.ZMQError):
            await self._send(msgpack.encode(reply))

    async def _send(self, payload: bytes) -> None:
        if self._front and not self.is_mute:
            await self._socket.send_multipart([self._front, payload])
