"""Each fault strikes once, under load. No stream is harmed, and the incident names the cause and the rank."""

import json
import os
import signal

import pytest

from tests.support.load import Load
from tests.support.prompts import prompt


def summary(incidents):
    return [(incident["cause"], incident["rank"]) for incident in incidents]


def pid_of(server, rank):
    return server.status()["ranks"][rank]["pid"]


@pytest.mark.parametrize("rank", range(3))
def test_a_killed_rank_costs_no_token_and_no_recomputation(server, tiny_model, rank):
    before, standby = server.last_incident_id(), server.status()["standby_pids"]
    load = Load(server, tiny_model)
    os.kill(pid_of(server, rank), signal.SIGKILL)
    load.assert_unharmed()
    (incident,) = server.incidents_after(before)
    assert summary([incident]) == [("exited", rank)]
    assert (incident["recovery"], incident["requests_resumed"], incident["tokens_recomputed"]) == ("standby", 8, 0)
    assert [member["pid"] for member in server.status()["ranks"]] == standby


def test_a_seeded_sampled_stream_is_the_same_as_with_no_fault(server, tiny_model):
    fields = {"temperature": 1.0, "top_p": 0.9, "seed": 7, "frequency_penalty": 0.3}
    load = Load(server, tiny_model, streams=3, **fields)
    server.chaos("kill", rank=1)
    assert load.finish() == [server.complete(ids, 300, **fields) for ids in load.prompts]
    assert load.finish()[0] != server.complete(load.prompts[0], 300, **fields | {"seed": 8})


@pytest.mark.parametrize(
    ("fault", "rank", "cause", "in_stack"),
    [
        ("freeze", 0, "unresponsive", "rank.py"),
        ("freeze", 2, "unresponsive", "rank.py"),
        ("hang", 0, "stalled", "faults.py"),
        ("hang", 1, "stalled", "faults.py"),
        ("hang", 2, "stalled", "faults.py"),
        ("skip_collective", 0, "corrupt", "rank.py"),
        ("skip_collective", 2, "corrupt", "rank.py"),
        ("error", 1, "error", "faults.py"),
        ("nan", 0, "corrupt", "rank.py"),
        ("nan", 2, "corrupt", "rank.py"),
    ],
)
def test_a_fault_is_named_from_its_evidence(server, tiny_model, fault, rank, cause, in_stack):
    before = server.last_incident_id()
    load = Load(server, tiny_model)
    server.chaos(fault, rank=rank)
    load.assert_unharmed()
    (incident,) = server.incidents_after(before)
    assert summary([incident]) == [(cause, rank)]
    assert in_stack in incident["stack"]
    assert incident["tokens_recomputed"] == 0
    assert server.metric("rankguard_incidents_total", cause=cause, rank=rank) >= 1


def test_a_segmentation_fault_is_cured_by_replay(server, tiny_model):
    before, recomputed = server.last_incident_id(), server.metric("rankguard_tokens_recomputed_total")
    load = Load(server, tiny_model)
    os.kill(pid_of(server, 1), signal.SIGSEGV)
    load.assert_unharmed()
    (incident,) = server.incidents_after(before)
    assert "SIGSEGV" in incident["detail"]
    assert "Segmentation fault" in incident["stack"]
    assert incident["tokens_recomputed"] >= sum(map(len, load.prompts))
    assert server.metric("rankguard_tokens_recomputed_total") == recomputed + incident["tokens_recomputed"]


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "exited"), (signal.SIGSTOP, "unresponsive")])
def test_a_fault_in_an_idle_server_needs_no_request_to_be_found(server, number, cause):
    before = server.last_incident_id()
    os.kill(pid_of(server, 1), number)
    assert summary(server.incidents_after(before)) == [(cause, 1)]


def test_a_slow_rank_shows_in_the_lag_and_is_not_killed(server):
    def lags():
        return [server.metric("rankguard_rank_lag_seconds_total", rank=rank) for rank in range(3)]

    before, earlier = server.last_incident_id(), lags()
    server.chaos("slow", rank=1, factor=200, seconds=600)
    server.complete(prompt(20), 10)
    gained = [now - then for now, then in zip(lags(), earlier, strict=True)]
    assert gained[1] > max(gained[0], gained[2])
    assert server.last_incident_id() == before


def test_the_prefix_cache_outlives_a_failover(server):
    def cached_tokens():
        body = {"prompt": prompt(200, seed=99), "max_tokens": 1}
        return server.client.post("/v1/completions", json=body).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    before = server.last_incident_id()
    assert cached_tokens() == 0
    server.chaos("kill", rank=0)
    server.incidents_after(before)
    assert cached_tokens() == 192


def test_an_incident_has_one_log_line_and_a_file_with_no_user_text(server, incident_dir):
    before = server.last_incident_id()
    server.chaos("hang", rank=2)
    server.complete("the launch code is swordfish", 4)
    (incident,) = server.incidents_after(before)

    def resolved_file():
        texts = [path.read_text() for path in incident_dir.glob(f"incident-*-{incident['id']}.json")]
        return texts and json.loads(texts[0])["incident"] == incident and texts[0]

    text = server.wait_for_status(lambda _: resolved_file()) and resolved_file()
    file = json.loads(text)
    assert file["version"] == 1
    assert [moment["event"] for moment in file["timeline"]] == ["last_healthy", "verdict", "fenced", "serving"]
    assert [rank["ticks"] - file["ranks"][2]["ticks"] for rank in file["ranks"]] == [1, 1, 0]
    # The two that wait are inside the compiled pass, as with no fault.
    assert [("threads.py" in rank["stack"], "all_reduce" in rank["stack"]) for rank in file["ranks"]] == [
        (True, False),
        (True, False),
        (False, True),
    ]
    assert file["steps"][0]["requests"] == 1
    assert "swordfish" not in text + server.log()
    assert server.log().count(f"incident {incident['id']}: stalled, rank 2") == 1
