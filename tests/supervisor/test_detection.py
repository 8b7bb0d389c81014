import signal

import pytest

from rankguard.rpc.messages import RankError, Result
from rankguard.supervisor.detection import Observation, Wait, judge, judge_result, judge_step

NOW, TIMEOUT = 100.0, 2.0
OVERDUE, IN_TIME = Wait(NOW - 2.2, 2.0), Wait(NOW - 1.0, 2.0)


def seen(silent_for=0.05, **fields):
    return Observation(NOW - silent_for, **fields)


def troubled(rank, kind, ago=0.2):
    return seen(error=RankError(1, rank, kind, "summary", ""), error_at=NOW - ago)


@pytest.mark.parametrize(
    ("ranks", "wait", "expected"),
    [
        ([seen(), seen()], None, None),
        ([seen(ticks=1), seen(ticks=5)], IN_TIME, None),
        ([seen(), seen(exit_code=-9)], None, ("exited", 1)),
        ([troubled(0, "communicator"), seen(exit_code=0)], OVERDUE, ("exited", 1)),
        ([seen(), seen(2.1)], None, ("unresponsive", 1)),
        ([seen(2.1)], None, ("unresponsive", 0)),
        ([seen(2.1), seen(2.05)], None, ("unresponsive", None)),
        # A frozen rank's old counter must not be read as a stall, its own or a waiting peer's.
        ([seen(ticks=4), seen(1.9, ticks=9)], OVERDUE, None),
        ([seen(ticks=5), seen(ticks=4), seen(ticks=5)], OVERDUE, ("stalled", 1)),
        ([seen(ticks=5), seen(ticks=5)], OVERDUE, ("stalled", None)),
        ([seen(ticks=4), seen(ticks=4), seen(ticks=5)], OVERDUE, ("stalled", None)),
        ([seen(ticks=6, answered=3), seen(ticks=6, answered=2)], OVERDUE, ("stalled", 1)),
        ([seen(ticks=6)], OVERDUE, ("stalled", 0)),
        ([seen(), troubled(1, "error", ago=0.01)], None, None),
        ([seen(), troubled(1, "error")], None, ("error", 1)),
        ([troubled(0, "communicator", ago=0.3), troubled(1, "out_of_memory")], None, ("out_of_memory", 1)),
        ([troubled(0, "out_of_memory", 0.01), troubled(1, "out_of_memory", 0)], None, ("out_of_memory", None)),
        ([troubled(0, "error", ago=0)], None, ("error", 0)),
        ([seen(), troubled(1, "device")], None, ("device_lost", 1)),
        ([troubled(0, "communicator"), seen()], OVERDUE, None),
        ([troubled(0, "communicator", ago=2.2), seen()], OVERDUE, ("error", None)),
    ],
)
def test_the_evidence_names_the_cause_and_the_rank(ranks, wait, expected):
    verdict = judge(ranks, NOW, TIMEOUT, wait)
    assert (verdict and (verdict.cause, verdict.rank)) == expected


@pytest.mark.parametrize(
    ("rank", "expected"),
    [
        (seen(exit_code=-signal.SIGKILL), False),
        (seen(exit_code=-signal.SIGSEGV), True),
        (seen(exit_code=signal.SIGSEGV), False),
        (troubled(0, "illegal_access"), True),
        (troubled(0, "error"), False),
    ],
)
def test_the_cache_is_distrusted_after_a_crash_that_may_corrupt_memory(rank, expected):
    assert judge([rank], NOW, TIMEOUT, None).may_corrupt_memory is expected


def result(rank, tokens=(7, 8), non_finite=(), first_bad_tick=0, collectives=6):
    return Result(1, rank, 0, collectives, 0.0, first_bad_tick, list(tokens), list(non_finite), {}, {})


def test_a_wrong_count_of_collectives_names_its_rank():
    assert judge_result(result(1), 6, NOW) is None
    assert judge_result(result(1, collectives=5), 6, NOW).rank == 1


@pytest.mark.parametrize(
    ("results", "expected"),
    [
        ([result(0), result(1)], None),
        ([result(0, non_finite=[1], first_bad_tick=5), result(1, non_finite=[1], first_bad_tick=3)], (1, (1,))),
        ([result(0, non_finite=[0], first_bad_tick=3), result(1, non_finite=[1], first_bad_tick=3)], (None, (0, 1))),
        ([result(0), result(1, tokens=(7, 9)), result(2)], (1, ())),
        ([result(0), result(1, tokens=(7, 9))], (None, ())),
    ],
)
def test_a_step_commits_only_when_all_ranks_agree_on_finite_results(results, expected):
    verdict = judge_step(results, NOW)
    assert (verdict and (verdict.rank, verdict.bad_segments)) == expected
