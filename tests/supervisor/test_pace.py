import pytest
from msgspec.structs import replace

from rankguard.runtime.self_check import make_deployment
from rankguard.scheduler.scheduler import Plan, StepRule
from rankguard.spec.model_shape import AttentionSpec, ExpertsSpec, Mixture, ModelShape, Rope
from rankguard.spec.sharding import split
from rankguard.supervisor.clock import RunClock
from rankguard.supervisor.pace import Pace

SHAPE = ModelShape(
    layers=32, hidden=4096, heads=32, kv_heads=8, head_dim=128, intermediate=14336, vocab=128256,
    max_positions=131072, rope=Rope(5e5), dtype="bfloat16",
)  # fmt: skip


def deployment(shape, device="cpu"):
    return replace(make_deployment(device=device), shape=shape, shards=split(shape, 1))


def step(start, stop):
    return Plan(StepRule(256), tokens=stop - start, logit_rows=1, attended=(stop - start + 1) * stop)


def test_the_stall_deadline_grows_with_tokens_and_context_but_never_falls_below_the_setting():
    pace = Pace(deployment(SHAPE))
    pace.note_step(step(100, 101), 0.5)
    decode, prefill, far_prefill = (
        pace.stall_seconds(step(*span), 2.0) for span in [(100, 101), (0, 256), (80000, 80256)]
    )
    assert decode == 2.0
    assert 2.0 < prefill < far_prefill / 3


def test_a_prompt_gets_the_time_to_read_every_expert_though_a_decode_reads_few():
    def prompt_seconds(experts):
        mixture = Mixture(experts=experts, top_k=2, width=14336)
        shape = replace(SHAPE, mixture=mixture, layer_pattern=((AttentionSpec(), ExpertsSpec()),))
        pace = Pace(deployment(shape))
        pace.note_step(step(100, 101), 0.5)
        return pace.stall_seconds(step(0, 128), 0.5)

    assert prompt_seconds(256) > 5 * prompt_seconds(2) and prompt_seconds(512) < 1.1 * prompt_seconds(256)


@pytest.mark.parametrize(("device", "longer"), [("cpu", True), ("cuda", False)])
def test_on_cpu_many_rows_of_logits_get_time_to_be_sampled(device, longer):
    pace, wide = Pace(deployment(SHAPE, device)), Plan(StepRule(256), tokens=256, logit_rows=256)
    pace.note_step(wide, 0.1)
    assert (pace.stall_seconds(wide, 0.5) > 0.5) == longer


def test_time_in_which_the_front_did_not_run_does_not_count():
    clock = RunClock(iter([0.0, 0.05, 6.05, 6.1]).__next__)
    assert [clock.now() for _ in range(3)] == pytest.approx([0.05, 0.175, 0.225])


def test_a_step_gets_the_time_to_check_a_long_prefix():
    pace, checking = Pace(deployment(SHAPE)), step(100, 101)
    pace.note_step(checking, 0.05)
    assert pace.stall_seconds(checking, 0.5) == 0.5
    checking.summed_blocks = 4096
    assert pace.stall_seconds(checking, 0.5) > 30
