"""Each machine of recovery alone, with no engine and no clock. tests/simulator/ tries them together."""

import signal
from types import SimpleNamespace

import pytest

from rankguard.scheduler.request import Request
from rankguard.scheduler.scheduler import Plan, StepRule
from rankguard.spec.sampling import Sampling
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor import events as ev
from rankguard.supervisor.cluster import Device, Placement
from rankguard.supervisor.detection import Verdict
from rankguard.supervisor.recovery.blame import Blame
from rankguard.supervisor.recovery.devices import Devices
from rankguard.supervisor.recovery.groups import FIRST_START_ATTEMPTS, Groups, Phase, may_have_corrupted_cache
from rankguard.supervisor.recovery.step_size import StepSize

NEAR, FAR = DEVICES = Device(0, "near", 0), Device(1, "far", 0)
ERROR = Verdict("error", 0, "it broke", 0)


def fenced(epoch=1, verdict=ERROR, **evidence):
    return ev.Fenced(epoch=epoch, devices=DEVICES, verdict=verdict, found_at=0, **evidence)


def kinds(actions):
    return [type(action) for action in actions]


# A group's life


def starting_groups():
    groups = Groups(settings=Settings(model="fake"), placement=Placement(0, DEVICES, None, True, 0))
    assert kinds(groups.proceed(DEVICES, 0)) == [ev.StartGroup]
    return groups


def fail_active(groups, **evidence):
    assert groups.note_verdict(groups.active, ERROR, 0) == [ev.FenceGroup(groups.active, ERROR)]
    assert (groups.phase, groups.proceed(DEVICES, 0)) == (Phase.FENCING, [])
    return groups.note_fenced(fenced(groups.active, **evidence), 0)


def test_a_server_whose_first_group_never_starts_exits():
    groups = starting_groups()
    for _ in range(FIRST_START_ATTEMPTS - 1):
        assert kinds(fail_active(groups)[1]) == [ev.RecordIncident]
        assert kinds(groups.proceed(DEVICES, 0)) == [ev.StartGroup]
    assert kinds(fail_active(groups)[1]) == [ev.FailRequests, ev.Exit]


def test_a_host_that_does_not_answer_the_fence_is_the_cause_and_nobody_else_is_blamed():
    groups = starting_groups()
    to_blame, (incident,) = fail_active(groups, lost_hosts={"far"})
    assert (to_blame, incident.verdict.cause, incident.verdict.rank) == (None, "host_lost", 1)
    assert groups.proceed([NEAR], 0) == [ev.Place([NEAR])]


@pytest.mark.parametrize(("number", "expected"), [(signal.SIGKILL, False), (signal.SIGSEGV, True)])
def test_a_crash_after_the_verdict_still_costs_the_cache(number, expected):
    assert may_have_corrupted_cache(fenced(exit_codes={0: -signal.SIGKILL, 1: -number})) is expected


# Blame


def die(blame, requests, rule):
    segments = [SimpleNamespace(start=0, stop=2) for _ in requests]
    step = Plan(rule, requests=list(requests), segments=segments, tokens=2 * len(requests))
    return blame.accuse(fenced(lost_steps=[step]), ERROR, budget=256, serving_since=0, now=0)


def suspects_of_two_deaths(count):
    blame, requests = Blame(recovery_timeout=60), [Request("id", [1, 2], 1, Sampling()) for _ in range(count)]
    die(blame, requests, StepRule(256))
    assert [(rule.kind, rule.stop_at) for rule in blame.step_rules(256, 0, False)] == [("ordinary", {})]
    die(blame, requests, StepRule(256))
    assert [rule.kind for rule in blame.step_rules(256, 0, False)] == ["control"]
    blame.note_passed_control()
    return blame, requests


def test_after_a_second_death_the_newest_is_tried_alone_and_the_others_in_halves():
    blame, requests = suspects_of_two_deaths(4)
    assert [blame.suspects[request].max_trial_batch_size for request in requests] == [2, 2, 2, 1]
    assert blame.step_rules(256, 0, False)[0].only == requests[:2]


@pytest.mark.parametrize("control_passes", [True, False])
def test_a_lone_death_is_a_strike_only_after_the_control(control_passes):
    blame, requests = suspects_of_two_deaths(1)
    trial, outcomes = blame.step_rules(256, 0, False)[0], []
    for _ in range(5):
        outcomes += die(blame, requests, trial)
        blame.note_new_group()
        if control_passes:
            blame.note_passed_control()
    assert kinds(outcomes) == [ev.Convict] * control_passes


def test_a_suspect_that_gets_through_is_forgotten():
    blame, (request,) = suspects_of_two_deaths(1)
    request.computed = request.furthest = 2
    blame.clear_survivors()
    assert not blame.is_searching


# Devices


def test_a_device_is_set_aside_after_two_failures_in_a_row_and_returns_by_a_probe():
    devices = Devices(all=DEVICES, healthy=DEVICES)
    assert devices.note_failure(NEAR, "it broke", 0) == []
    assert devices.note_failure(NEAR, "it broke", 0) == [ev.SetAside(NEAR, "it broke")]
    assert [devices.start_due_probes(now) for now in (1, 2, 3)] == [[], [NEAR], []]
    assert (devices.healthy, devices.note_passed_probe(NEAR, 1.0, False, 3), devices.healthy) == (
        (FAR,),
        [ev.TakeBack(NEAR)],
        DEVICES,
    )


def test_failures_that_move_between_devices_set_none_aside():
    devices = Devices(all=DEVICES, healthy=DEVICES)
    assert not any(devices.note_failure(device, "it broke", 0) for device in (NEAR, FAR, NEAR))
    assert devices.every_group_fails


def test_a_device_whose_rank_may_be_alive_is_set_aside():
    actions = Devices(all=DEVICES, healthy=DEVICES).note_fenced(fenced(exit_codes={0: None}, lost_hosts={"far"}), 0)
    assert actions == [ev.SetAside(NEAR, "its rank would not die"), ev.SetAside(FAR, "its host does not answer")]


# The size of steps


def test_the_budget_halves_and_waits_longer_after_growth_that_failed():
    def after_commit(now):
        size.note_commit(now)
        return size.tokens

    size = StepSize(max_tokens=256, tokens=256)
    size.note_out_of_memory(200, 0)
    assert [after_commit(9), after_commit(10)] == [100, 126]
    size.note_out_of_memory(126, 10)
    assert [after_commit(29), after_commit(30)] == [63, 79]


def test_a_step_of_one_token_cannot_be_halved():
    size = StepSize(max_tokens=256, tokens=256)
    size.note_out_of_memory(1, 0)
    assert size.tokens == 256
