"""Seeded faults of every kind, under load. No token is lost, changed or repeated, and every request ends."""

import asyncio
from collections import Counter

import pytest

from rankguard.scheduler.blocks import BlockPool
from rankguard.scheduler.scheduler import Scheduler, StepRule
from rankguard.scheduler.states import StatePool
from rankguard.supervisor import controller, engine
from rankguard.supervisor.events import Replay
from rankguard.supervisor.recovery import blame, devices, policy
from tests.scheduler.simulation import plan_in_place, slide_ahead
from tests.simulator.machines import FAULTS
from tests.simulator.model import LINEAR_SHAPE, POISON, SHAPE, WINDOWED_SHAPE
from tests.simulator.world import on_virtual_time, simulated

LASTING = ("device_lost", "host_lost", "will_not_die", "out_of_memory", "bit_flip")  # Each slows all that follows it.
SHAPES = SHAPE, LINEAR_SHAPE, WINDOWED_SHAPE
WEIGHTS = [1 if fault in LASTING else 10 for fault in FAULTS]


@on_virtual_time
async def soak(seed, faults):
    """Returns the count of each kind of fault that fired."""
    sizes = {"tensor_parallel_size": 1 + seed % 3, "max_num_seqs": (2, 8)[seed % 2], "max_num_batched_tokens": 64}
    # The cache is small enough to force preemptions.
    cache = {"max_model_len": 256, "kv_cache_memory_bytes": 12 * 2 * 2 * 6 * 32 * 16 * 4, "recovery_timeout": 2000}
    cache |= {"enable_prefix_caching": seed % 5 > 0, "shape": SHAPES[seed // 2 % len(SHAPES)]}
    async with simulated(seed, standby=seed % 7 > 0, **sizes, **cache) as world:
        machines, rng, stem = world.machines, world.rng, world.prompt(100)
        scheduled, poisons = machines.fired_as_scheduled, 0

        async def keep_asking():
            nonlocal poisons
            while scheduled.total() < faults:
                await world.until(lambda: world.supervisor.state != "failed")
                prompt = stem[: rng.randrange(100)] + world.prompt(rng.randint(1, 20))
                if rng.random() < 0.005:
                    client = world.ask([*prompt, POISON], 5)
                    assert (await client.finish(), client.tokens) == ("error", [])
                    poisons += 1
                    continue
                client = world.ask(prompt, rng.randint(1, 40))
                if rng.random() < 0.05:
                    await asyncio.sleep(rng.random() / 5)
                    world.supervisor.abort(client.request)
                    assert await client.finish() in ("abort", "length")
                else:
                    await client.assert_unharmed()

        machines.poison, step = rng.choice(["kill", "segfault", "error", "nan"]), 0
        for fault in rng.choices(FAULTS, WEIGHTS, k=3 * faults):
            machines.schedule(fault, rng.randrange(3), step := step + rng.randint(1, 16))
        await asyncio.gather(*(keep_asking() for _ in range(4)))

        machines.cancel_schedule()
        await world.until(lambda: (status := world.status()).ranks and not status.set_aside)
        await world.ask(stem, 5).assert_unharmed()
        await asyncio.sleep(5)
        status = world.status()
        assert (status.requests_running, status.requests_waiting, status.kv_cache_usage) == (0, 0, 0)
        assert (len(status.ranks), len(machines.groups)) == (sizes["tensor_parallel_size"], 1 + (seed % 7 > 0))
        return scheduled + Counter(poison=poisons)


def soak_many(seeds):
    return sum((soak(seed, 100) for seed in seeds), Counter())


def test_a_thousand_faults_harm_no_request():
    assert set(soak_many(range(10))) == {*FAULTS, "poison"}


@pytest.mark.slow
def test_ten_thousand_faults_harm_no_request():
    fired = soak_many(range(100, 200))
    assert fired.total() >= 10_000
    assert min(fired[fault] for fault in FAULTS) >= 10


def keep_the_cache_after_a_segfault(monkeypatch):
    def decide(*arguments, real=policy.decide):
        state, actions = real(*arguments)
        return state, [action for action in actions if not isinstance(action, Replay)]

    monkeypatch.setattr(policy, "decide", decide)


def activate_without_a_fence(monkeypatch):
    async def fence(group):
        return {}

    monkeypatch.setattr(controller.Group, "fence", fence)


def commit_whatever_the_ranks_say(monkeypatch):
    monkeypatch.setattr(engine, "judge_step", lambda *_: None)


def publish_blocks_before_the_commit(monkeypatch):
    def add_segment(scheduler, plan, request, segment, real=Scheduler._add_segment):
        real(scheduler, plan, request, segment)
        scheduler.pool.publish(request, segment.start, min(segment.stop, len(request.tokens)))

    monkeypatch.setattr(Scheduler, "_add_segment", add_segment)


def slide_windows_before_the_commit(monkeypatch):
    monkeypatch.setattr(BlockPool, "slide_windows", slide_ahead)


def write_states_in_place(monkeypatch):
    monkeypatch.setattr(StatePool, "plan", plan_in_place)


def overlook_a_crash(monkeypatch):
    monkeypatch.setattr(policy, "may_have_corrupted_cache", lambda _: False)


def skip_the_control(monkeypatch):
    monkeypatch.setattr(blame, "control_rule", lambda budget, _: StepRule(budget))


def probe_at_every_event(monkeypatch):
    monkeypatch.setattr(devices.Devices, "start_due_probes", lambda self, _: list(self.aside))


def halve_steps_after_any_failure(monkeypatch):
    def assign_fault(state, *arguments, real=policy._assign_fault):
        state.step_size.note_out_of_memory(64, 0)
        return real(state, *arguments)

    monkeypatch.setattr(policy, "_assign_fault", assign_fault)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (keep_the_cache_after_a_segfault, "wrong tokens"),
        (activate_without_a_fence, "could still write"),
        (commit_whatever_the_ranks_say, "wrong tokens"),
        (publish_blocks_before_the_commit, "wrong tokens"),
        (slide_windows_before_the_commit, "wrong tokens"),
        (write_states_in_place, "wrong tokens"),
        (overlook_a_crash, "groups 4"),
        (skip_the_control, "blame 3"),
        (probe_at_every_event, "devices 3"),
        (halve_steps_after_any_failure, "step_size 2"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        soak_many(range(1, 10))
