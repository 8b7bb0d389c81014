import pytest

from rankguard.scheduler.suspects import Suspects
from tests.scheduler.simulation import Ranks, request, scheduler


def serve(requests, kills, *, replay=False, num_blocks=64):
    """Runs steps as the engine does, and ends the group whenever `kills(plan, deaths so far)`. Returns the deaths."""
    steps, suspects, ranks, deaths = scheduler(num_blocks, max_num_seqs=16), Suspects(), Ranks(), 0
    for arrived, each in enumerate(requests):
        each.times.arrived = arrived
        steps.add(each)
    while steps.unfinished():
        suspects.clear_survivors()
        plan = steps.plan_probe() if suspects.probe_next else steps.plan(40, suspects.on_trial)
        if kills(plan, deaths):
            deaths += 1
            assert deaths < 200
            steps.roll_back()
            ranks.replace_group()
            if convicted := suspects.note_death({r: p.stop for r, p in zip(plan.requests, plan.segments, strict=True)}):
                steps.finish(convicted)
            if replay:
                steps.replay(steps.running)
        else:
            steps.commit(ranks.run(plan))
            if not plan.segments:
                suspects.note_probe_passed()
    return deaths


def holds(plan, poison, position):
    return any(r is poison and p.start <= position < p.stop for r, p in zip(plan.requests, plan.segments, strict=True))


def endings(requests):
    return ["length" if each.generated == each.max_tokens else "error" for each in requests]


@pytest.mark.parametrize("num_blocks", [64, 7])
@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("guilty", range(8))
def test_only_the_request_that_kills_every_group_fails(guilty, replay, num_blocks):
    requests = [request([index] * (130 if index == guilty else 3), 30) for index in range(8)]
    serve(requests, lambda plan, _: holds(plan, requests[guilty], 125), replay=replay, num_blocks=num_blocks)
    assert endings(requests) == ["error" if index == guilty else "length" for index in range(8)]


def test_the_newest_request_is_convicted_after_four_deaths():
    requests = [request([index], 30) for index in range(8)]
    assert serve(requests, lambda plan, _: holds(plan, requests[-1], 5)) == 4


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("outage", range(1, 12))
def test_groups_that_die_whatever_they_run_fail_nobody(count, outage):
    requests = [request([index], 5) for index in range(count)]
    serve(requests, lambda _, deaths: deaths < outage)
    assert endings(requests) == ["length"] * count


def test_requests_that_kill_only_together_both_finish():
    requests = [request([index], 5) for index in range(2)]
    serve(requests, lambda plan, _: len(plan.requests) == 2)
    assert endings(requests) == ["length", "length"]
