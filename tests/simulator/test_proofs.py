"""Parts that a starting group tries, and that the server can do without: graphs, NVLS and the small all-reduce."""

import asyncio
import signal

import pytest

from rankguard.spec.kernel_choices import MIXED_GRAPHS, NVLS, SMALL_ALL_REDUCE, SmallAllReduce
from tests.simulator.world import on_virtual_time, simulated

# Three cards are on one host, so a spare can make a second placement there.
CARDS = {"device": "cuda", "tensor_parallel_size": 2, "device_ids": (0, 1, 2, 3), "startup_timeout": 600}
CARDS |= {"kv_cache_memory_bytes": 2**23}
FAILURES = ["communicator", "communicator and communicator", "error", "out_of_memory", "segfault", "hang"]


def now():
    return asyncio.get_running_loop().time()


def fallbacks(world):
    return [(fallback.part, fallback.replaced_by) for fallback in world.status().fallbacks]


def small_all_reduces(world):
    """Returns the choice of small all-reduce that each group was started with."""
    return [kernels.small_all_reduce for kernels in world.machines.kernels.values()]


def kill_the_standby(world):
    standby = world.machines.groups[max(world.machines.groups)]
    standby.end(standby.ranks[0], signal.SIGKILL)


async def outlives_a_kill(world):
    world.machines.schedule("kill", 0, step=world.machines.steps + 3)
    await world.ask(world.prompt(40), 50).assert_unharmed()
    assert world.machines.fired_as_scheduled["kill"]


async def outlives_a_lost_device(world):
    world.machines.lost_devices.add(0)
    await world.ask(world.prompt(40), 50).assert_unharmed()
    await world.until(lambda: world.status().standby == "ready")
    assert len(world.status().set_aside) == 1


@pytest.mark.parametrize("fault", ["error", "out_of_memory", "segfault", "hang", "freeze", "kill"])
@on_virtual_time
async def test_graphs_are_given_up_after_any_failure_of_their_proof_but_a_kill(fault):
    async with simulated(failing_proofs={MIXED_GRAPHS: [fault]}) as world:
        assert not world.machines.failing_proofs[MIXED_GRAPHS]
        expected = [] if fault == "kill" else [(MIXED_GRAPHS, "eager")]
        assert fallbacks(world) == expected
        world.machines.failing_proofs[MIXED_GRAPHS].append("error")
        world.machines.schedule("kill", 0, step=3)
        await world.ask(world.prompt(40), 50).assert_unharmed()
        await world.until_whole()
        assert world.machines.failing_proofs[MIXED_GRAPHS], "a later group proved its graphs on the live cache"
        assert world.incidents() == [("exited", 2)] * (fault == "kill") + [("exited", 0)]


@pytest.mark.parametrize("fault", FAILURES)
@on_virtual_time
async def test_a_first_group_that_cannot_connect_starts_again_without_nvls(fault):
    began = now()
    async with simulated(failing_proofs={NVLS: [fault]}, **CARDS) as world:
        assert fault == "hang" or now() - began < 5, "it waited out a starting rank's silence"
        assert [kernels.replaces(NVLS) for kernels in world.machines.kernels.values()] == [False, True, True]
        assert fallbacks(world) == [(NVLS, "nccl")] and not world.incidents()


@pytest.mark.parametrize("fault", ["kill", "freeze", "kill and communicator", "freeze and communicator"])
@pytest.mark.parametrize("group", ["first", "standby"])
@on_virtual_time
async def test_a_kill_or_a_freeze_while_connecting_does_not_cost_nvls(fault, group):
    async with simulated(failing_proofs={NVLS: [fault] * (group == "first")}, **CARDS) as world:
        faults = world.machines.failing_proofs[NVLS]
        if group == "standby":
            faults.append(fault)
            kill_the_standby(world)
        await world.until(lambda: not faults)
        await world.until_whole()
        assert not fallbacks(world)


@pytest.mark.parametrize("fault", FAILURES)
@on_virtual_time
async def test_a_standby_that_cannot_connect_is_built_again_without_nvls(fault):
    async with simulated(**CARDS) as world:
        world.machines.failing_proofs[NVLS].append(fault)
        kill_the_standby(world)
        await world.until(lambda: fallbacks(world) == [(NVLS, "nccl")] and world.status().standby == "ready")
        assert world.status().epoch == 1 and not world.incidents()
        await outlives_a_kill(world)
        assert [incident.recovery for incident in world.status().incidents] == ["standby"]


@pytest.mark.parametrize("fault", FAILURES)
@on_virtual_time
async def test_no_device_or_request_is_blamed_when_a_later_group_cannot_connect(fault):
    async with simulated(**CARDS | {"standby": False, "startup_timeout": 5}) as world:
        world.machines.failing_proofs[NVLS] += [fault] * 5
        await outlives_a_kill(world)
        assert len(world.machines.failing_proofs[NVLS]) == 4 and fallbacks(world) == [(NVLS, "nccl")]
        assert world.incidents() == [("exited", 0)] and not world.status().set_aside


@pytest.mark.parametrize("part", [MIXED_GRAPHS, NVLS, SMALL_ALL_REDUCE])
@on_virtual_time
async def test_what_was_left_out_stays_out_of_a_new_placement(part):
    async with simulated(failing_proofs={part: ["error", "hang"]}, **CARDS) as world:
        before = fallbacks(world)
        await outlives_a_lost_device(world)
        assert world.machines.failing_proofs[part] == ["hang"] and fallbacks(world) == before


@on_virtual_time
async def test_only_the_first_group_of_a_placement_times_the_small_all_reduce():
    async with simulated(**CARDS) as world:
        first = world.machines.small_all_reduce
        second = world.machines.small_all_reduce = SmallAllReduce(2, 2)
        await outlives_a_kill(world)
        await world.until_whole()
        assert small_all_reduces(world) == [None, first, first]
        await outlives_a_lost_device(world)
        given = small_all_reduces(world)
        assert given.count(None) == 2 and given[-1] == second


@on_virtual_time
async def test_a_small_all_reduce_that_was_wrong_once_is_not_tried_again():
    async with simulated(**CARDS | {"device_ids": (0, 1, 2, 3, 4)}) as world:
        world.machines.small_all_reduce = wrong = SmallAllReduce(reason="it is wrong", has_failed=True)
        await outlives_a_lost_device(world)
        world.machines.lost_devices.add(1)
        await world.ask(world.prompt(40), 50).assert_unharmed()
        assert len(world.status().set_aside) == 2
        assert small_all_reduces(world).count(None) == 2 and wrong in small_all_reduces(world)


@pytest.mark.parametrize("fault", [*FAILURES, "freeze", "kill"])
@on_virtual_time
async def test_nccl_serves_alone_after_any_failure_of_the_small_all_reduce_but_a_kill(fault):
    began = now()
    async with simulated(failing_proofs={SMALL_ALL_REDUCE: [fault]}, **CARDS) as world:
        assert not world.machines.failing_proofs[SMALL_ALL_REDUCE]
        assert now() - began < CARDS["startup_timeout"] / 4
        assert bool(small_all_reduces(world)[-1].tokens) == bool(world.incidents()) == (fault == "kill")
        assert not fallbacks(world)


@pytest.mark.parametrize(
    ("ranks", "device_ids"), [(1, (0,)), (2, (0, 0, 1)), (2, (0, 1))], ids=["alone", "one card", "two hosts"]
)
@on_virtual_time
async def test_the_small_all_reduce_needs_one_host_and_a_card_for_each_rank(ranks, device_ids):
    async with simulated(**CARDS | {"tensor_parallel_size": ranks, "device_ids": device_ids}) as world:
        assert small_all_reduces(world) == [SmallAllReduce()] * 2


@pytest.mark.parametrize("fault", ["error", "hang"])
@on_virtual_time
async def test_graphs_that_failed_their_proof_stay_left_out_after_a_lost_device(fault):
    async with simulated(failing_proofs={MIXED_GRAPHS: [fault]}, **CARDS) as world:
        world.machines.failing_proofs[MIXED_GRAPHS].append("hang")
        await outlives_a_lost_device(world)
        assert world.machines.failing_proofs[MIXED_GRAPHS] == ["hang"]
        assert fallbacks(world) == [(MIXED_GRAPHS, "eager")]
