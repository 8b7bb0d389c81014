"""Every route."""

import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from rankguard import __version__
from rankguard.api.errors import BadField, error_response, json_response
from rankguard.api.generation.backend import Backend, Model
from rankguard.api.http.answers import Answer, Job
from rankguard.api.http.bodies import parse_body, read_body
from rankguard.api.http.openapi import Endpoint, openapi_document
from rankguard.api.http.streams import StreamedAnswer
from rankguard.api.openai import tokens
from rankguard.api.openai.chat import prepare_chat
from rankguard.api.openai.completions import prepare_completion
from rankguard.api.openai.schemas import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from rankguard.scheduler.request import RequestError
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.interface import Fault

T = TypeVar("T")

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Routes:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self._settings = settings
        self._backend = backend
        self._started = int(time.time())

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("POST", "/v1/chat/completions", self.chat, "Answer a conversation.", ChatRequest),
            Endpoint("POST", "/v1/completions", self.complete, "Continue a text.", CompletionRequest),
            Endpoint("GET", "/metrics", self.metrics, "Prometheus metrics."),
            Endpoint("GET", "/health", self.health, "200 while serving or recovering, and 503 otherwise."),
            Endpoint("GET", "/live", self.live, "200 whenever the front process runs."),
            Endpoint("GET", "/status", self.status, "The ranks, the standby and the newest incidents."),
            Endpoint("GET", "/v1/models", self.models, "The names that the model answers to."),
            Endpoint("GET", "/v1/models/{model:path}", self.model, "One of those names."),
            Endpoint("POST", "/tokenize", self.tokenize, "Text or messages to token ids.", TokenizeRequest),
            Endpoint("POST", "/detokenize", self.detokenize, "Token ids to text.", DetokenizeRequest),
            Endpoint("POST", "/chaos", self.chaos, "Inject a fault. Needs --enable-chaos.", Fault),
            Endpoint("GET", "/dashboard", self.dashboard, "A page for people."),
            Endpoint("GET", "/version", self.version, "The server's version."),
            Endpoint("GET", "/openapi.json", self.openapi, "This document."),
        ]

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, prepare_chat)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, prepare_completion)

    async def tokenize(self, request: Request) -> Response:
        return json_response(await self._work_on(request, tokens.tokenize))

    async def detokenize(self, request: Request) -> Response:
        return json_response(await self._work_on(request, tokens.detokenize))

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card(name) for name in self._backend.model.names]})

    async def model(self, request: Request) -> Response:
        name = request.path_params["model"]
        if not name:
            return await self.models(request)
        self._backend.model.check_name(name)
        return json_response(self._card(name))

    async def health(self, request: Request) -> Response:
        state = self._backend.service.state
        if state in ("serving", "recovering"):
            return Response()
        return error_response(RequestError(503, f"the server's state is `{state}`", retry=True))

    async def live(self, request: Request) -> Response:
        return Response()

    async def status(self, request: Request) -> Response:
        return json_response(self._backend.service.status())

    async def metrics(self, request: Request) -> Response:
        return Response(self._backend.service.metrics_text(), media_type=_PROMETHEUS_TEXT)

    async def chaos(self, request: Request) -> Response:
        if not self._settings.enable_chaos:
            raise RequestError(404, "faults can be injected only with --enable-chaos", retry=False)
        fault = parse_body(await read_body(request, self._settings.max_body_bytes), Fault)
        self._backend.service.inject(fault)
        return json_response(fault)

    async def dashboard(self, request: Request) -> Response:
        return HTMLResponse(files("rankguard.api.http").joinpath("dashboard.html").read_bytes())

    async def version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    async def openapi(self, request: Request) -> Response:
        return json_response(openapi_document(self.endpoints()))

    async def _answer(self, request: Request, prepare: Callable[[bytes, Model, int], Job]) -> Answer:
        job, grammars = await self._work_on(request, prepare), None
        if job.grammar is not None:
            field, source = job.grammar
            if job.body.min_tokens:
                raise BadField("min_tokens", f"cannot be used with {field}, which may leave nothing to add")
            grammars = await self._backend.model.grammars.compile(field, source, len(job.prompts) * job.body.n)
        kind = StreamedAnswer if job.body.stream else Answer
        return kind(self._backend, job, grammars, request.scope["request_id"])

    async def _work_on(self, request: Request, work: Callable[[bytes, Model, int], T]) -> T:
        """Parsing, rendering and tokenizing all run in a thread."""
        data = await read_body(request, self._settings.max_body_bytes)
        model, limit = self._backend.model, self._backend.service.max_model_len
        return await self._backend.off_loop(lambda: work(data, model, limit))

    def _card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "rankguard",
            "root": self._settings.model,
            "parent": None,
            "max_model_len": self._backend.service.max_model_len,
        }
