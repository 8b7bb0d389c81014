"""What one client's request, or a shortage, may cost the others."""

import asyncio
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest

from rankguard.scheduler.blocks import BlockPool
from tests.simulator.model import POISON
from tests.simulator.test_recovery import assert_unharmed
from tests.simulator.world import on_virtual_time, simulated


async def deaths_of_a_poison_request(fault, length, n, bystanders):
    async with simulated() as world:
        world.machines.poison = fault
        others = [world.ask([index], 300) for index in range(bystanders)]
        await world.until(lambda: all(other.tokens for other in others))
        for choice in world.ask_for_choices([[*world.prompt(length), POISON, 7]] * n, 5):
            assert (await choice.finish(), choice.error.status) == ("error", 500)
        await assert_unharmed(others)
        return len(world.incidents())


@pytest.mark.parametrize("fault", ["kill", "error", "nan", "segfault", "hang"])
@pytest.mark.parametrize(("length", "bystanders"), [(2, 0), (2, 4), (125, 4), (1500, 4)])
@on_virtual_time
async def test_a_poison_request_costs_no_more_deaths_for_having_many_choices(fault, length, bystanders):
    one, many = [await deaths_of_a_poison_request(fault, length, n, bystanders) for n in (1, 32)]
    assert 4 <= many <= one


@pytest.mark.parametrize("guilty", [0, 13, 31])
@on_virtual_time
async def test_one_poison_prompt_among_a_requests_many_is_found(guilty):
    async with simulated() as world:
        world.machines.poison = "error"
        bystander = world.ask([1], 300)
        choices = world.ask_for_choices([[index, POISON if index == guilty else 7] for index in range(32)], 500)
        assert {await choice.finish() for choice in choices} == {"error"}
        await bystander.assert_unharmed()
        assert len(world.incidents()) <= 13


@on_virtual_time
async def test_choices_that_were_only_near_a_poison_request_all_finish():
    async with simulated() as world:
        world.machines.poison = "error"
        poisoned, choices = world.ask([POISON, 7], 5), world.ask_for_choices([[1, 2]] * 32, 20)
        assert await poisoned.finish() == "error"
        await assert_unharmed(choices)


@pytest.mark.parametrize("come", ["before", "after"])
@on_virtual_time
async def test_streams_take_turns_in_a_step_that_is_too_small_for_all(come):
    async with simulated(max_num_seqs=64) as world:
        clients = [world.ask([index], 400) for index in range(64 if come == "before" else 40)]
        await world.until(lambda: all(client.tokens for client in clients))
        world.machines.too_large = 32, "out_of_memory"
        await world.until(lambda: world.incidents() and world.status().state == "serving")
        clients += [world.ask(world.prompt(3), 400) for _ in range(64 - len(clients))]
        await world.until(lambda: all(client.tokens for client in clients))
        assert max(len(client.tokens) for client in clients) < 100
        before = [len(client.tokens) for client in clients]
        await asyncio.sleep(3)
        gains = [len(client.tokens) - count for client, count in zip(clients, before, strict=True)]
        assert world.supervisor._controller.state.step_size.tokens <= 32
        assert min(gains) >= max(10, max(gains) - 2)
        world.machines.too_large = None
        await assert_unharmed(clients)


@on_virtual_time
async def test_a_pause_of_the_event_loop_is_exported():
    def slower_than(seconds):
        name = "rankguard_event_loop_lag_seconds"
        return world.metric(f"{name}_count") - world.metric(f'{name}_bucket{{le="{seconds}"}}')

    async with simulated() as world:
        assert slower_than(0.001) == 0
        asyncio.get_running_loop()._jumping.now += 0.4
        await asyncio.sleep(1)
        assert (slower_than(0.25), slower_than(0.5)) == (1, 0)


@on_virtual_time
async def test_a_full_disk_leaves_no_draft_of_an_incident(tmp_path, monkeypatch):
    def write_half(path, content):
        drafts.append(path)
        path.write_text("{")
        raise OSError(28, "No space left on device")

    drafts = []
    monkeypatch.setattr(Path, "write_bytes", write_half)
    async with simulated(incident_dir=str(tmp_path)) as world:
        world.machines.schedule("kill", 0, step=3)
        await world.ask([1], 10).assert_unharmed()
    assert drafts and list(tmp_path.iterdir()) == []


@on_virtual_time
async def test_choices_that_end_together_give_their_blocks_back_over_several_turns(monkeypatch):
    def counted(pool, blocks):
        released[turns.call_count] += len(blocks)
        release(pool, blocks)

    loop, release, released = asyncio.get_running_loop(), BlockPool.release, Counter()
    monkeypatch.setattr("rankguard.scheduler.scheduler.MOST_RELEASED_BLOCKS", 10)
    monkeypatch.setattr(BlockPool, "release", counted)
    monkeypatch.setattr(loop, "_run_once", turns := Mock(wraps=loop._run_once))
    async with simulated() as world:
        choices = world.ask_for_choices([world.prompt(300)] * 16, 100)
        await world.until(lambda: all(choice.tokens for choice in choices))
        for choice in choices:
            world.supervisor.abort(choice.request)
        await world.until(lambda: world.status().kv_cache_usage == 0)
        assert released.total() >= 160 and max(released.values()) <= 40
