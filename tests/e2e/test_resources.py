"""The server needs no /dev/shm, and holds no more after thousands of requests than before."""

import asyncio

import pytest

from rankguard.tools.client import Answer, Client, exact_request
from tests.support.load import assert_greedy
from tests.support.mounts import with_dev_shm
from tests.support.prompts import prompt
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

MOST_GROWTH_BYTES = 16 * 2**20


def test_two_ranks_work_with_a_tiny_dev_shm(tiny_model):
    command = with_dev_shm("-t", "tmpfs", "-o", "size=64k", "none")
    with Server(tiny_model, "-tp", 2, "--dtype", "float32", command=command) as server:
        assert_greedy(tiny_model, prompt(500), server.complete(prompt(500), 20))


async def many_requests(url, count):
    """Every tenth client leaves after its first token. Returns what is wrong with the others' answers."""
    seats = asyncio.Semaphore(32)

    async def ask(client, index):
        async with seats:
            if index % 10:
                return (await client.stream(exact_request("", prompt(12, index), 4))).problem(4)
            answer = Answer()
            reading = asyncio.create_task(client.stream(exact_request("", prompt(12, index), 200), answer))
            while not answer.times and not reading.done():
                await asyncio.sleep(0.001)
            reading.cancel()
            await asyncio.wait([reading])
            return answer.error

    async with Client(url) as client:
        return [problem for problem in await asyncio.gather(*(ask(client, n) for n in range(count))) if problem]


def test_2000_requests_of_which_a_tenth_disconnect_leave_nothing_held(tiny_model):
    with Server(tiny_model, "-tp", 2, "--max-model-len", 256, "--kv-cache-memory-bytes", "2MiB") as server:

        def holdings_after(count):
            assert asyncio.run(many_requests(server.url, count)) == []
            server.wait_for_standby()
            server.wait_for_status(
                lambda s: not (s["requests_running"] or s["requests_waiting"] or s["kv_cache_usage"])
            )
            return [process.memory_info().rss for process in server.family()]

        def descriptors():
            return sum(process.num_fds() for process in server.family())

        before, held = holdings_after(200), descriptors()
        after = holdings_after(2000)
        wait_until(lambda: descriptors() <= held)
        assert max(now - then for now, then in zip(after, before, strict=True)) < MOST_GROWTH_BYTES
        assert server.metric("vllm:request_success_total", finished_reason="abort") > 100
        assert server.status()["incidents"] == []
