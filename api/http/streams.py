"""Streamed answers. Every token of every stream goes through here, so its path is kept short."""

import logging
import types
from collections.abc import Awaitable, Generator
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Send

from rankguard.api.errors import error_body, error_response, internal_error
from rankguard.api.generation.choice import Choice
from rankguard.api.http.answers import Answer, usage
from rankguard.api.openai.schemas import StreamOptions
from rankguard.scheduler.request import RequestError

KEEP_ALIVE_SECONDS = 2.0
BACKLOG_TOKENS = 32  # A client that is further behind gets this many in a chunk.
_DONE = b"data: [DONE]\n\n"
_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger(__name__)


class StreamedAnswer(Answer):
    """While the client keeps up, a token is written by the call that brings it, since waking a task for it would
    cost more than all the rest. The task writes first and last chunks, and whatever has piled up behind a slow client.
    """

    async def _respond(self, send: Send) -> Response | None:
        options = self._job.body.stream_options or StreamOptions()
        self._send = send
        self._make_chunk = self._job.format.chunk
        self._head = b"data: " + encode(self._envelope)[:-1] + b',"choices":['
        self._extras = self._job.format.extras(self._job.prompts)
        self._running_usage = bool(options.include_usage and options.continuous_usage_stats)
        self._blocked_write: Awaitable[None] | None = None
        self._failure: Exception | None = None
        self._silent = True
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)
        try:
            if error := await self._early_error():
                return error_response(error)
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            ending = await self._write_chunks(bool(options.include_usage))
        finally:
            self._timer.cancel()
        self._abort()
        await send({"type": "http.response.body", "body": ending + _DONE})
        return None

    def _hear(self, choice: Choice) -> None:
        start = choice.sent
        if self._sleeper is None or not start or choice.finish_reason is not None:
            self._news[choice] = None
            self._wake()
            return
        choice.sent = start + 1
        try:
            if (event := self._event(choice, start, start + 1, False)) is None:
                return
            self._silent = False
            write = self._send({"type": "http.response.body", "body": event, "more_body": True}).__await__()
            if (obstacle := next(write, write)) is write:
                return
            self._blocked_write = _resume(write, obstacle)
        except Exception as failure:  # The engine's step must not see it.
            self._failure = failure
        self._wake()

    async def _early_error(self) -> RequestError | None:
        """Holds the status line while no group serves: clients retry on a 503, but not on an error event."""
        while self._backend.service.state in ("recovering", "failed") and not (self._news or self._client_left):
            await self._sleep()
        if any(choice.tokens for choice in self._news):
            return None
        return next((choice.error for choice in self._news if choice.error), None)

    async def _write_chunks(self, with_usage: bool) -> bytes:
        """Returns the event that ends the stream, if there is one."""
        try:
            while self._unfinished and not self._client_left:
                await self._sleep()
                if self._failure is not None:
                    raise self._failure
                if self._blocked_write is not None:
                    write, self._blocked_write = self._blocked_write, None
                    await write
                elif (event := await self._next_event() if self._news else b"\n") is not None:
                    self._silent = not event.strip()
                    await self._send({"type": "http.response.body", "body": event, "more_body": True})
            ending = self._envelope | {"choices": [], "usage": self._total_usage()} if with_usage else None
        except RequestError as error:
            ending = error_body(error)
        except Exception:
            logger.exception("a stream failed")
            ending = error_body(internal_error())
        return b"data: " + encode(ending) + b"\n\n" if ending else b""

    async def _next_event(self) -> bytes | None:
        choice = next(iter(self._news))
        start, heard = choice.sent, len(choice.tokens)
        stop = choice.sent = start + BACKLOG_TOKENS if heard - start > BACKLOG_TOKENS else min(start + 1, heard)
        del self._news[choice]
        if stop < heard or (choice.error and start < stop):
            self._news[choice] = None
        elif choice.error:
            raise choice.error
        last = choice.finish_reason is not None and choice not in self._news
        self._unfinished -= last
        if start == 0 and choice.prompt.scored:
            return await self._backend.off_loop(lambda: self._event(choice, start, stop, last))
        return self._event(choice, start, stop, last)

    def _event(self, choice: Choice, start: int, stop: int, last: bool) -> bytes | None:
        chunk = self._make_chunk(choice, start, stop, last)
        if chunk is None:
            return None
        if not (self._extras or self._running_usage):
            return b"%b%b]}\n\n" % (self._head, encode(chunk))
        extras, self._extras = self._extras, {}
        if self._running_usage:
            extras["usage"] = usage([choice], stop)
        return b"%b%b],%b\n\n" % (self._head, encode(chunk), encode(extras)[1:])

    def _tick(self) -> None:
        """Wakes the task, with no news, once nothing has been sent for a whole period."""
        if self._silent:
            self._wake()
        self._silent = True
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)


@types.coroutine
def _resume(write: Generator[Any, Any, None], obstacle: object) -> Generator[Any, Any, None]:
    """Lets a task finish a coroutine that was started by hand and is waiting for `obstacle`."""
    yield obstacle
    yield from write
