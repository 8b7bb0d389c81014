"""Streamed answers. Every token of every stream goes through here, so its path is kept short."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.types import Receive, Scope, Send

from rankguard.api.errors import internal_error
from rankguard.api.events import Usage, Writer
from rankguard.api.generation.backend import Backend
from rankguard.api.generation.choice import Choice, usage_of
from rankguard.api.http.answers import Answer
from rankguard.scheduler.request import RequestError

KEEP_ALIVE_SECONDS = 2.0
BACKLOG_TOKENS = 32  # A client that is further behind gets this many in a chunk.
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger(__name__)


class SendQueue:
    """One task sends for all the streams that have news. If a slow client holds it up, the next task goes on.

    With a task for each stream, a step of 256 streams cost the front about 15% more (benchmarks/front.py).
    """

    def __init__(self) -> None:
        self._queue: deque[Callable[[], Awaitable[None]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()  # The loop holds tasks only weakly.
        self._has_next = False  # A task is about to start.

    def put(self, send: Callable[[], Awaitable[None]]) -> None:
        self._queue.append(send)
        if not self._has_next:
            self._start_next()

    def _start_next(self) -> None:
        self._has_next = True
        self._tasks.add(task := asyncio.create_task(self._run()))
        task.add_done_callback(self._tasks.remove)

    async def _run(self) -> None:
        self._has_next = False
        while self._queue:
            send = self._queue.popleft()
            if self._queue and not self._has_next:
                self._start_next()
            await send()


class StreamedAnswer(Answer):
    """A chunk is made only once the one before is sent, so all that waits for a slow client is its tokens."""

    def __init__(self, backend: Backend, choices: list[Choice], writer: Writer, queue: SendQueue) -> None:
        super().__init__(backend, choices, writer)
        self._queue = queue
        self._unfinished = sum(not choice.finish_reason for choice in choices)  # A resumed one may have ended.
        self._ended: asyncio.Future[RequestError | None] = asyncio.Future()  # Cancelled if the client leaves.
        self._idle = False  # Its status line is out, and it is neither in the queue nor sending.
        self._silent = False

    def _hear(self, choice: Choice) -> None:
        self._news[choice] = None
        self._wake()

    def _wake(self) -> None:
        if self._idle:
            self._idle = False
            self._queue.put(self._send_news)
        else:
            self._woken.set()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send: Send = scope["send_body"]
        self._tick()
        try:
            await self._open(scope, send)
            self._idle = True
            if self._news or not self._unfinished:
                self._wake()
            outcome = await self._ended or usage_of(self._choices)
        finally:
            self._timer.cancel()
        self._abort()
        await send({"type": "http.response.body", "body": self._ending(outcome)})

    async def _open(self, scope: Scope, send: Send) -> None:
        """Holds the status line while no group serves: clients retry on a 503, but not on an error event."""
        while self._backend.service.state in ("recovering", "failed") and not self._news:
            await self._woken.wait()
            self._woken.clear()
        if not any(choice.tokens for choice in self._news):
            self._raise_first_error()
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})

    async def _send_news(self) -> None:
        """Raises nothing, since its task is other streams' too."""
        news, failure = self._news, None
        try:
            if not (news or self._ended.cancelled()):
                await self._send({"type": "http.response.body", "body": self._keep_alive(), "more_body": True})
            while news:
                choice = next(iter(news))
                del news[choice]
                start, heard = choice.tokens_read, len(choice.tokens)
                if choice.error and start == heard:
                    raise choice.error
                stop = start + BACKLOG_TOKENS if heard - start > BACKLOG_TOKENS else min(start + 1, heard)
                if choice.error or stop < heard:
                    news[choice] = None
                last = choice.finish_reason is not None and choice not in news
                self._unfinished -= last
                if start == 0 and choice.request.score_prompt:
                    chunk = await self._backend.workers.run(
                        partial(self._chunk, choice, stop, last), choice.answer_bytes
                    )
                else:
                    chunk = self._chunk(choice, stop, last)
                if chunk:
                    self._silent = False
                    await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
                if stop > start + 1:
                    await asyncio.sleep(0)  # A send need not wait, so a long backlog would have the loop to itself.
            if self._unfinished:
                self._idle = True
                return
        except RequestError as error:
            failure = error
        except Exception:
            logger.exception("a stream failed")
            failure = internal_error()
        if not self._ended.cancelled():
            self._ended.set_result(failure)

    def _chunk(self, choice: Choice, stop: int, last: bool) -> bytes:
        return self._writer.chunk(choice.index, choice.read(stop, last))

    def _keep_alive(self) -> bytes:
        return self._writer.keep_alive()

    def _ending(self, outcome: Usage | RequestError) -> bytes:
        return self._writer.ending(outcome)

    def _tick(self) -> None:
        """Wakes it, with no news, once nothing has been sent for a whole period."""
        if self._silent:
            self._wake()
        self._silent = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._tick)
