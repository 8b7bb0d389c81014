"""A request's choices on their way from the engine to the client, streamed or whole."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rankguard.api.backend import Backend
from rankguard.api.choice import Choice, Prompt
from rankguard.api.errors import BadField, error_body, error_response, internal_error, json_response
from rankguard.api.grammar import Grammar
from rankguard.api.sampling import seeded
from rankguard.api.schemas import GenerationRequest, StreamOptions
from rankguard.scheduler.request import RequestError
from rankguard.spec.sampling import Sampling

KEEP_ALIVE_SECONDS = 2.0
BACKLOG_TOKENS = 32  # A client that is further behind gets this many in a chunk.
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger(__name__)


class Format(Protocol):
    """How a route writes its answers."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def extras(self, prompts: list[Prompt]) -> dict[str, Any]:
        """Top-level fields of the whole answer, or of the first chunk."""

    def whole(self, choice: Choice) -> dict[str, Any]: ...

    def chunk(self, choice: Choice, start: int, stop: int, last: bool) -> dict[str, Any] | None:
        """For the choice's tokens in [start, stop), which follow those of the call before. None has nothing to say."""


@dataclass(frozen=True)
class Job:
    """A checked request."""

    body: GenerationRequest
    prompts: list[Prompt]
    sampling: Sampling
    pieces: Mapping[int, str | bytes]
    format: Format
    grammar: tuple[str, str] | None  # The field that asks for it, and its source.


class Answer(Response):
    """Submits a job when it is sent, and aborts what is left of it however the sending ends."""

    def __init__(self, backend: Backend, job: Job, grammars: list[Grammar] | None, request_id: str) -> None:
        model, body = backend.model, job.body
        self._backend = backend
        self._job = job
        self._format = job.format
        self._choices: list[Choice] = []
        for prompt in job.prompts:
            for sampling in seeded(job.sampling, body, model):
                index = len(self._choices)
                grammar = grammars[index] if grammars else None
                self._choices.append(Choice(index, body, job.pieces, prompt, sampling, grammar, self._hear))
        self._envelope = {
            "id": job.format.id_prefix + (body.request_id or request_id),
            "object": job.format.chunk_object if body.stream else job.format.whole_object,
            "created": int(time.time()),
            "model": model.names[0],
        }
        options = body.stream_options or StreamOptions()
        self._final_usage = bool(options.include_usage)
        self._running_usage = self._final_usage and bool(options.continuous_usage_stats)
        self._streamed = body.stream
        self._loop = asyncio.get_running_loop()
        self._news: dict[Choice, None] = {}  # An ordered set.
        self._waiter: asyncio.Future[None] | None = None
        self._unfinished = len(self._choices)
        self._client_left = False
        self._timer: asyncio.TimerHandle | None = None
        self._silent = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._backend.service
        service.submit([choice.request for choice in self._choices])
        watcher = self._loop.create_task(self._watch(receive))
        try:
            response = await (self._stream(send) if self._streamed else self._gather())
            if response is not None:
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            if self._timer is not None:
                self._timer.cancel()
            self._abort()
            for choice in self._choices:
                del choice.request  # It points back at the choice, and cycles wait for the garbage collector.
            self._news.clear()
            self._choices.clear()

    def _hear(self, choice: Choice) -> None:
        if self._streamed or choice.finish_reason is not None:
            self._news[choice] = None
            self._wake()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def _sleep(self) -> "asyncio.Future[None]":
        waiter = self._waiter = self._loop.create_future()
        return waiter

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._abort()
        self._wake()

    def _abort(self) -> None:
        for choice in self._choices:
            if choice.finish_reason is None:
                self._backend.service.abort(choice.request)

    async def _gather(self) -> Response | None:
        while self._unfinished and not self._client_left:
            if not self._news:
                await self._sleep()
            news, self._news = self._news, {}
            self._unfinished -= len(news)
            if error := next((choice.error for choice in news if choice.error), None):
                return error_response(error)
        if self._client_left:
            return None
        if self._job.sampling.logprobs is None:
            return self._whole()
        return await self._backend.off_loop(self._whole)

    def _whole(self) -> Response:
        choices = [self._format.whole(choice) for choice in self._choices]
        extras = self._format.extras(self._job.prompts)
        return json_response(self._envelope | {"choices": choices, "usage": self._total_usage()} | extras)

    async def _stream(self, send: Send) -> Response | None:
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)
        # While no group serves, the request may yet time out, and clients retry on a status line but not on an event.
        while self._backend.service.state in ("recovering", "failed") and not (self._news or self._client_left):
            await self._sleep()
        if not any(choice.tokens for choice in self._news):
            for choice in self._news:
                if choice.error:
                    return error_response(choice.error)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await self._send_chunks(send)
            ending = (
                _event(self._envelope | {"choices": [], "usage": self._total_usage()}) if self._final_usage else b""
            )
        except RequestError as error:
            ending = _event(error_body(error))
        except Exception:
            logger.exception("a stream failed")
            ending = _event(error_body(internal_error()))
        self._abort()
        await send({"type": "http.response.body", "body": ending + _DONE})
        return None

    def _tick(self) -> None:
        if self._silent:
            self._wake()
        self._silent = True
        self._timer = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)

    async def _send_chunks(self, send: Send) -> None:
        """The loop that every token of every stream goes through."""
        head = b"data: " + encode(self._envelope)[:-1] + b',"choices":['
        extras = self._format.extras(self._job.prompts)
        tail = b"]," + encode(extras)[1:] + b"\n\n" if extras else b"]}\n\n"
        news, make_chunk = self._news, self._format.chunk
        while self._unfinished and not self._client_left:
            if not news:
                await self._sleep()
                if not news:
                    await send({"type": "http.response.body", "body": b"\n", "more_body": True})
                    continue
            choice = next(iter(news))
            start, heard = choice.sent, len(choice.tokens)
            stop = choice.sent = start + BACKLOG_TOKENS if heard - start > BACKLOG_TOKENS else min(start + 1, heard)
            del news[choice]
            if stop < heard or (choice.error and start < stop):
                news[choice] = None
            elif choice.error:
                raise choice.error
            last = choice.finish_reason is not None and choice not in news
            self._unfinished -= last
            if start == 0 and choice.prompt.scored:
                chunk = await self._backend.off_loop(partial(make_chunk, choice, start, stop, last))
            else:
                chunk = make_chunk(choice, start, stop, last)
            if chunk is None:
                continue
            if self._running_usage:
                tail = b'],"usage":' + encode(_usage([choice], stop)) + tail[1:]
            self._silent = False
            await send({"type": "http.response.body", "body": head + encode(chunk) + tail, "more_body": True})
            tail = b"]}\n\n"

    def _total_usage(self) -> dict[str, Any]:
        return _usage(self._choices[:: self._job.body.n], sum(len(choice.tokens) for choice in self._choices))


async def answer(backend: Backend, job: Job, request_id: str) -> Answer:
    grammars = None
    if job.grammar is not None:
        if job.body.min_tokens:
            raise BadField("min_tokens", f"cannot be used with {job.grammar[0]}, which may leave nothing to add")
        grammars = await backend.model.grammars.compile(*job.grammar, copies=len(job.prompts) * job.body.n)
    return Answer(backend, job, grammars, request_id)


def _usage(one_of_each_prompt: list[Choice], completion_tokens: int) -> dict[str, Any]:
    prompt_tokens = sum(len(choice.prompt.tokens) for choice in one_of_each_prompt)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(choice.request.cached_tokens for choice in one_of_each_prompt)},
    }


def _event(content: object) -> bytes:
    return b"data: " + encode(content) + b"\n\n"
