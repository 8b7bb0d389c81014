"""A light client for any OpenAI-compatible server. It often shares cores with the server that it measures."""

import argparse
import os
import time
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import API_KEY_VARIABLES
from rankguard.spec.settings.values import server_url
from rankguard.tools.terminal import one_line

T = TypeVar("T")


class ServerError(SetupError):
    """The server could not be reached (`status` is None), refused, or answered nonsense."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(one_line(message))
        self.status = status


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: PromptDetails | None = None


class Choice(msgspec.Struct, gc=False):
    text: str | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class Completion(msgspec.Struct, gc=False):
    """A whole answer, or one event of a stream."""

    choices: list[Choice] = []
    usage: Usage | None = None
    error: Any = None


class Model(msgspec.Struct):
    id: str


class Models(msgspec.Struct):
    data: list[Model]


_decode_event = msgspec.json.Decoder(Completion).decode


@dataclass(slots=True)
class Answer:
    """What one stream delivered. Times are `time.perf_counter`'s."""

    sent: float = field(default_factory=time.perf_counter)
    ended: float | None = None
    times: list[float] = field(default_factory=list)  # One for each token, or each chunk if the server gives no ids.
    token_ids: list[int] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    usage: Usage | None = None
    done: bool = False  # `[DONE]` arrived.
    error: str | None = None

    @property
    def token_count(self) -> int:
        return self.usage.completion_tokens if self.usage and not self.token_ids else len(self.times)

    def problem(self, expected_tokens: int) -> str | None:
        """Why this is not a whole answer of that many tokens."""
        if self.error is not None:
            return self.error
        if not self.done:
            return f"the stream stopped after {self.token_count} tokens, without [DONE]"
        if self.token_count != expected_tokens:
            return f"{self.token_count} tokens arrived instead of {expected_tokens}"
        if self.finish_reason != "length":
            return f"the finish reason is {self.finish_reason!r} instead of 'length'"
        if self.usage and self.usage.completion_tokens != expected_tokens:
            return f"usage counts {self.usage.completion_tokens} tokens, but {expected_tokens} arrived"
        return None

    def take(self, data: bytes, now: float) -> None:
        """Takes the data of one event."""
        if data == b"[DONE]":
            self.done = True
            return
        event = _decode_event(data)
        self.usage = event.usage or self.usage
        if event.error is not None:
            self.error = one_line(f"error event: {_error_message(event.error)}")
        for choice in event.choices:
            if choice.token_ids is not None:
                self.token_ids += choice.token_ids
                self.times += [now] * len(choice.token_ids)
            elif choice.text or choice.finish_reason is None:
                self.times.append(now)
            self.texts.append(choice.text or "")
            self.finish_reason = choice.finish_reason or self.finish_reason


class Client:
    """Use it with `async with`. `timeout` is the longest silence, in seconds, that a request puts up with."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600.0) -> None:
        self.url = server_url(url)
        self._timeout = aiohttp.ClientTimeout(sock_connect=min(timeout, 10.0), sock_read=timeout)
        self._headers = {"Content-Type": "application/json"}
        if api_key := (api_key or "").strip():
            if not api_key.isprintable():
                raise SetupError("the API key holds a control character")
            self._headers["Authorization"] = f"Bearer {api_key}"

    async def __aenter__(self) -> Self:
        # A reused connection that the server has just closed would count as a lost request.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=self._timeout)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str, kind: type[T]) -> T:
        return await self._call("GET", path, None, kind)

    async def post(self, path: str, body: object, kind: type[T]) -> T:
        return await self._call("POST", path, msgspec.json.encode(body), kind)

    async def model_name(self) -> str:
        models = await self.get("/v1/models", Models)
        if not models.data:
            raise ServerError(f"{self.url} lists no model")
        return models.data[0].id

    async def stream(self, body: dict[str, Any], answer: Answer | None = None) -> Answer:
        """Streams a completion into `answer`, which others may watch meanwhile. A failure becomes its `error`."""
        answer = answer or Answer()
        data = msgspec.json.encode({**body, "stream": True, "stream_options": {"include_usage": True}})
        try:
            async with self._session.post(self.url + "/v1/completions", data=data) as response:
                await self._check("/v1/completions", response)
                await _read_events(response, answer)
        except ServerError as error:
            answer.error = str(error)
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeDecodeError) as error:
            answer.error = one_line(f"the stream broke after {answer.token_count} tokens: {error}")
        finally:
            answer.ended = time.perf_counter()
        return answer

    async def _check(self, path: str, response: aiohttp.ClientResponse) -> None:
        if response.status == 401:
            raise ServerError(f"{self.url} needs its API key: give --api-key or set RANKGUARD_API_KEY", 401)
        if response.status >= 400:
            message = await response.text("utf-8", "replace")
            try:
                message = _error_message(msgspec.json.decode(message, type=Completion).error or message)
            except msgspec.DecodeError:
                message = response.reason or ""
            raise ServerError(f"{self.url}{path} answered {response.status}: {message}", response.status)

    async def _call(self, method: str, path: str, data: bytes | None, kind: type[T]) -> T:
        try:
            async with self._session.request(method, self.url + path, data=data) as response:
                await self._check(path, response)
                return msgspec.json.decode(await response.read(), type=kind)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"no answer from {self.url}: {error}") from error
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ServerError(f"{self.url}{path} gave an unexpected answer: {error}", 200) from error


def environment_api_key() -> str | None:
    return next((os.environ[name] for name in API_KEY_VARIABLES if name in os.environ), None)


def exact_request(model: str, prompt: str | list[int], max_tokens: int) -> dict[str, Any]:
    """Asks for exactly `max_tokens` greedy tokens, whatever the model's own defaults are."""
    return {
        "model": model,
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": 0,
        "repetition_penalty": 1,
        "ignore_eos": True,
        "return_token_ids": True,
    }


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server (default: %(default)s)")
    parser.add_argument(
        "--api-key",
        default=environment_api_key(),
        help="its key (default: $RANKGUARD_API_KEY, else $VLLM_API_KEY)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


async def _read_events(response: aiohttp.ClientResponse, answer: Answer) -> None:
    rest = b""
    async for block in response.content.iter_any():
        now = time.perf_counter()
        *lines, rest = (rest + block).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                answer.take(line[5:].strip(), now)


def _error_message(error: object) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)
