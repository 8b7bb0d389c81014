"""OpenTelemetry traces. The SDK is an extra, so it is imported only when traces are asked for."""

import os
import threading
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from yarl import URL

from rankguard import __version__
from rankguard.spec.errors import SetupError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

FLAG = "--otlp-traces-endpoint"
PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
GRPC_PORT, HTTP_PORT = 4317, 4318
EXIT_SECONDS = 3


class Span(NamedTuple):
    name: str
    began: float  # Monotonic.
    ended: float
    attributes: Mapping[str, str | float | None]  # An attribute whose value is None is left out.


class Traces:
    """Spans are made once a request has ended, and a thread of the SDK's sends them."""

    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            exporter = _exporter(*resolve_endpoint(endpoint))
        except ImportError:
            raise SetupError(f'{FLAG} needs the otel extra: pip install ".[otel]"') from None
        resource = Resource.create({"service.version": __version__})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "rankguard"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("rankguard", __version__)

    def add(self, headers: Mapping[str, str], request: Span, children: Iterable[Span], *, has_failed: bool) -> None:
        """The request's parent is the caller's span, if `headers` name one."""
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        offset = time.time() - time.monotonic()
        context, kind = TraceContextTextMapPropagator().extract(headers), SpanKind.SERVER
        for each in (request, *children):
            attributes = {name: value for name, value in each.attributes.items() if value is not None}
            began, ended = (int(1e9 * (moment + offset)) for moment in (each.began, each.ended))
            span = self._tracer.start_span(each.name, context, kind, attributes, start_time=began)
            if each is request:
                context, kind = set_span_in_context(span), SpanKind.INTERNAL
                if has_failed:
                    span.set_status(StatusCode.ERROR)
            span.end(ended)

    def close(self) -> None:
        """Sends what is left. The SDK alone would wait much longer for a receiver that is away."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(EXIT_SECONDS)


def resolve_endpoint(endpoint: str) -> tuple[str, URL]:
    """Returns the protocol, and the URL as its exporter wants it. The default protocol is gRPC, as in vLLM."""
    try:
        url = URL(endpoint if "://" in endpoint else f"http://{endpoint}")
    except ValueError:
        url = URL()
    if url.scheme not in ("grpc", "http", "https") or not url.host:
        raise SetupError(f"{FLAG} has the form grpc://HOST:PORT or http[s]://HOST:PORT[/v1/traces]")
    has_path = url.path != "/"
    implied = "http/protobuf" if url.scheme != "grpc" and (has_path or url.port == HTTP_PORT) else "grpc"
    protocol = next(filter(None, map(os.environ.get, PROTOCOL_VARIABLES)), implied).strip().lower()
    if protocol not in ("grpc", "http/protobuf"):
        raise SetupError(f"{PROTOCOL_VARIABLES[0]} must be grpc or http/protobuf, not {protocol!r}")
    if url.scheme == "grpc":
        url = url.with_scheme("http").with_port(url.explicit_port or GRPC_PORT)
    return protocol, url if has_path or protocol == "grpc" else url.with_path("/v1/traces")


def _exporter(protocol: str, url: URL) -> "SpanExporter":
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc

        return OverGrpc(str(url.origin()), insecure=url.scheme == "http")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp

    return OverHttp(str(url))
