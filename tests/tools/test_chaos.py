import json
import re
import signal
import subprocess
import urllib.request

import pytest

from tests.support.server import Server, wait_until
from tests.tools.support import COMMAND, ROOT, assert_refused, event, rankguard, serving, status_body

pytestmark = pytest.mark.slow

LIGHT = ("--concurrency", 2, "--output-len", 24)


def chaos(scenario, url, *flags):
    result = rankguard("chaos", scenario, "--url", url, "--json", *flags)
    assert result.returncode in (0, 1), result.stderr
    return result.returncode, json.loads(result.stdout)


def lossy_proxy(server, harm=lambda events: None, unstreamed=lambda content: content):
    """Passes everything on, but lets `harm` change each stream's events."""

    def respond(path, body, headers):
        request = urllib.request.Request(server.url + path, json.dumps(body).encode() if body else None)
        with urllib.request.urlopen(request) as response:
            content = response.read()
        if not (body and body.get("stream")):
            return 200, [unstreamed(content)]
        events = [json.loads(line[6:]) for line in content.splitlines() if line.startswith(b"data: {")] + [b"[DONE]"]
        harm(events)
        return 200, map(event, events)

    return serving(respond)


def drop(events):
    del events[3]


def repeat(events):
    events.insert(3, events[3])


def change(events):
    events[3]["choices"][0]["token_ids"][0] ^= 1


def change_the_last(events):
    last = [each for each in events[:-1] if each["choices"] and each["choices"][0]["token_ids"]][-1]
    last["choices"][0]["token_ids"][-1] ^= 1


def swap(events):
    events[2], events[5] = events[5], events[2]


def garble_text(events):
    events[3]["choices"][0]["text"] += "x"


def cut(events):
    del events[-1]


def test_every_fault_is_survived_and_named(server):
    code, verdict = chaos("all", server.url, "--concurrency", 4)
    assert (code, verdict["streams_lost"]) == (0, 0), verdict
    faults = {each["fault"]: each for each in verdict["faults"]}
    causes = {"kill": "exited", "freeze": "unresponsive", "hang": "stalled", "error": "error", "nan": "corrupt"}
    causes |= {"bit_flip": "corrupt", "bad_device": "error"}
    causes |= {"cache_flip": "corrupt", "wrong_arithmetic": "corrupt", "slow_device": "slow"}
    for fault, cause in (causes | {"oom": "out_of_memory", "device_lost": "device_lost"}).items():
        assert (faults[fault]["cause"], faults[fault]["blamed_rank"]) == (cause, faults[fault]["rank"])
    assert (faults["slow"]["incidents"], faults["poison"]["cause"]) == (0, "exited")
    assert faults["hang"]["pause_seconds"] > 0.4
    assert [faults[fault]["tensor_parallel_size"] for fault in ("device_lost", "device_back")] == [2, 3]


def test_a_timeline_is_played_in_order(server):
    result = rankguard("chaos", ROOT / "configs/chaos/crash-burst.yaml", "--url", server.url, *LIGHT)
    assert result.returncode == 0, result
    rows = [line.split()[:4] for line in result.stdout.splitlines() if line.startswith("kill")]
    assert rows == [["kill", rank, "exited", rank] for rank in "010"]


@pytest.mark.parametrize(
    ("harm", "problem"),
    [
        (drop, "tokens arrived instead of"),
        (repeat, "tokens arrived instead of"),
        (change, "not what the undisturbed model says"),
        (change_the_last, "not what the undisturbed model says"),
        (swap, "not what the undisturbed model says"),
        (garble_text, "the text differs"),
        (cut, "without [DONE]"),
    ],
)
def test_a_lossy_server_is_exit_1(server, harm, problem):
    with lossy_proxy(server, harm) as url:
        code, verdict = chaos("clear", url, *LIGHT)
    assert (code, verdict["passed"]) == (1, False)
    assert verdict["streams_lost"] == verdict["streams"] > 0
    assert all(problem in found for found in verdict["faults"][0]["problems"]), verdict


def test_the_proxy_itself_loses_nothing(server):
    with lossy_proxy(server) as url:
        assert chaos("kill", url, *LIGHT)[0] == 0


@pytest.mark.parametrize(("tolerance", "expected_code"), [(1, 0), (0, 1)])
def test_a_sound_answer_passes_though_the_baseline_took_another_path(server, tolerance, expected_code):
    with lossy_proxy(
        server, unstreamed=lambda content: re.sub(rb'("token_ids":\[)(\d)', rb"\g<1>9,\2", content)
    ) as url:
        code, verdict = chaos("clear", url, *LIGHT, "--tolerance", tolerance)
    assert (code, verdict["streams_identical"]) == (expected_code, 0), verdict


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_faults_are_lifted_when_it_is_interrupted(server, tmp_path, ending):
    timeline = tmp_path / "long.yaml"
    timeline.write_text("events: [{fault: poison, token_id: 1}, {fault: clear, at: 600}]")
    known = len(server.status()["incidents"])
    command = [*COMMAND, "chaos", str(timeline), "--url", server.url, *map(str, LIGHT)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: len(server.status()["incidents"]) > known)
        finally:
            process.send_signal(ending)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + ending
    assert len(server.complete([5, 1], 4)) == 4


def test_a_server_left_without_a_device_fails_the_run_and_is_restored(tiny_model):
    with Server(tiny_model, "--enable-chaos") as server:
        code, verdict = chaos("device_lost", server.url, *LIGHT)
        assert server.status()["state"] == "serving"
    problems = verdict["faults"][0]["problems"]
    assert (code, problems[0].partition(":")[0]) == (1, "the server cannot serve")
    assert not any("without [DONE]" in problem for problem in problems)


def test_mistakes_are_one_line(server):
    assert_refused(rankguard("chaos", "kil", "--url", server.url), "did you mean kill")
    assert_refused(rankguard("chaos", "kill", "--rank", 3, "--url", server.url), "no rank 3")
    with serving(lambda path, *_: (200, status_body()) if path == "/status" else (404, {})) as url:
        assert_refused(rankguard("chaos", "kill", "--url", url), "--enable-chaos")
