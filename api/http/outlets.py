"""Writes a stream's chunks to its socket, bypassing uvicorn's `send` coroutine. Most of the front's time is here."""

import asyncio
import socket
from collections.abc import Callable

from uvicorn.protocols.http.flow_control import FlowControl

from rankguard.api.work import threads_are_working


class SendQueue:
    """Holds a step's chunks for all streams until the loop's next turn, and then writes once to each connection.

    Writing each chunk at once would delay the next step, and the system calls would evict Python's data from the cache.
    """

    def __init__(self) -> None:
        self.outlets: list[Outlet] = []

    def flush(self) -> None:
        outlets, self.outlets = self.outlets, []
        # socket.send releases the GIL, so with a worker thread running it would wait after every write.
        may_release_gil = not threads_are_working()
        for outlet in outlets:
            outlet.flush(may_release_gil)


class Outlet:
    """The writing end of one connection. Every chunk of every stream on that connection goes through `put`."""

    __slots__ = ("_clear_socket", "_flow", "_pending", "_queue", "_socket", "_transport", "on_pause")

    def __init__(
        self, queue: SendQueue, flow: FlowControl, transport: asyncio.Transport, plain: socket.socket | None
    ) -> None:
        """`plain` is the transport's socket, or None under TLS."""
        self.on_pause: Callable[[], None] | None = None  # Called when the client falls behind.
        # The socket, while the transport buffers nothing that a direct write would overtake.
        self._clear_socket: socket.socket | None = None
        self._pending = b""
        self._queue, self._flow, self._transport, self._socket = queue, flow, transport, plain

    def take_over(self) -> bool:
        """Call this after uvicorn has written, before the next `put`. Returns False if the client is behind."""
        self._check_buffer()
        return not self._flow.write_paused

    def put(self, chunk: bytes) -> None:
        """Queues an HTTP chunk, which must not be empty. The flush runs before any task that is woken later."""
        if not self._pending:
            if not (outlets := self._queue.outlets):
                asyncio.get_running_loop().call_soon(self._queue.flush)
            outlets.append(self)
        self._pending += b"%x\r\n%b\r\n" % (len(chunk), chunk)

    async def send(self, chunk: bytes) -> None:
        """Waits until the client has caught up, and then writes the chunk without waiting for the queue's flush."""
        if not chunk:  # An empty HTTP chunk would end the body.
            return
        if self._flow.write_paused:
            await self._flow.drain()
        self.put(chunk)
        self.flush(may_release_gil=False)

    def flush(self, may_release_gil: bool) -> None:
        data, self._pending = self._pending, b""
        try:
            if data and may_release_gil and self._clear_socket:
                data = data[self._clear_socket.send(data) :]
        except OSError:
            pass  # The socket is full, broken or closed. The transport handles each of those.
        if data and not self._transport.is_closing():
            self._transport.write(data)
            self._check_buffer()

    def _check_buffer(self) -> None:
        self._clear_socket = None if self._transport.get_write_buffer_size() else self._socket
