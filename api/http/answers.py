"""A request's choices, from their submission until the client has the answer or has left."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rankguard.api.errors import error_response, json_response
from rankguard.api.generation.backend import Backend
from rankguard.api.generation.choice import Choice, Prompt
from rankguard.api.generation.sampling import seeded
from rankguard.api.openai.schemas import GenerationRequest
from rankguard.api.structured.grammar import Grammar
from rankguard.spec.sampling import Sampling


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
    """Submits a job when it is sent, and aborts what is left of it however the sending ends. This one is unstreamed."""

    def __init__(self, backend: Backend, job: Job, grammars: list[Grammar] | None, request_id: str) -> None:
        model, body = backend.model, job.body
        self._backend = backend
        self._job = job
        self._choices: list[Choice] = []
        for prompt in job.prompts:
            for sampling in seeded(job.sampling, body, model):
                index = len(self._choices)
                grammar = grammars[index] if grammars else None
                self._choices.append(
                    Choice(
                        body.request_id or request_id, index, body, job.pieces, prompt, sampling, grammar, self._hear
                    )
                )
        self._envelope = {
            "id": job.format.id_prefix + (body.request_id or request_id),
            "object": job.format.chunk_object if body.stream else job.format.whole_object,
            "created": int(time.time()),
            "model": model.names[0],
        }
        self._loop = asyncio.get_running_loop()
        self._news: dict[Choice, None] = {}  # The choices that have something to tell, oldest first.
        self._sleeper: asyncio.Future[None] | None = None
        self._unfinished = len(self._choices)
        self._client_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._backend.service.submit({choice.request: choice for choice in self._choices})
        watcher = self._loop.create_task(self._watch(receive))
        try:
            if (response := await self._respond(send)) is not None:
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._abort()
            self._news.clear()
            self._choices.clear()

    async def _respond(self, send: Send) -> Response | None:
        """Returns a response that is still to be sent, if any."""
        while self._unfinished and not self._client_left:
            await self._sleep()
            self._unfinished -= len(self._news)
            if error := next((choice.error for choice in self._news if choice.error), None):
                return error_response(error)
            self._news.clear()
        if self._client_left:
            return None
        if self._job.sampling.logprobs is None:
            return self._whole()
        return await self._backend.off_loop(self._whole)

    def _whole(self) -> Response:
        choices = [self._job.format.whole(choice) for choice in self._choices]
        extras = self._job.format.extras(self._job.prompts)
        return json_response(self._envelope | {"choices": choices, "usage": self._total_usage()} | extras)

    def _total_usage(self) -> dict[str, Any]:
        return usage(self._choices[:: self._job.body.n], sum(len(choice.tokens) for choice in self._choices))

    def _hear(self, choice: Choice) -> None:
        """A choice has a token that is not its last, or has finished."""
        if choice.finish_reason is not None:
            self._news[choice] = None
            self._wake()

    async def _sleep(self) -> None:
        if not self._news:
            self._sleeper = self._loop.create_future()
            await self._sleeper

    def _wake(self) -> None:
        sleeper, self._sleeper = self._sleeper, None
        if sleeper is not None and not sleeper.done():
            sleeper.set_result(None)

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


def usage(one_of_each_prompt: list[Choice], completion_tokens: int) -> dict[str, Any]:
    prompt_tokens = sum(len(choice.prompt.tokens) for choice in one_of_each_prompt)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(choice.request.cached_tokens for choice in one_of_each_prompt)},
    }
