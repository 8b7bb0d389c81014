"""One real server, with a JSON log, incident files and traces: what it tells its operator, against what clients saw."""

import json
import os
import signal
import time
from contextlib import ExitStack
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.support import otlp
from tests.support.server import Server, completion_body, wait_until
from tests.tools.support import rankguard

pytestmark = pytest.mark.slow

POISON, POISON_ID = 505, "<b>'poison\"-7"
SAFE = {"logit_bias": {POISON: -100}}
# Every Python under the front prints this as it starts, as a library or a traceback would.
CHATTER = "import sys\nif 'serve' not in sys.orig_argv: print('chatter', file=sys.stderr)"


@pytest.fixture(scope="module")
def watched(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("operator")
    (folder / "sitecustomize.py").write_text(CHATTER)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with ExitStack() as stack:
        receiver = stack.enter_context(otlp.over_grpc())
        flags = "-tp", 2, "--dtype", "float32", "--enable-chaos", "--served-model-name", "tiny", "--swap-space", 1
        flags += "--log-format", "json", "--enable-log-requests", "--incident-dir", folder / "incidents"
        flags += "--otlp-traces-endpoint", receiver.endpoint, "--drain-timeout", 0
        environment = {"PYTHONPATH": path, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        server = stack.enter_context(Server(tiny_model, *flags, env=environment))
        server.receiver, server.incident_dir = receiver, folder / "incidents"
        yield server


@pytest.fixture
def server(watched):
    watched.wait_for_status(lambda status: len(status["ranks"]) == 2 and status["standby"] == "ready")
    yield watched
    if watched.process.poll() is None:
        watched.chaos("clear")


def logged(server, **fields):
    """It fails unless every whole line of the log is an object."""
    lines = [json.loads(line) for line in server.log().split("\n")[:-1]]
    return [line for line in lines if fields.items() <= line.items()]


def slow_stream(server, tokens, factor=30):
    """It is slow only until the first failover."""
    server.chaos("slow", rank=0, factor=factor, seconds=600)
    stream = server.stream([5, 6, 7], tokens, **SAFE)
    stream.wait_for_tokens(3)
    return stream


def poison(server, headers=None):
    server.chaos("poison", rank=0, token_id=POISON)
    return server.client.post("/v1/completions", json=completion_body([9, POISON], 2), headers=headers)


@pytest.mark.parametrize(
    "fault",
    [
        "kill",
        "freeze",
        "hang",
        "skip_collective",
        "error",
        "nan",
        "oom",
        "poison",
        "bit_flip",
        "bad_device",
        "device_lost",
    ],
)
def test_the_pause_and_the_failures_are_those_that_a_client_saw(server, fault):
    tokens, factor = (1000, 150) if fault == "bit_flip" else (200, 30)  # It must outlast a round of checksums.
    before, stream = server.last_incident_id(), slow_stream(server, tokens, factor)
    if fault == "poison":
        assert poison(server).status_code == 500
    else:
        server.chaos(fault, rank=1, above_tokens=16)
    if fault == "oom":
        server.complete(list(range(24)), 1, **SAFE)
    assert (len(stream.finish()), stream.error) == (tokens, None)
    incidents, offset = server.incidents_after(before), time.time() - time.monotonic()
    gaps = [(start + offset, end + offset) for start, end in pairwise(stream.times)]
    # Tokens that were committed before the verdict may reach the client a moment after it.
    seen = max(end - start for start, end in gaps if any(start - 0.1 < each["time"] < end for each in incidents))
    during = [each for each in incidents if each["time"] < gaps[-1][1]]
    assert max(each["pause_seconds"] for each in during) == pytest.approx(seen, rel=0.1, abs=0.1)
    assert sum(each["requests_failed"] for each in incidents) == (fault == "poison")


def test_a_poison_request_is_named_everywhere(server, page):
    before = server.last_incident_id()
    assert poison(server, {"x-request-id": POISON_ID, "traceparent": otlp.TRACEPARENT}).status_code == 500
    *earlier, last = incidents = server.incidents_after(before)
    assert (last["requests_failed"], last["failed_request_ids"]) == (1, [POISON_ID])
    assert earlier and {each["culprit_request_id"] for each in incidents} == {POISON_ID}

    (conviction,) = wait_until(lambda: logged(server, kind="conviction", request_id=POISON_ID))
    assert (conviction["level"], conviction["incidents"]) == ("error", [each["id"] for each in incidents])
    (ended,) = wait_until(lambda: logged(server, request_id=POISON_ID, status=500))
    assert ended["failovers"] == len(incidents)
    wait_until(lambda: logged(server, incident=last["id"], recovery=last["recovery"]))

    (file,) = server.incident_dir.glob(f"incident-*-{last['id']}.json")
    wait_until(lambda: json.loads(file.read_text())["incident"] == last)
    assert repr(POISON_ID) in rankguard("status", "--url", server.url).stdout

    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("tiny")
    expect(page.locator(f"#incident-{last['id']} summary")).to_contain_text(f"1 request failedcaused by {POISON_ID}")
    expect(page.locator("#plot .curve").first).to_be_attached()

    def traced():
        spans = [span for span in server.receiver.spans if span.trace_id.hex() == otlp.TRACE_ID]
        return len(spans) > len(incidents) and spans

    request, *failovers = wait_until(traced)
    assert (request.name, request.parent_span_id.hex()) == ("llm_request", otlp.PARENT_ID)
    assert request.status.code == request.status.STATUS_CODE_ERROR
    assert [otlp.attributes_of(span)["rankguard.incident"] for span in failovers] == conviction["incidents"]
    for span in failovers:
        assert (span.name, span.parent_span_id) == ("failover", request.span_id)
        assert request.start_time_unix_nano <= span.start_time_unix_nano < span.end_time_unix_nano


def test_the_log_has_others_output_a_new_zygote_and_what_the_drain_cut(server):
    """It ends the server, so it comes last."""
    (zygote,) = [process for process in server.family() if process.name() == "rg-zygote"]
    zygote.kill()
    wait_until(lambda: f"the zygote (pid {zygote.pid})" in server.log())
    stream = slow_stream(server, 2000)
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(30) == 0
    cut = stream.response.headers["x-request-id"]
    assert logged(server, cut_request_ids=[cut], level="warning") and logged(server, request_id=cut, error_status=503)
    assert logged(server, message="chatter") and logged(server, message=f"the dashboard is at {server.url}/dashboard")
    assert logged(server)[0]["message"].startswith("--swap-space is ignored")
