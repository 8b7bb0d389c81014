"""The recovery policy, one situation at a time."""

import asyncio
from itertools import accumulate, cycle, pairwise

import pytest

from rankguard.scheduler.request import Request, RequestError
from rankguard.spec.errors import SetupError
from rankguard.spec.sampling import Sampling
from tests.simulator.machines import STEP_SECONDS, TOKEN_SECONDS
from tests.simulator.model import POISON
from tests.simulator.world import Client, on_virtual_time, simulated

LARGEST_STEP_SECONDS = STEP_SECONDS + 256 * TOKEN_SECONDS
THREE_RANK_BLOCK_BYTES = 2 * 2 * 2 * 32 * 16 * 4


async def assert_unharmed(clients):
    for client in clients:
        await client.assert_unharmed()


async def steps_for_a_long_prompt(world):
    before = world.machines.steps
    await world.ask(world.prompt(1024), 1).assert_unharmed()
    return world.machines.steps - before


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("kill", "exited"),
        ("segfault", "exited"),
        ("freeze", "unresponsive"),
        ("lost_heartbeats", "unresponsive"),
        ("hang", "stalled"),
        ("error", "error"),
        ("out_of_memory", "out_of_memory"),
        ("nan", "corrupt"),
        ("skip_collective", "corrupt"),
        ("wrong_token", "corrupt"),
        ("lost_result", "error"),
        ("lost_step", "error"),
    ],
)
@on_virtual_time
async def test_one_fault_is_one_incident_that_names_its_rank(fault, cause, rank):
    async with simulated() as world:
        world.machines.schedule(fault, rank, step=5)
        await assert_unharmed([world.ask(world.prompt(40), 100) for _ in range(3)])
        (incident,) = world.status().incidents
        assert (incident.cause, incident.rank, incident.recovery) == (cause, rank, "standby")
        assert bool(incident.tokens_recomputed) == (fault == "segfault")


@on_virtual_time
async def test_the_lost_result_of_a_last_step_is_found_as_a_stall():
    async with simulated() as world:
        world.machines.schedule("lost_result", 1)
        await world.ask([1, 2, 3], 1).assert_unharmed()
        assert world.incidents() == [("stalled", 1)]


@pytest.mark.parametrize("method", ["consume", "allowed_tokens"])
@on_virtual_time
async def test_an_exception_in_one_stream_ends_that_stream_alone(method):
    class Broken(Client):
        def consume(self, output):
            if method == "consume" and len(self.tokens) == 3 and not output.error:
                raise ValueError
            return super().consume(output)

        def allowed_tokens(self):
            return super().allowed_tokens() if len(self.tokens) < 3 else 1 / 0

    async with simulated() as world:
        broken = world.ask([1, 2, 3], 10, Broken, constrained=method == "allowed_tokens")
        await world.ask([1, 2, 3], 10).assert_unharmed()
        assert (await broken.finish(), broken.error.status, len(broken.tokens)) == ("error", 500, 3)
        assert (world.incidents(), world.status().kv_cache_usage) == ([], 0)


@on_virtual_time
async def test_when_the_context_shrinks_only_limits_that_the_server_chose_are_lowered():
    async with simulated(max_model_len=1024, kv_cache_memory_bytes=34 * THREE_RANK_BLOCK_BYTES) as world:
        world.machines.loop.call_later(0.2, world.machines.lost_devices.add, 2)
        default, chosen = world.ask([1] * 10, 1014, may_shorten=True), world.ask([2] * 10, 1014)
        assert (await chosen.finish(), chosen.error.status) == ("error", 503)
        await default.assert_unharmed()
        assert 500 < len(default.tokens) < 1014
        later = world.ask([3] * 10, 1014, may_shorten=True)
        await later.assert_unharmed()
        assert len(later.tokens) == len(default.tokens)
        with pytest.raises(RequestError, match="needs room for 1001 tokens"):
            world.ask([4] * 1000, 24, may_shorten=True)


@on_virtual_time
async def test_an_answer_that_is_already_longer_than_the_shrunk_context_ends_by_length():
    async with simulated(max_model_len=1024, kv_cache_memory_bytes=34 * THREE_RANK_BLOCK_BYTES) as world:
        client = world.ask([1] * 10, 1014, may_shorten=True)
        await world.until(lambda: len(client.tokens) >= 900)
        world.machines.lost_devices.add(2)
        assert await client.finish() == "length"
        assert 900 <= len(client.tokens) < 905


@on_virtual_time
async def test_a_standby_that_segfaults_costs_the_cache_and_no_incident():
    async with simulated() as world:
        prompt = world.prompt(100)
        await world.ask(prompt, 1).assert_unharmed()
        world.machines.schedule("segfault_standby", 0)
        await world.ask(world.prompt(50), 30).assert_unharmed()
        again = world.ask(prompt, 5)
        await again.assert_unharmed()
        assert (world.machines.fired_as_scheduled.total(), again.request.cached_tokens, world.incidents()) == (1, 0, [])


# Requests at fault


@pytest.mark.parametrize("fault", ["kill", "segfault", "freeze", "hang", "error", "out_of_memory", "nan"])
@pytest.mark.parametrize(("bystanders", "guilty"), [(0, 0), (7, 0), (7, 3), (7, 7)])
@pytest.mark.parametrize("max_num_seqs", [1, 16])
@on_virtual_time
async def test_a_poison_request_fails_alone_and_leaves_no_limit_behind(fault, bystanders, guilty, max_num_seqs):
    async with simulated(max_num_seqs=max_num_seqs) as world:
        world.machines.poison = fault
        prompts = [world.prompt(3) for _ in range(bystanders)]
        prompts.insert(guilty, [*world.prompt(125), POISON, 7])
        clients = [world.ask(prompt, 30) for prompt in prompts]
        poisoned = clients.pop(guilty)
        assert (await poisoned.finish(), poisoned.error.status) == ("error", 500)
        await assert_unharmed(clients)
        assert len(world.incidents()) <= 16
        await world.until_whole()
        assert (await steps_for_a_long_prompt(world), world.status().tensor_parallel_size) == (4, 3)


@pytest.mark.parametrize("fault", ["kill", "error", "nan", "hang"])
@on_virtual_time
async def test_no_number_of_poison_requests_sets_a_device_aside(fault):
    async with simulated() as world:
        world.machines.poison = fault
        bystander = world.ask([1], 3000)
        for client in [world.ask([index, POISON], 5) for index in range(20)]:
            assert (await client.finish(), client.error.status) == ("error", 500)
        await bystander.assert_unharmed()
        assert {incident.recovery for incident in world.status().incidents} <= {"standby", "restart"}
        assert not world.supervisor._controller.state.devices.returns


@on_virtual_time
async def test_bystanders_go_on_while_a_prompt_that_segfaults_at_its_32000th_token_is_tried():
    async with simulated(max_model_len=65536, max_num_batched_tokens=256) as world:
        world.machines.poison = "segfault"
        poisoned = world.ask([*world.prompt(31_990), POISON, 7], 5)
        bystander = world.ask([1], 60_000)
        assert (await poisoned.finish(), poisoned.error.status) == ("error", 500)
        world.supervisor.abort(bystander.request)
        await bystander.finish()
        own_replay_steps = 2 * len(bystander.tokens) / 256 + 3
        assert bystander.longest_pause < own_replay_steps * LARGEST_STEP_SECONDS


@on_virtual_time
async def test_requests_that_kill_only_together_all_finish():
    async with simulated() as world:
        world.machines.too_large = 1, "kill"
        await assert_unharmed([world.ask([index], 5) for index in range(2)])
        assert world.machines.fired["kill"]


@on_virtual_time
async def test_a_kernel_that_kills_large_steps_convicts_nobody():
    async with simulated() as world:
        world.machines.too_large = 70, "kill"
        await world.ask(world.prompt(4000), 5).assert_unharmed()
        assert len(world.incidents()) == 4
        world.machines.too_large = None
        assert await steps_for_a_long_prompt(world) == 4


@on_virtual_time
async def test_a_repeated_stall_lengthens_the_deadline_until_the_step_passes():
    async with simulated() as world:
        await world.ask([1], 5).assert_unharmed()
        for step in (2, 3, 20):
            world.machines.schedule("hang", 1, step=world.machines.steps + step)
        world.machines.schedule("hang", 1, step=world.machines.steps + 6)  # After the control's two steps.
        await world.ask([1], 50).assert_unharmed()
        assert [incident.detail.split()[3] for incident in world.status().incidents] == ["0.5", "0.5", "1.0", "0.5"]


@pytest.mark.slow
@on_virtual_time
async def test_growth_that_runs_out_of_memory_again_is_tried_later_each_time():
    async with simulated() as world:
        world.machines.too_large = 130, "out_of_memory"
        while len(world.incidents()) < 6:
            await world.ask(world.prompt(2000), 1).assert_unharmed()
        gaps = [later - earlier for earlier, later in pairwise(world.machines.shortages)]
        assert all(later > 1.5 * earlier for earlier, later in pairwise(gaps[1:])), gaps


@on_virtual_time
async def test_steps_shrink_until_they_fit_in_memory_and_grow_back_slowly():
    async with simulated() as world:
        world.machines.too_large = 5, "out_of_memory"
        await world.ask(world.prompt(500), 5).assert_unharmed()
        stream = world.ask([1], 4000)
        await asyncio.sleep(9)
        world.machines.too_large = None
        assert await steps_for_a_long_prompt(world) > 100
        while world.supervisor._controller.state.step_size.tokens < 256:
            await stream.finish()
            stream = world.ask([1], 4000)
        world.supervisor.abort(stream.request)
        await asyncio.sleep(1)
        assert (await steps_for_a_long_prompt(world), world.status().set_aside) == (4, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "gap",
    [
        lambda rng: rng.uniform(0.05, 0.3),
        lambda rng: rng.expovariate(4),
        lambda rng: rng.expovariate(1),
        *[lambda _, period=period: period for period in (0.18, 0.22, 0.33, 0.5, 0.8)],
    ],
)
@on_virtual_time
async def test_a_thousand_kills_at_any_pace_convict_nobody(gap):
    async def kill():
        while world.machines.fired["kill"] < 1000:
            await asyncio.sleep(gap(world.rng))
            world.machines.kill_any_rank()

    async with simulated(tensor_parallel_size=2) as world:
        killing, finished = asyncio.create_task(kill()), 0
        while not killing.done():
            await world.ask(world.prompt(1500), 5).assert_unharmed()
            finished += 1
        assert finished > 2, "it got nowhere while the kills went on"


@on_virtual_time
async def test_a_request_that_no_group_takes_further_gets_a_503():
    async with simulated(recovery_timeout=20) as world:
        world.machines.failing_steps[1] = "kill"
        began, client = asyncio.get_running_loop().time(), world.ask([1, 2, 3], 5)
        assert (await client.finish(), client.error.status) == ("error", 503)
        assert 20 <= asyncio.get_running_loop().time() - began < 31
        assert world.status().set_aside == []


@on_virtual_time
async def test_a_request_whose_replay_keeps_dying_at_other_positions_gets_a_503():
    async with simulated(recovery_timeout=20) as world:
        for step in accumulate(cycle([12, 4, 8]), initial=3):
            if step > 1000:
                break
            world.machines.schedule("segfault", 0, step)
        client = world.ask(world.prompt(4000), 5)
        assert (await client.finish(), client.error.status) == ("error", 503)


# Devices at fault


@pytest.mark.parametrize("fault", ["error", "nan", "hang", "segfault", "out_of_memory", "wrong_token"])
@on_virtual_time
async def test_a_device_that_fails_real_steps_is_set_aside_until_the_control_passes_on_it(fault):
    async with simulated() as world:
        world.machines.failing_steps[1] = fault
        await assert_unharmed([world.ask([index], 3) for index in range(8)])
        incidents = world.incidents()
        assert {rank for _, rank in incidents} == {1}
        if fault != "wrong_token":  # Alone on the device, nobody is there to disagree with it.
            await asyncio.sleep(120)
            assert ([device.full_rank for device in world.status().set_aside], world.incidents()) == ([1], incidents)
        world.machines.failing_steps.clear()
        await world.until(lambda: len(world.status().ranks) == 3)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@on_virtual_time
async def test_kills_and_freezes_never_count_against_a_device(fault):
    async with simulated() as world:
        world.machines.failing_steps[1] = fault
        client = world.ask([1], 3)
        await world.until(lambda: len(world.incidents()) == 30)
        world.machines.failing_steps.clear()
        await client.assert_unharmed()
        assert not world.supervisor._controller.state.devices.returns


@on_virtual_time
async def test_a_device_on_which_ranks_crash_as_they_start_is_set_aside():
    async with simulated(standby=False) as world:
        world.machines.failing_starts[1] = "segfault"
        world.machines.schedule("kill", 0)
        await world.ask([1], 3).assert_unharmed()
        assert (world.incidents(), len(world.status().ranks)) == ([("exited", 0), ("exited", 1), ("exited", 1)], 2)


@on_virtual_time
async def test_when_the_control_fails_everywhere_restarts_back_off_and_the_server_says_that_it_failed():
    async with simulated() as world:
        world.machines.failing_steps = dict.fromkeys(range(3), "error")
        client = world.ask([1], 3)
        await world.until(lambda: world.supervisor.state == "failed")
        world.supervisor.abort(client.request)
        for _ in range(6000):
            await asyncio.sleep(0.01)
            assert world.supervisor.state == "failed"
        assert len(world.incidents()) < 20
        world.machines.failing_steps.clear()
        await world.until(lambda: world.supervisor.state == "serving")
        await world.ask([1], 3).assert_unharmed()


@on_virtual_time
async def test_a_spare_stands_in_and_a_lost_host_returns():
    async with simulated(tensor_parallel_size=2, device_ids=(0, 1, 2)) as world:
        world.machines.lost_devices.add(1)
        world.machines.schedule("host_lost", 1, step=50)
        client = world.ask([1], 2000)
        for hosts in (["near", "far"], ["near"], ["near", "far"]):
            await world.until(lambda hosts=hosts: [rank.host for rank in world.status().ranks] == hosts)
        await client.assert_unharmed()
        assert world.incidents() == [("device_lost", 1), ("host_lost", 1)]


@pytest.mark.slow
@on_virtual_time
async def test_a_flapping_device_stays_away_longer_each_time():
    async with simulated() as world:
        now, absences = asyncio.get_running_loop().time, []
        for pause in (0, 0, 0, 0, 0, 0, 601):
            await asyncio.sleep(pause)
            world.machines.schedule("will_not_die", 1)
            world.ask([1], 1)
            await world.until(lambda: world.status().set_aside)
            left_at = now()
            await world.until(lambda: not world.status().set_aside)
            absences.append(int(now() - left_at))
            await world.until(lambda: len(world.status().ranks) == 3)
        assert absences == [2, 8, 32, 128, 512, 600, 2]


@on_virtual_time
async def test_probes_of_a_lost_device_back_off(monkeypatch):
    async with simulated() as world:
        times, real = [], world.machines.revive
        monkeypatch.setattr(
            world.machines, "revive", lambda host: times.append(world.machines.loop.time()) or real(host)
        )
        world.machines.lost_devices.add(1)
        world.ask([1], 1)
        await world.until(lambda: len(times) == 11)
        gaps = [round(later - earlier) for earlier, later in pairwise(times)]
        assert (gaps == sorted(gaps), gaps[0], gaps[-1]) == (True, 1, 15)


# Weights and files at fault


@pytest.mark.parametrize("fault", [None, "nan", "segfault"])
@on_virtual_time
async def test_damaged_weights_are_named_and_loaded_again_and_nobody_else_is_blamed(fault):
    async with simulated() as world:
        prompt = world.prompt(100)
        await world.ask(prompt, 1).assert_unharmed()
        world.machines.damage_weights(1, fault)
        await world.ask([1], 400).assert_unharmed()
        found = world.status().incidents[-1]
        assert (found.cause, found.rank, found.recovery, bool(found.damaged_since)) == ("corrupt", 1, "restart", True)
        assert len(world.incidents()) == {None: 1, "nan": 3, "segfault": 2}[fault]
        again = world.ask(prompt, 1)
        await again.assert_unharmed()
        assert (again.request.cached_tokens, world.supervisor._controller.state.devices.returns) == (0, {})


@pytest.mark.parametrize("changed", ["checkpoint", "package"])
@on_virtual_time
async def test_when_files_have_changed_streams_are_told_why_and_the_server_ends(changed):
    with pytest.raises(SetupError, match="restart it" if changed == "checkpoint" else "outdated"):
        async with simulated(standby=False) as world:
            client = world.ask([1], 400)
            if changed == "checkpoint":
                world.machines.files = 2
                world.machines.schedule("device_lost", 1, step=5)
            else:
                world.machines.failing_starts[0] = "outdated"
                world.machines.schedule("kill", 1, step=5)
            await asyncio.sleep(5)
    assert (await client.finish(), client.error.status, len(client.tokens)) == ("error", 503, 4)


@on_virtual_time
async def test_more_choices_than_the_queue_holds_run_on_an_idle_server():
    async with simulated(max_queued_requests=2, max_num_seqs=1) as world:
        clients = [Client(Request("id", [index], 3, Sampling())) for index in range(5)]
        world.supervisor.submit({client.request: client for client in clients})
        with pytest.raises(RequestError, match="--max-queued-requests"):
            world.ask([1], 1)
        await assert_unharmed(clients)
