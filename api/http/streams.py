"""Streamed answers. Every token of every stream goes through here, so its path is kept short."""

import asyncio
import logging
from functools import partial

from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from rankguard.api.errors import internal_error
from rankguard.api.events import Usage
from rankguard.api.generation.backend import Backend
from rankguard.api.generation.choice import Choice, usage_of
from rankguard.api.generation.validation import validate_answer
from rankguard.api.http.answers import Answer
from rankguard.api.http.outlets import Outlet
from rankguard.api.http.recipients import Recipient
from rankguard.scheduler.request import RequestError

KEEP_ALIVE_SECONDS = 2.0
BACKLOG_TOKENS = 32  # A client that is further behind gets this many tokens in each chunk.
_CHUNKED = b"transfer-encoding", b"chunked"  # The outlet writes HTTP chunks, so uvicorn must not choose otherwise.

logger = logging.getLogger(__name__)


class StreamedAnswer(Answer):
    """Reads each token from its choice, and gives the chunk to the connection's outlet.

    While the client keeps up, `on_token` does so at once, with no task switch. Otherwise the token stays unread in its
    choice, and the stream's task reads it later. The task also reads first and last tokens, which may have to wait for
    a thread or for validation.
    """

    __slots__ = ("_is_silent", "_keeps_up", "_outlet", "_template")  # The fields that every token needs lie together.

    def __init__(self, backend: Backend, choices: list[Choice], recipient: Recipient) -> None:
        super().__init__(backend, choices, recipient)
        self._unfinished = sum(not choice.finish_reason for choice in choices)  # A resumed choice may have ended.
        self._wakeup: asyncio.Future[Exception | None] | None = None  # The task waits for this when it is idle.
        self._keeps_up = False  # The backlog is empty, the task is idle, and the client reads fast enough.
        self._is_silent = False  # No token has been sent since the last tick.
        # Most streams have one choice of plain text, whose chunks differ only in that text.
        self._template = recipient.text_template() if len(choices) == 1 and choices[0].is_plain else None

    def on_token(self, choice: Choice, text: str) -> None:
        if not (self._keeps_up and choice.tokens_read):
            choice.unread.append(text)
            self._add_to_backlog(choice)
            return
        try:
            if self._template:  # This is `Recipient.chunk` for one token of plain text, without its calls and events.
                choice.tokens_read += 1
                chunk = self._template % encode(text)
            else:
                choice.unread.append(text)
                if not (chunk := self._recipient.chunk(choice, choice.tokens_generated, False)):
                    return
        except Exception as error:
            self._wake(error)
            return
        self._is_silent = False
        self._outlet.put(chunk)

    def _wake(self, error: Exception | None = None) -> None:
        super()._wake()
        self._keeps_up = False
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(error)

    def _fall_behind(self) -> None:
        self._keeps_up = False

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._outlet: Outlet = scope["outlet"]
        self._outlet.on_pause = self._fall_behind
        self._tick()
        try:
            if self._recipient.waits_for_group:
                await self._wait_for_group()
            headers = [*self._recipient.stream_headers, _CHUNKED]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._outlet.send(self._recipient.opening())
            outcome = await self._send_all()
        finally:
            self._timer.cancel()
            self._keeps_up, self._outlet.on_pause = False, None
        self._abort()
        await send({"type": "http.response.body", "body": self._recipient.ending(outcome)})

    async def _wait_for_group(self) -> None:
        """Raises an error that comes before any token, so that it becomes the response's status."""
        while self._backend.service.state in ("recovering", "failed") and not self._backlog:
            await self._woken.wait()
            self._woken.clear()
        if not any(choice.tokens_generated for choice in self._backlog):
            self._raise_first_error()

    async def _send_all(self) -> Usage | RequestError:
        try:
            await self._send_backlog()
            while self._unfinished:
                self._wakeup = asyncio.Future()
                self._keeps_up = self._outlet.take_over()
                if failure := await self._wakeup:
                    raise failure
                if not self._backlog:
                    await self._outlet.send(self._recipient.keep_alive())
                await self._send_backlog()
        except RequestError as error:
            return error
        except Exception:
            logger.exception("a stream failed")
            return internal_error()
        return usage_of(self._choices)

    async def _send_backlog(self) -> None:
        """The choices take turns, one chunk each."""
        backlog = self._backlog
        while backlog:
            choice = next(iter(backlog))
            del backlog[choice]
            start, end = choice.tokens_read, choice.tokens_generated
            if choice.error and start == end:
                raise choice.error
            stop = start + BACKLOG_TOKENS if end - start > BACKLOG_TOKENS else min(start + 1, end)
            if choice.error or stop < end:
                backlog[choice] = None
            last = choice.finish_reason is not None and choice not in backlog
            if last:
                await validate_answer(choice, self._backend)
            self._unfinished -= last
            if start == 0 and choice.request.score_prompt:
                job = partial(self._recipient.chunk, choice, stop, last)
                chunk = await self._backend.workers.run(job, choice.answer_bytes)
            else:
                chunk = self._recipient.chunk(choice, stop, last)
            if chunk:
                self._is_silent = False
                await self._outlet.send(chunk)
            if stop > start + 1:
                await asyncio.sleep(0)  # A send may not yield, so a long backlog would monopolize the event loop.

    def _tick(self) -> None:
        """Wakes the task to send a keep-alive, once nothing has been sent for a whole period."""
        if self._is_silent:
            self._wake()
        self._woken.set()
        self._is_silent = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
