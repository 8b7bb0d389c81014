"""ZeroMQ sockets between the front and the ranks: one pair for steps, one for heartbeats.

Both ends hold CURVE keys that are made at launch and reach a rank only through its keeper. The server's public key is
part of the secret: without it no handshake completes. On one host the sockets have abstract names, so that not even
SIGKILL leaves a file behind.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterable

import msgspec
import zmq

from rankguard.rpc.messages import Endpoints, FromRank, ToRank

logger = logging.getLogger("rankguard")

MAX_MESSAGE_BYTES = 1 << 28
_encode = msgspec.msgpack.Encoder().encode
_decode_from_rank: Callable[[bytes], FromRank] = msgspec.msgpack.Decoder(FromRank).decode
_decode_to_rank: Callable[[bytes], ToRank] = msgspec.msgpack.Decoder(ToRank).decode
# Plain ints, because pyzmq's enums cost microseconds in each bit operation.
_EVENTS, _POLLIN, _MORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.SNDMORE)


def _identity(epoch: int, rank: int) -> bytes:
    return b"%d:%d" % (epoch, rank)


class Hub:
    """The front's end, which hands each message to the listener of its epoch, and drops any that has none."""

    def __init__(self, address: str | None) -> None:
        self.listeners: dict[int, Callable[[FromRank], None]] = {}
        self._loop = asyncio.get_running_loop()
        self._recheck_is_due = False
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)  # From the start, or a connection that broke could hold up `close`.
        server_key, server_secret = zmq.curve_keypair()
        self._steps, self._heartbeats = (self._listen(address, server_secret) for _ in range(2))
        steps, heartbeats = (socket.getsockopt_string(zmq.LAST_ENDPOINT) for socket in (self._steps, self._heartbeats))
        self.endpoints = Endpoints(steps, heartbeats, server_key, *zmq.curve_keypair())

    def send(self, ranks: Iterable[int], message: ToRank) -> None:
        payload = _encode(message)
        for rank in ranks:
            self._steps.send(_identity(message.epoch, rank), _MORE)
            self._steps.send(payload)
        # ZeroMQ's descriptor is edge-triggered, and a send may have consumed the edge of a message that came in.
        if not self._recheck_is_due:
            self._recheck_is_due = True
            self._loop.call_soon(self._recheck)

    def close(self) -> None:
        for socket in (self._steps, self._heartbeats):
            self._loop.remove_reader(socket.fileno())
        self._context.destroy()

    def _listen(self, address: str | None, secret: bytes) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(zmq.ROUTER)
        socket.curve_secretkey = secret
        socket.curve_server = True
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.router_handover = True
        socket.tcp_keepalive, socket.tcp_keepalive_idle = 1, 60  # A lost host's connections never close by themselves.
        socket.bind(f"tcp://{address}:*" if address else f"ipc://@rankguard-{secrets.token_hex(12)}")
        self._loop.add_reader(socket.fileno(), self._receive, socket)
        return socket

    def _recheck(self) -> None:
        self._recheck_is_due = False
        self._receive(self._steps)

    def _receive(self, socket: zmq.Socket[bytes]) -> None:
        # Read first and act afterwards. Acting sends steps, and ranks that are faster than the front would otherwise
        # keep this loop, and so every client and heartbeat, waiting for ever.
        payloads = []
        while not socket.closed and int(socket.get(_EVENTS)) & _POLLIN:
            payloads.append(socket.recv_multipart()[-1])
        for payload in payloads:
            try:
                message = _decode_from_rank(payload)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                logger.warning("dropped a malformed message from a rank: %s", error)
                continue
            if listener := self.listeners.get(message.epoch):
                listener(message)


class Line:
    """A rank's end of one socket, for use by one thread."""

    def __init__(self, endpoint: str, keys: Endpoints, epoch: int, rank: int) -> None:
        self._epoch = epoch
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        self._socket.set(zmq.IDENTITY, _identity(epoch, rank))
        self._socket.set(zmq.CURVE_SERVERKEY, keys.server_key)
        self._socket.set(zmq.CURVE_PUBLICKEY, keys.client_public_key)
        self._socket.set(zmq.CURVE_SECRETKEY, keys.client_secret_key)
        self._socket.connect(endpoint)

    def send(self, message: FromRank) -> None:
        self._socket.send(_encode(message))

    def poll(self, seconds: float) -> bool:
        return bool(self._socket.poll(int(seconds * 1000)))

    def receive(self) -> ToRank:
        while True:
            message = _decode_to_rank(self._socket.recv())
            if message.epoch == self._epoch:
                return message
