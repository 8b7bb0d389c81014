"""Streamed answers. Every token of every stream goes through here, so its path is kept short."""

import asyncio
import logging
from functools import partial

from starlette.types import Receive, Scope, Send

from rankguard.api.errors import internal_error
from rankguard.api.events import Usage, Writer
from rankguard.api.generation.backend import Backend
from rankguard.api.generation.choice import Choice, usage_of
from rankguard.api.generation.validation import validate_answer
from rankguard.api.http.answers import Answer
from rankguard.api.http.outlets import Outlet
from rankguard.scheduler.request import RequestError

KEEP_ALIVE_SECONDS = 2.0
BACKLOG_TOKENS = 32  # A client that is further behind gets this many in a chunk.
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger(__name__)


class StreamedAnswer(Answer):
    """Nothing is made while the client is behind, so all that waits for a slow one is its tokens.

    The outlet sends its ordinary tokens. Its own task sends all else: whatever may have to wait, or may end it.
    """

    def __init__(self, backend: Backend, choices: list[Choice], writer: Writer) -> None:
        super().__init__(backend, choices, writer)
        self._unfinished = sum(not choice.finish_reason for choice in choices)  # A resumed one may have ended.
        self._needed: asyncio.Future[Exception | None] | None = None  # Its task waits for this when it is idle.
        self._direct = False  # Its task is idle and its client keeps up, so a token may go to the outlet.
        # Most streams have a lone choice of plain text, which then goes to the outlet with no events in between.
        self._template = self._text_template() if len(choices) == 1 and choices[0].is_plain else None

    def _hear(self, choice: Choice) -> None:
        if self._direct and choice.tokens_read and not choice.finish_reason:
            try:
                chunk = self._chunk(choice, choice.tokens_read + 1, False)
            except Exception as error:
                self._wake(error)
                return
            if chunk:
                self._outlet.put(chunk)
        else:
            self._news[choice] = None
            self._wake()

    def _wake(self, error: Exception | None = None) -> None:
        self._set_direct(False)
        self._woken.set()
        if self._needed and not self._needed.done():
            self._needed.set_result(error)

    def _set_direct(self, direct: bool) -> None:
        self._direct = direct
        for choice in self._choices if self._template else ():
            choice.text_sink = self._outlet if direct and choice.tokens_read else None

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._outlet: Outlet = scope["outlet"]
        self._outlet.on_pause = partial(self._set_direct, False)
        if self._template:
            self._outlet.use_template(self._template)
        self._tick()
        try:
            await self._open(scope, send)
            outcome = await self._send_all(scope["send_body"], is_chunked=scope["http_version"] == "1.1")
        finally:
            self._timer.cancel()
            self._set_direct(False)
            self._outlet.on_pause = None
        self._abort()
        await send({"type": "http.response.body", "body": self._ending(outcome)})

    async def _open(self, scope: Scope, send: Send) -> None:
        """Holds the status line while no group serves: clients retry on a 503, but not on an error event."""
        while self._backend.service.state in ("recovering", "failed") and not self._news:
            await self._woken.wait()
            self._woken.clear()
        if not any(choice.tokens_generated for choice in self._news):
            self._raise_first_error()
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})

    async def _send_all(self, send: Send, *, is_chunked: bool) -> Usage | RequestError:
        try:
            await self._send_news(send)
            while self._unfinished:
                self._needed = asyncio.Future()
                self._set_direct(is_chunked and self._outlet.take_over())
                if failure := await self._needed:
                    raise failure
                if not self._news:
                    await send({"type": "http.response.body", "body": self._keep_alive(), "more_body": True})
                await self._send_news(send)
        except RequestError as error:
            return error
        except Exception:
            logger.exception("a stream failed")
            return internal_error()
        return usage_of(self._choices)

    async def _send_news(self, send: Send) -> None:
        news = self._news
        while news:
            choice = next(iter(news))
            del news[choice]
            start, heard = choice.tokens_read, choice.tokens_generated
            if choice.error and start == heard:
                raise choice.error
            stop = start + BACKLOG_TOKENS if heard - start > BACKLOG_TOKENS else min(start + 1, heard)
            if choice.error or stop < heard:
                news[choice] = None
            last = choice.finish_reason is not None and choice not in news
            if last:
                await validate_answer(choice, self._backend)
            self._unfinished -= last
            if start == 0 and choice.request.score_prompt:
                chunk = await self._backend.workers.run(partial(self._chunk, choice, stop, last), choice.answer_bytes)
            else:
                chunk = self._chunk(choice, stop, last)
            if chunk:
                self._outlet.is_silent = False
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            if stop > start + 1:
                await asyncio.sleep(0)  # A send need not wait, so a long backlog would have the loop to itself.

    def _chunk(self, choice: Choice, stop: int, last: bool) -> bytes:
        return self._writer.chunk(choice.index, choice.read(stop, last))

    def _text_template(self) -> bytes | None:
        return self._writer.text_template()

    def _keep_alive(self) -> bytes:
        return self._writer.keep_alive()

    def _ending(self, outcome: Usage | RequestError) -> bytes:
        return self._writer.ending(outcome)

    def _tick(self) -> None:
        """Wakes it, with no news, once nothing has been sent for a whole period."""
        if self._outlet.is_silent:
            self._wake()
        self._woken.set()
        self._outlet.is_silent = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
