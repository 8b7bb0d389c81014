"""Constrained steps go ahead of their masks. A stale or missing mask changes the simulated answer."""

import random
from itertools import pairwise

import pytest

from rankguard.supervisor.masks import LATE_TO_LAG, LONGEST_WAIT_SECONDS
from tests.simulator.machines import IN_A_RANK, ON_THE_WIRE, STEP_SECONDS, TOKEN_SECONDS
from tests.simulator.model import LINEAR_SHAPE, SHAPE
from tests.simulator.test_recovery import THREE_RANK_BLOCK_BYTES, assert_unharmed
from tests.simulator.world import Client, on_virtual_time, simulated


def mixed_streams(world, tokens=50):
    return [world.ask(world.prompt(40), tokens, constrained=index % 2 == 1) for index in range(4)]


@on_virtual_time
async def test_a_slow_way_back_to_the_front_costs_a_constrained_stream_no_time(monkeypatch):
    async with simulated() as world:
        machines = world.machines
        monkeypatch.setattr(
            machines, "to_front", lambda _, sent, late: machines.loop.call_later(0.01, machines.hear, sent)
        )
        client = world.ask([1], 50, constrained=True)
        await client.assert_unharmed()
        assert client.longest_pause == pytest.approx(STEP_SECONDS + TOKEN_SECONDS)
        assert machines.masks_sent == 50


@on_virtual_time
async def test_masks_are_asked_for_before_other_streams_get_their_tokens():
    leads = []

    class Noting(Client):
        def mask_seconds(self):
            leads.append(len(self.tokens) - len(plain.tokens))
            return super().mask_seconds()

    async with simulated() as world:
        constrained, plain = world.ask([1], 20, Noting, constrained=True), world.ask([2], 20)
        await assert_unharmed([constrained, plain])
        assert leads == [0] + [1] * 19


@pytest.mark.parametrize("fault", [*IN_A_RANK, *ON_THE_WIRE])
@on_virtual_time
async def test_a_fault_between_a_step_and_its_masks_loses_nothing(fault):
    async with simulated() as world:
        world.machines.schedule(fault, 1, step=5)
        await assert_unharmed(mixed_streams(world))
        assert world.machines.fired_as_scheduled == {fault: 1}
        assert [rank for _, rank in world.incidents()] in ([[], [1]] if fault.startswith("late") else [[1]])


@pytest.mark.parametrize(("tokens", "cause"), [(50, "error"), (1, "stalled")])
@on_virtual_time
async def test_lost_masks_are_a_verdict(tokens, cause):
    async with simulated() as world:
        world.machines.loses_masks = 1
        await world.ask([1], tokens, constrained=True).assert_unharmed()
        assert world.machines.fired["lost_masks"] == 1
        assert [found for found, _ in world.incidents()] == [cause]


@on_virtual_time
async def test_a_live_group_runs_a_dropped_step_that_lacked_its_masks():
    async with simulated() as world:
        world.machines.schedule("segfault_standby", 0, step=5)
        await assert_unharmed(mixed_streams(world))
        assert (world.machines.fired_as_scheduled.total(), world.incidents()) == (1, [])


@pytest.mark.parametrize("ending", ["stop", "abort"])
@on_virtual_time
async def test_a_request_that_ends_before_its_masks_holds_up_nobody(ending):
    class Ending(Client):
        def consume(self, output):
            return super().consume(output) or (ending == "stop" and len(self.tokens) == 3)

    async with simulated() as world:
        ended, other = world.ask([1], 500, Ending, constrained=True), world.ask([2], 50)
        await world.until(lambda: len(ended.tokens) >= 3)
        assert ended.request.finished == (ending == "stop")
        world.supervisor.abort(ended.request)
        await other.assert_unharmed()
        assert (world.incidents(), world.status().kv_cache_usage) == ([], 0)


@on_virtual_time
async def test_a_request_that_is_preempted_with_a_step_in_flight_still_gets_its_mask():
    async with simulated(max_model_len=512, kv_cache_memory_bytes=20 * THREE_RANK_BLOCK_BYTES) as world:
        clients = [world.ask(world.prompt(20 + 7 * index), 300, constrained=True) for index in range(4)]
        await assert_unharmed(clients)
        assert max(client.longest_pause for client in clients) > 1, "nobody was preempted"
        assert world.incidents() == []


def slow_client(seconds_of):
    """A client whose masks take `seconds_of(tokens so far)`, and which must get no token while one is being made."""

    class Slow(Client):
        asked_at = None

        def mask_seconds(self):
            self.asked_at = len(self.tokens)
            return seconds_of(len(self.tokens))

        def allowed_tokens(self):
            assert self.asked_at == len(self.tokens)
            return super().allowed_tokens()

    return Slow


@pytest.mark.parametrize("shape", [SHAPE, LINEAR_SHAPE])
@on_virtual_time
async def test_requests_whose_masks_are_slow_sit_out_and_the_others_go_on(shape):
    async with simulated(shape=shape) as world:
        slow = [world.ask([index], 10, slow_client(lambda _: 1), constrained=True) for index in range(4)]
        others = [world.ask([5], 800), world.ask([6], 800, constrained=True)]
        await assert_unharmed(slow + others)
        assert min(client.longest_pause for client in slow) >= 1 and world.incidents() == []
        step = STEP_SECONDS + 6 * TOKEN_SECONDS
        for client in others:
            pauses = [later - earlier for earlier, later in pairwise(client.times)]
            assert max(pauses) < step + LONGEST_WAIT_SECONDS
            assert sum(pause > step + 1e-6 for pause in pauses) <= LATE_TO_LAG


@on_virtual_time
async def test_a_request_gets_every_step_again_once_its_masks_are_quick():
    async with simulated() as world:
        client = world.ask([1], 30, slow_client(lambda tokens: 1 if tokens < 10 else 0.001), constrained=True)
        await client.assert_unharmed()
        assert client.times[-1] - client.times[-11] == pytest.approx(10 * (STEP_SECONDS + TOKEN_SECONDS))


@pytest.mark.parametrize("seed", range(24))
@on_virtual_time
async def test_late_masks_change_no_answer_among_faults_preemptions_and_aborts(seed):
    rng, cache = random.Random(seed), {"max_model_len": 512, "kv_cache_memory_bytes": 20 * THREE_RANK_BLOCK_BYTES}
    erratic = slow_client(lambda _: rng.choice([0, 0, 0.002, 0.02, 0.03, 0.3]))
    async with simulated(seed, **({"shape": LINEAR_SHAPE} if seed % 2 else cache)) as world:
        for step in rng.sample(range(2, 100), 3):
            world.machines.schedule(rng.choice(["kill", "segfault", "segfault_standby", "nan"]), 1, step=step)
        left, *clients = (
            world.ask(world.prompt(rng.randrange(1, 90)), 80, erratic, constrained=True) for _ in range(5)
        )
        await world.until(lambda: len(left.tokens) > 5 and left.request.sits_out)
        world.supervisor.abort(left.request)
        await assert_unharmed([*clients, world.ask([1], 50)])
        masks = world.supervisor._controller.engine.masks
        assert world.metric("rankguard_grammar_masks_late_total") > 20 and world.machines.fired_as_scheduled.total()
        assert not (masks._orders or masks._sitting_out)
