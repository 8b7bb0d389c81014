import pytest

from rankguard.rpc.messages import Segment
from rankguard.spec.model_shape import ModelShape, Rope
from rankguard.supervisor.clock import RunClock
from rankguard.supervisor.pace import StallDeadline, StepBudget, measure_work

SHAPE = ModelShape(
    layers=32, hidden=4096, heads=32, kv_heads=8, head_dim=128, intermediate=14336, vocab=128256,
    max_positions=131072, rope=Rope(5e5), dtype="bfloat16",
)  # fmt: skip


def work(start, stop):
    return measure_work(SHAPE, [Segment(0, start, stop, True)], stop - start, 1)


def test_the_stall_deadline_grows_with_tokens_and_context_but_never_falls_below_the_setting():
    deadline = StallDeadline(2.0)
    deadline.note_step(work(100, 101), 0.5)
    decode, prefill, far_prefill = (deadline.seconds_for(w) for w in (work(100, 101), work(0, 256), work(80000, 80256)))
    assert decode == 2.0
    assert 2.0 < prefill < far_prefill / 3


def test_a_repeated_stall_lengthens_the_deadline_until_the_step_passes():
    deadline = StallDeadline(2.0)
    deadline.note_step(work(0, 1), 0.01)
    deadline.lengthen()
    assert deadline.seconds_for(work(0, 1)) == 4.0
    deadline.relax()
    assert deadline.seconds_for(work(0, 1)) == 2.0


def test_steps_shrink_at_once_and_grow_back_slowly():
    budget = StepBudget(256)
    budget.shrink(200, now=0)
    budget.note_step(9)
    assert budget.tokens == 100
    budget.note_step(10)
    assert budget.tokens == 126
    budget.shrink(126, now=11)
    budget.note_step(30)
    assert budget.tokens == 63, "growth that failed is tried later the next time"
    for now in range(31, 300):
        budget.note_step(now)
    assert budget.tokens == 256


def test_time_in_which_the_front_did_not_run_does_not_count():
    clock = RunClock(iter([0.0, 0.05, 6.05, 6.1]).__next__)
    assert [clock.now() for _ in range(3)] == pytest.approx([0.05, 0.3, 0.35])
