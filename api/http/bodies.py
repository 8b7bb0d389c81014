"""The bodies of requests and of responses."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive

from rankguard.api import limits
from rankguard.scheduler.request import RequestError

T = TypeVar("T")


class Bodies:
    """Bounds the memory of bodies that are arriving or not yet tokenized.

    When their total is too large, the largest body is refused, so that small ones still get in.
    """

    def __init__(self, largest: int) -> None:
        self.held_bytes = 0
        self._largest = largest
        self._sizes: dict[asyncio.Timeout, int] = {}  # A body is refused by making its timeout expire.

    @asynccontextmanager
    async def read(self, request: Request, extra: int = 0) -> AsyncIterator[bytes]:
        """`extra` is how many bytes a gateway may wrap around a client's body."""
        self.check_size(int(request.headers.get("content-length", 0)) - extra)
        timeout = asyncio.timeout(limits.BODY_SECONDS)
        self._sizes[timeout] = 0
        try:
            async with timeout:
                yield await self._receive(request, timeout, extra)
        except TimeoutError:
            if timeout in self._sizes:
                raise RequestError(408, f"the body did not arrive within {limits.BODY_SECONDS} s", retry=True) from None
            raise RequestError(429, "too many large bodies are arriving at once", retry=True) from None
        finally:
            self.held_bytes -= self._sizes.pop(timeout, 0)

    async def _receive(self, request: Request, timeout: asyncio.Timeout, extra: int) -> bytes:
        body = bytearray()
        async for part in request.stream():
            body += part
            self.check_size(len(body) - extra)
            if timeout in self._sizes:
                self._sizes[timeout] = len(body)
                self.held_bytes += len(part)
                self._make_room()
            if timeout not in self._sizes:
                raise TimeoutError
        timeout.reschedule(None)
        return bytes(body)

    def check_size(self, size: int) -> None:
        if size > self._largest:
            raise RequestError(413, f"the body is larger than --max-body-bytes, {self._largest}", retry=False)

    def _make_room(self) -> None:
        while self.held_bytes > max(limits.MAX_BODIES_BYTES, self._largest):
            timeout = max(self._sizes, key=self._sizes.__getitem__)
            self.held_bytes -= self._sizes.pop(timeout)
            if not timeout.expired():
                timeout.reschedule(0)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Awaits `work`, and cancels it if the client leaves. The request's body must have been read."""
    # The work runs in the caller's task. A task of its own would cost two more turns of a busy loop.
    left = asyncio.timeout(None)
    try:
        async with left:
            watching = asyncio.create_task(_expire_on_disconnect(receive, left))
            try:
                return await work
            finally:
                watching.cancel()
    except TimeoutError:
        if left.expired():
            raise ClientDisconnect from None
        raise


async def _expire_on_disconnect(receive: Receive, timeout: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    timeout.reschedule(0)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
