import msgspec
import pytest

from rankguard.spec.errors import SetupError
from rankguard.supervisor.telemetry.status import Incident, Status
from rankguard.tools.chaos.load import Load, Script, is_tie
from rankguard.tools.chaos.scenario import (
    Event,
    check_events,
    misjudgements,
    named_events,
    read_scenario,
    read_timeline,
)
from rankguard.tools.client import Answer
from tests.tools.support import ROOT, incident, rank_status, status_body


def status_on(*hosts):
    ranks = [rank_status(rank, host=host) for rank, host in enumerate(hosts)]
    return msgspec.convert(status_body(ranks=ranks), Status)


@pytest.mark.parametrize(
    ("fault", "seen", "problem"),
    [
        ("kill", [("exited", 1)], None),
        ("kill", [], "no incident had the cause exited"),
        ("kill", [("exited", 0)], "rank 0 was blamed instead of rank 1"),
        ("hang", [("stalled", None)], "no rank was blamed"),
        ("hang", [("unresponsive", 1)], "no incident had the cause stalled"),
        ("kill", [("exited", 1), ("stalled", 0)], "unexpected incident"),
        ("slow", [], None),
        ("slow", [("stalled", 1)], "unexpected incident"),
        ("slow", [("slow", 1)], "unexpected incident"),
        ("slow_device", [("slow", 1)], None),
        ("slow_device", [("slow", 2)], "rank 2 was blamed"),
        ("slow_device", [], "no incident had the cause slow"),
        ("skip_collective", [("stalled", 1)], None),
        ("device_lost", [("exited", 1), ("device_lost", 1)], None),
        ("device_lost", [("exited", 1)], "no incident had the cause device_lost"),
        ("host_lost", [("unresponsive", 2), ("host_lost", 2)], None),
        ("host_lost", [("host_lost", 0)], "rank 0 was blamed"),
    ],
)
def test_the_servers_verdicts_are_judged(fault, seen, problem):
    incidents = [msgspec.convert(incident(cause=cause, rank=rank), Incident) for cause, rank in seen]
    problems = misjudgements(Event(fault, rank=1), incidents, status_on("a", "b", "b"), set())
    assert problem in problems[0] if problem else problems == []


@pytest.mark.parametrize(
    ("fault", "right"),
    [("bit_flip", ["weights", None]), ("cache_flip", ["cache"]), ("wrong_arithmetic", ["arithmetic"])],
)
def test_damage_must_be_found_by_its_own_check(fault, right):
    for damage in ("weights", "cache", "arithmetic", None):
        found = msgspec.convert(incident(cause="corrupt", damage=damage), Incident)
        problems = misjudgements(Event(fault, rank=1), [found], status_on("a", "a"), set())
        assert problems == ([] if damage in right else [f"incident 1 names the wrong damage: {damage or 'none'}"])


@pytest.mark.parametrize(("cause", "rank", "problems"), [("slow", 1, 0), ("slow", 0, 1), ("stalled", 1, 1)])
def test_a_device_that_is_still_slow_may_be_named_again(cause, rank, problems):
    named = msgspec.convert(incident(cause=cause, rank=rank), Incident)
    assert len(misjudgements(Event("slow", rank=1), [named], status_on("a", "a"), set(), {1})) == problems


@pytest.mark.parametrize(("fault", "need"), [("slow_device", "2 ranks"), ("cache_flip", "prefix cache")])
def test_a_fault_that_could_never_be_found_is_refused(fault, need):
    check_events([Event(fault)], status_on("a", "a"), reuses_prefixes=True)
    with pytest.raises(SetupError, match=need):
        check_events([Event(fault)], status_on("a"), reuses_prefixes=False)


@pytest.mark.parametrize(
    ("chosen", "alternatives", "tie"),
    [(-1.0, [-1.0, -9.0], True), (-1.9, [-1.0, -9.0], True), (-2.1, [-1.0, -9.0], False), (-6.2, [-6.0, -6.3], False)],
)
def test_only_rounding_is_forgiven(chosen, alternatives, tie):
    assert is_tie(chosen, alternatives, tolerance=1.0) == tie


def test_the_pause_is_the_longest_wait_that_touches_the_fault():
    load = Load(client=None, tolerance=1.0)
    answers = Answer(sent=0, ended=13, times=[9, 10, 13]), Answer(sent=11, times=[12, 14])
    load.scripts = [Script([], 0, None, [answer]) for answer in answers]
    assert [load.pause(10.5, 14), load.pause(13.5, 14), load.pause(13.5, 20)] == [3, 2, 6]


@pytest.mark.parametrize(
    ("hosts", "losses"),
    [
        ("a", []),
        ("aa", ["slow_device", "wrong_arithmetic", "bad_device", "device_lost"]),
        ("ab", ["slow_device", "wrong_arithmetic", "bad_device", "device_lost", "host_lost"]),
    ],
)
def test_all_holds_the_losses_that_the_server_can_survive(hosts, losses):
    faults = [event.fault for event in named_events("all", status_on(*hosts), None)]
    assert [fault for fault in faults if fault.endswith(("_lost", "_device", "_arithmetic"))] == losses
    assert faults.count("device_back") == len(losses)


def test_a_timeline_may_be_written_loosely(tmp_path):
    path = tmp_path / "loose.yaml"
    path.write_bytes(
        b'\xef\xbb\xbfevents:\r\n- {Fault: Skip-Collective, rank: "1", at: "2.5", wait-for-standby: no}\r\n'
    )
    assert read_scenario(str(path)) == [Event("skip_collective", rank=1, at=2.5, wait_for_standby=False)]
    assert read_scenario("Device-Lost") == "device_lost"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "events"),
        ("events: []", "events"),
        ("events: [{fault: kil}]", "kil"),
        ("events: [{fault: kill, rnak: 1}]", "rnak"),
        ("events: [{fault: kill}, {fault: kill, at: -1}]", r"events\[1\]\.at"),
        ("events: [{fault: kill", "line 1"),
        ("#" * 2**21, "limit"),
    ],
    ids=lambda text: text[:50],
)
def test_a_bad_timeline_is_refused_in_one_line(tmp_path, text, named):
    path = tmp_path / "bad.yaml"
    path.write_text(text)
    with pytest.raises(SetupError, match=named) as refusal:
        read_scenario(str(path))
    assert "\n" not in str(refusal.value)


def test_the_examples_read_and_cover_both_losses():
    faults = {event.fault for path in (ROOT / "configs/chaos").iterdir() for event in read_timeline(path)}
    assert {"kill", "device_lost", "host_lost", "device_back"} <= faults
    assert {"slow_device", "wrong_arithmetic", "cache_flip"} <= faults
