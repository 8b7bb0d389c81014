"""The count, the log line and the trace of each request."""

import logging
import sys

import pytest

from rankguard.scheduler.request import RequestError
from rankguard.spec.errors import SetupError
from rankguard.supervisor.telemetry.traces import PROTOCOL_VARIABLES, Traces, resolve_endpoint
from tests.api.scripted import ScriptedServer, raw_request, until
from tests.support import otlp

TEXT = "/v1/completions"


@pytest.fixture(scope="module")
def _logging(plain_model):
    with ScriptedServer(plain_model, enable_log_requests=True) as server:
        yield server


@pytest.fixture
def server(_logging, caplog):
    caplog.set_level(logging.INFO, "rankguard")
    _logging.say("marlin")
    return _logging


@pytest.fixture(autouse=True)
def no_protocol_in_the_environment(monkeypatch):
    for name in PROTOCOL_VARIABLES:
        monkeypatch.delenv(name, raising=False)


def lines(caplog, count):
    until(lambda: len(caplog.records) == count)
    return [record.fields for record in caplog.records]


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_id_and_the_counts_and_no_text(server, caplog, stream):
    body = {"prompt": "swordfish", "n": 2, "stream": stream}
    server.http.post(TEXT, json=body, headers={"x-request-id": "mine"})
    (line,) = lines(caplog, 1)
    assert line.pop("seconds") > 0
    assert line == {
        "request_id": "mine",
        "route": TEXT,
        "status": 200,
        "failovers": 0,
        "finish_reason": "stop",
        "prompt_tokens": server.service.submitted[0].prompt_length,
        "cached_tokens": 0,
        "completion_tokens": 2 * len(server.service.script),
    }
    assert "request_id='mine'" in caplog.text and "swordfish" not in caplog.text and "marlin" not in caplog.text


def test_an_id_cannot_forge_a_line(server, caplog):
    forged = "a\n2030-01-01 ERROR \x1b[2J\u2028"
    server.http.post(TEXT, json={"prompt": "a", "request_id": forged}, headers={"x-request-id": "header"})
    (line,) = lines(caplog, 1)
    assert (line["request_id"], line["x_request_id"]) == (forged, "header")
    assert caplog.messages[0].isprintable()


def test_refusals_are_logged_without_what_they_quote_and_polls_are_only_counted(server, caplog):
    server.http.get("/live")
    server.http.get("/swordfish")
    server.http.get("/v1/models/swordfish")
    server.http.post(TEXT, json={"prompt": "a", "model": "swordfish"})
    server.service.refusal = RequestError(429, "full", retry=True)
    server.http.post(TEXT, json={"prompt": "a"})
    seen = [(line["route"], line["status"]) for line in lines(caplog, 4)]
    assert seen == [("other", 404), ("/v1/models/{model}", 404), (TEXT, 404), (TEXT, 429)]
    metrics = server.http.get("/metrics").text
    for route, status in [*seen, ("/live", 200)]:
        assert f'rankguard_http_requests_total{{route="{route}",status="{status}"}} 1.0' in metrics
    assert "swordfish" not in caplog.text + metrics


def test_a_client_that_leaves_and_a_stream_that_fails_are_told_apart(server, caplog):
    server.service.script.pop()
    with raw_request(server.port, TEXT, {"prompt": "a"}):
        until(lambda: server.service.submitted)
    lines(caplog, 1)
    with raw_request(server.port, TEXT, {"prompt": "a", "stream": True}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        server.fail_at_the_scripts_end(RequestError(503, "gone", retry=True))
        seen = [(line["status"], line["finish_reason"], line.get("error_status")) for line in lines(caplog, 2)]
    assert seen == [(499, "abort", None), (200, "error", 503)]


def test_by_default_no_request_is_logged(scripted, caplog):
    caplog.set_level(logging.INFO, "rankguard")
    assert scripted.http.post(TEXT, json={"prompt": "a"}).status_code == scripted.http.get("/live").status_code == 200
    assert caplog.records == []


def test_the_root_leads_to_the_dashboard(scripted):
    assert scripted.http.get("/", follow_redirects=True).text == scripted.http.get("/dashboard").text


def test_traces_over_http_follow_the_callers_choice(plain_model):
    with otlp.over_http() as receiver:
        traces = Traces(receiver.endpoint)
        with ScriptedServer(plain_model, traces=traces) as server:
            server.say("marlin")
            for name, parent in {"on": otlp.TRACEPARENT, "off": otlp.TRACEPARENT[:-1] + "0", "bad": "00-x"}.items():
                headers = {"x-request-id": name, "Traceparent": parent}
                assert server.http.post(TEXT, json={"prompt": "swordfish"}, headers=headers).status_code == 200
        traces.close()
    parents = {otlp.attributes_of(span)["gen_ai.request.id"]: span.parent_span_id.hex() for span in receiver.spans}
    assert (parents, receiver.services) == ({"on": otlp.PARENT_ID, "bad": ""}, {"rankguard"})
    assert "swordfish" not in str(receiver.spans) and "marlin" not in str(receiver.spans)


@pytest.mark.parametrize(
    ("given", "variable", "protocol", "url"),
    [
        ("host:4317", "", "grpc", "http://host:4317"),
        ("GRPC://host", "", "grpc", "http://host:4317"),
        ("https://host:9", "", "grpc", "https://host:9"),
        ("http://host:4318", "", "http/protobuf", "http://host:4318/v1/traces"),
        ("https://host/otlp/v1/traces", "", "http/protobuf", "https://host/otlp/v1/traces"),
        ("http://host:9/", "HTTP/protobuf", "http/protobuf", "http://host:9/v1/traces"),
    ],
)
def test_endpoints_as_people_write_them(monkeypatch, given, variable, protocol, url):
    monkeypatch.setenv(PROTOCOL_VARIABLES[0], variable)
    assert tuple(map(str, resolve_endpoint(given))) == (protocol, url)


def test_what_cannot_send_traces_is_named(monkeypatch):
    for endpoint in ("ftp://host", "host:port", "http://"):
        with pytest.raises(SetupError, match="has the form"):
            resolve_endpoint(endpoint)
    monkeypatch.setenv(PROTOCOL_VARIABLES[1], "http/json")
    with pytest.raises(SetupError, match="grpc or http/protobuf"):
        resolve_endpoint("host:4317")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(SetupError, match="needs the otel extra"):
        Traces("127.0.0.1:9")
