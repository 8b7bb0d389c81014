"""A replica's side of a gateway: its beats, and answers in frames."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from rankguard import __version__
from rankguard.api import relay
from rankguard.api.errors import BadField, internal_error
from rankguard.api.events import Usage, Writer
from rankguard.api.generation.backend import Backend, Model
from rankguard.api.generation.choice import Choice, open_choices
from rankguard.api.generation.params import ChoiceParams, make_choice_params
from rankguard.api.generation.resume import (
    DELTA_TOKENS,
    TokenDelta,
    delta_of,
    no_room,
    read_resolved,
    resolved_of,
    restore_choices,
    revision_for,
)
from rankguard.api.http.answers import Answer
from rankguard.api.http.bodies import while_connected
from rankguard.api.http.dialects import GenerationRoute
from rankguard.api.http.guards import refusal_of, salt_for
from rankguard.api.http.overflow import streaming_overflow
from rankguard.api.http.streams import StreamedAnswer
from rankguard.api.relay import (
    Alive,
    Chunk,
    Ending,
    Failure,
    ForwardedRequest,
    Heartbeat,
    Opening,
    StreamRecord,
    framed,
)
from rankguard.scheduler.request import RequestError
from rankguard.supervisor.interface import Unavailable

PROGRESS_SECONDS = 0.25

logger = logging.getLogger(__name__)


def is_forwarded(request: Request) -> bool:
    version = request.headers.get(relay.VERSION_HEADER)
    if version not in (None, str(relay.VERSION)):
        raise Unavailable(f"this replica speaks version {relay.VERSION} of the gateway's protocol")
    return version is not None


def read_forwarded(data: bytes) -> ForwardedRequest:
    try:
        return msgspec.msgpack.decode(data, type=ForwardedRequest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadField("body", f"not a forwarded request: {error}") from None


class Heartbeats(Response):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["endless"] = True  # No drain waits for it.
        await send(_start())
        await while_connected(receive, self._send_heartbeats(send))

    async def _send_heartbeats(self, send: Send) -> None:
        while True:
            backend, service = self._backend, self._backend.service
            traits = backend.names, __version__, relay.REVISION, service.max_model_len
            await send(_part(Heartbeat(service.state, backend.fingerprint, [relay.VERSION], *traits)))
            await asyncio.sleep(relay.HEARTBEAT_SECONDS)


@dataclass
class Prepared:
    """A ticket, ready to run."""

    model: Model
    records: list[ChoiceParams]
    writer: Writer
    opening: Opening
    max_tokens: list[int]  # For each prompt, as the first replica had it.
    record: StreamRecord | None
    is_recorded: bool


def prepare_ticket(
    backend: Backend,
    route: GenerationRoute,
    key_digest: bytes,
    forwarded: ForwardedRequest | None,
    body: object,
    model: Model,
    max_model_len: int,
) -> Prepared:
    """Blocks."""
    assert forwarded
    earlier = None
    if record := forwarded.record:
        earlier = read_resolved(record.resolved)
        model = earlier.model_of(backend, record.fingerprint)
    query, writer = route.translate(body, model, forwarded.origin)
    query.cache_salt = salt_for(key_digest, query.cache_salt)
    is_recorded = query.stream or forwarded.records_whole
    if record and not is_recorded:
        raise BadField("record", "only a stream can be resumed")
    if query.seed in (None, -1):
        query.seed = forwarded.seed
    if earlier and earlier.revision == 1:  # It had no budgets, so the reasoning may be far past this one.
        query.thinking_token_budget = -1
    with streaming_overflow(route.dialect, query, writer):
        records = make_choice_params(
            query, model, max_model_len, earlier.unpacked(query, max_model_len) if earlier else None
        )
    resolved = earlier or resolved_of(records, model)
    opening = Opening(
        backend.fingerprint,
        msgspec.msgpack.encode(resolved) if is_recorded and not earlier else b"",
        writer.keep_alive(),
        is_whole=not query.stream,
        length=max(len(packed) // 4 + most for packed, most in resolved.prompts),
        revision=revision_for(records[0]),
    )
    return Prepared(model, records, writer, opening, [most for _, most in resolved.prompts], record, is_recorded)


async def relayed_answer(backend: Backend, prepared: Prepared) -> Answer:
    choices, revision = await open_choices(prepared.records, prepared.model), 1
    if (record := prepared.record) and record.deltas:
        job = partial(restore_choices, record, choices, prepared.writer, backend.service.max_model_len)
        revision = await backend.workers.run(job, len(record.deltas))
    if prepared.opening.is_whole:
        return RelayedAnswer(backend, choices, prepared)
    return RelayedStream(backend, choices, prepared, revision)


class RelayedAnswer(Answer):
    """It tells how far it has come, so that the gateway can tell a request that kills replicas from an unlucky one."""

    def __init__(self, backend: Backend, choices: list[Choice], prepared: Prepared) -> None:
        super().__init__(backend, choices, prepared.writer)
        self._opening, self._max_tokens = framed(prepared.opening), prepared.max_tokens
        self._noted = {choice: choice.tokens_generated for choice in choices} if prepared.is_recorded else {}

    def _hear(self, choice: Choice) -> None:
        _fail_if_cut_short(choice, self._max_tokens)
        super()._hear(choice)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send(_start())
        await send({"type": "http.response.body", "body": self._opening, "more_body": True})
        self._opening = b""
        telling = asyncio.create_task(self._tell_progress(send))
        last: Ending | Failure
        try:
            last = Ending(bytes((await self._whole()).body))
        except RequestError as error:
            last = _failure(self._backend, scope["path"], error)
        except Exception:
            logger.exception("request %s failed", scope["request_id"])
            last = _failure(self._backend, scope["path"], internal_error())
        finally:
            telling.cancel()
            self._noted = {}
        await send({"type": "http.response.body", "body": framed(last)})

    async def _tell_progress(self, send: Send) -> None:
        while True:
            await asyncio.sleep(PROGRESS_SECONDS)
            for choice, recorded in self._noted.items():
                # The next replica makes a choice's last token again, and so scores its prompt again if that is asked.
                stop = choice.tokens_generated - (choice.finish_reason is not None)
                for start in range(recorded, stop, DELTA_TOKENS):
                    end = self._noted[choice] = min(start + DELTA_TOKENS, stop)
                    tokens, logprobs = choice.tokens_between(start, end), choice.logprobs[start:end]
                    await send(
                        _part(
                            Chunk(framed(TokenDelta(choice.index, tokens, choice.cached_tokens, None, logprobs)), b"")
                        )
                    )
                    await asyncio.sleep(0)  # A send need not wait, so many choices would have the loop to themselves.
            await send(_part(Alive(sum(choice.tokens_generated for choice in self._choices))))


class RelayedStream(StreamedAnswer):
    def __init__(self, backend: Backend, choices: list[Choice], prepared: Prepared, noted_revision: int) -> None:
        super().__init__(backend, choices, prepared.writer)
        self._opening, self._max_tokens = framed(prepared.opening), prepared.max_tokens
        # It goes into the record, where it keeps older replicas off behind an older gateway too.
        self._mark = framed(prepared.opening.revision) if prepared.opening.revision > noted_revision else b""

    def _hear(self, choice: Choice) -> None:
        _fail_if_cut_short(choice, self._max_tokens)
        super()._hear(choice)

    async def _open(self, scope: Scope, send: Send) -> None:
        """At once, even while no group serves: it is the gateway that retries."""
        self._path: str = scope["path"]
        opening, self._opening = self._opening, b""
        await send(_start())
        await send({"type": "http.response.body", "body": opening, "more_body": True})

    def _chunk(self, choice: Choice, stop: int, last: bool) -> bytes:
        delta, self._mark = self._mark + delta_of(choice, stop, last), b""
        return framed(Chunk(delta, super()._chunk(choice, stop, last)))

    def _text_template(self) -> None:
        return None  # Each chunk needs its note.

    def _keep_alive(self) -> bytes:
        return framed(Alive())

    def _ending(self, outcome: Usage | RequestError) -> bytes:
        text = super()._ending(outcome)
        if isinstance(outcome, RequestError) and outcome.status == 503:
            return framed(_failure(self._backend, self._path, outcome, text))
        return framed(Ending(text, outcome.status if isinstance(outcome, RequestError) else None))


def _fail_if_cut_short(choice: Choice, max_tokens: list[int]) -> None:
    """An answer that ends at a shorter context than it began with has not ended: another replica may have the room."""
    if choice.finish_reason == "length":
        request = choice.request
        if request.max_tokens <= request.generated < max_tokens[choice.index // choice.params.query.n]:
            choice.finish_reason, choice.error = "error", no_room(len(request.tokens))


def _failure(backend: Backend, path: str, error: RequestError, text: bytes = b"") -> Failure:
    refusal = refusal_of(path, error)
    refusal.elsewhere |= error.status == 503 and backend.service.state == "failed"
    return Failure(error.status, refusal, text)


def _start() -> Message:
    return {"type": "http.response.start", "status": 200, "headers": [(b"content-type", relay.FRAMES_TYPE.encode())]}


def _part(frame: msgspec.Struct) -> Message:
    return {"type": "http.response.body", "body": framed(frame), "more_body": True}
