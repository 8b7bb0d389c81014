"""What is kept of each HTTP request once it has ended: a count, a log line and a trace, all without users' text."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope

from rankguard.api.generation.choice import Choice, usage_of
from rankguard.api.http.dialects import ROUTES
from rankguard.api.relay import WATCH_PATH
from rankguard.supervisor.telemetry.metrics import exposition, family
from rankguard.supervisor.telemetry.traces import Span, Traces

logger = logging.getLogger("rankguard")

CLIENT_LEFT = 499  # nginx's status for a client that left before any status was sent.
# These routes are counted, but not logged or traced.
POLLED_ROUTES = frozenset({"/health", "/live", "/metrics", "/status", WATCH_PATH})
# vLLM's names for a span's attributes, and then OpenTelemetry's and our own.
ATTRIBUTES = {
    "request_id": "gen_ai.request.id",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "completion_tokens": "gen_ai.usage.completion_tokens",
    "seconds": "gen_ai.latency.e2e",
    "queue_seconds": "gen_ai.latency.time_in_queue",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
    "route": "http.route",
    "status": "http.response.status_code",
}


@dataclass(slots=True)
class Exchange:
    """One request's outcome. The handler finds this in the ASGI scope, and fills it in."""

    began: float
    status: int = CLIENT_LEFT
    choices: Sequence[Choice] = ()
    error_status: int | None = None  # A gateway sets this, since it has no choices to take the error from.
    moves: int = 0


class Access:
    def __init__(self, *, logs_requests: bool, traces: Traces | None = None) -> None:
        self._logs_requests = logs_requests
        self._traces = traces
        self._paths: Collection[str] = ()
        # These counters start at 0, or Prometheus's `increase` would miss their first increment.
        self._counts = Counter({(route.path, status): 0 for route in ROUTES for status in (200, 429, 500, 503)})

    def know_paths(self, paths: Iterable[str]) -> None:
        """Any other path is counted as `other`, since a client can make up any number of paths."""
        self._paths = frozenset(paths)

    def note(self, scope: Scope, exchange: Exchange) -> None:
        path = scope["path"]
        route = "/v1/models/{model}" if path.startswith("/v1/models/") else path if path in self._paths else "other"
        self._counts[route, exchange.status] += 1
        if route in POLLED_ROUTES or not (self._logs_requests or self._traces):
            return
        now = time.monotonic()
        fields = _fields(scope["request_id"], route, exchange, now)
        if self._logs_requests:
            line = " ".join([f"{name}={value!r}" for name, value in fields.items()])
            logger.info("request ended: %s", line, extra={"fields": fields})
        if self._traces:
            name = "llm_request" if exchange.choices else f"{scope['method']} {route}"
            attributes = {ATTRIBUTES.get(field, f"rankguard.{field}"): value for field, value in fields.items()}
            has_failed = fields.get("error_status", exchange.status) >= 500
            request = Span(name, exchange.began, now, attributes)
            self._traces.add(Headers(scope=scope), request, _failovers(exchange, now), has_failed=has_failed)

    def metrics_text(self) -> bytes:
        samples = [({"route": route, "status": str(status)}, count) for (route, status), count in self._counts.items()]
        return exposition([family("rankguard_http_requests_total", "Ended HTTP requests.", samples)])


def _fields(request_id: str, route: str, exchange: Exchange, now: float) -> dict[str, Any]:
    def since_arrival(moments: Iterable[float]) -> float | None:
        first = min(filter(None, moments), default=None)
        return first and round(first - exchange.began, 4)

    fields: dict[str, Any] = {
        "request_id": request_id,
        "route": route,
        "status": exchange.status,
        "error_status": exchange.error_status,
        "seconds": since_arrival([now]),
        "failovers": exchange.moves,
    }
    if choices := list(exchange.choices):
        requests, usage = [choice.request for choice in choices], usage_of(choices)
        error = next((choice.error for choice in choices if choice.error), None)
        fields |= {
            "request_id": requests[0].id,
            "x_request_id": None if requests[0].id == request_id else request_id,
            "error_status": error and error.status,
            "failovers": max(len(request.history.failovers) for request in requests),
            "finish_reason": "error" if error else choices[-1].finish_reason,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "completion_tokens": sum(choice.tokens_generated for choice in choices),
            "queue_seconds": since_arrival(request.times.scheduled for request in requests),
            "first_token_seconds": since_arrival(request.times.first_token for request in requests),
        }
    return {name: value for name, value in fields.items() if value is not None}


def _failovers(exchange: Exchange, now: float) -> Iterable[Span]:
    for each in max((choice.request.history.failovers for choice in exchange.choices), key=len, default=()):
        attributes = {"rankguard.cause": each.cause, "rankguard.incident": each.incident}
        yield Span("failover", max(each.began, exchange.began), each.ended or now, attributes)
