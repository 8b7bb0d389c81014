"""The group shrinks when a device is lost, and grows back when it returns."""

import pytest

from tests.support.load import Load, assert_greedy
from tests.support.prompts import prompt
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

FLAGS = "--dtype", "float32", "--enable-chaos"


def wait_for_size(server, size, state="serving"):
    return server.wait_for_status(lambda status: (status["state"], len(status["ranks"])) == (state, size))


def lose_device(server, rank):
    before = len(server.status()["set_aside"])
    server.chaos("device_lost", rank=rank)
    server.wait_for_status(lambda status: len(status["set_aside"]) > before and status["state"] != "recovering")


def test_three_ranks_shrink_to_one_and_grow_back_under_load(tiny_model):
    with Server(tiny_model, "-tp", 3, *FLAGS) as server:
        server.wait_for_standby()
        load = Load(server, tiny_model, tokens=2000)
        for rank, size in [(1, 2), (0, 1)]:
            lose_device(server, rank)
            load.slow_down()
            assert len(server.status()["ranks"]) == server.metric("rankguard_tensor_parallel_size") == size
            load.wait_for_progress()
        status = server.status()
        assert [(i["cause"], i["rank"]) for i in status["incidents"]] == [
            ("exited", 1), ("device_lost", 1), ("exited", 0), ("device_lost", 0),
        ]  # fmt: skip
        assert [(device["full_rank"], bool(device["reason"])) for device in status["set_aside"]] == [
            (1, True),
            (0, True),
        ]
        assert server.metric("rankguard_device_set_aside") == 2

        server.chaos("slow", rank=0, factor=300, seconds=600)
        for rank in (0, 1):
            server.chaos("device_back", rank=rank)
        server.wait_for_status(lambda status: status["tensor_parallel_size"] > 1)
        assert all(stream.running for stream in load.streams)
        assert wait_for_size(server, 3)["set_aside"] == []
        load.assert_unharmed()
        assert len(server.status()["incidents"]) == 4


def test_a_spare_keeps_the_group_at_full_size(tiny_model):
    with Server(tiny_model, "-tp", 2, "--device-ids", "0,1,2", *FLAGS) as server:
        load = Load(server, tiny_model)
        lose_device(server, 0)
        load.assert_unharmed()
        assert len(server.status()["ranks"]) == 2


def test_errors_that_the_control_never_meets_set_no_device_aside(tiny_model):
    with Server(tiny_model, "-tp", 2, *FLAGS) as server:
        for count in range(6):
            server.chaos("nan" if count % 2 else "error", rank=1)
            assert_greedy(tiny_model, prompt(9), server.complete(prompt(9), 5))
        assert server.last_incident_id() == 6
        assert "is set aside" not in server.log()


def test_a_device_that_fails_the_control_too_is_set_aside_until_the_control_passes_on_it(tiny_model):
    with Server(tiny_model, "-tp", 2, *FLAGS) as server:
        load = Load(server, tiny_model)
        server.chaos("bad_device", rank=1)
        load.assert_unharmed()
        epoch = server.status()["epoch"]
        # The control has been run on it, and has failed: the survey alone would have let it back.
        wait_until(lambda: "still fails" in server.log())
        status = server.status()
        assert ([device["full_rank"] for device in status["set_aside"]], status["epoch"]) == ([1], epoch)
        assert {(incident["cause"], incident["rank"]) for incident in status["incidents"]} == {("error", 1)}
        server.chaos("device_back", rank=1)
        assert wait_for_size(server, 2)["set_aside"] == []


def test_below_the_minimum_size_requests_wait_then_get_503_and_the_server_keeps_trying(tiny_model):
    with Server(tiny_model, "-tp", 2, "--min-tensor-parallel-size", 2, "--recovery-timeout", 3, *FLAGS) as server:
        (stream,) = Load(server, tiny_model, streams=1).streams
        server.chaos("device_lost", rank=1)
        assert "--min-tensor-parallel-size" in wait_for_size(server, 0, "failed")["reason"]
        stream.finish()
        assert stream.error["code"] == 503
        refused = server.client.post("/v1/completions", json={"prompt": [1], "max_tokens": 1})
        assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
        assert [server.client.get(path).status_code for path in ("/health", "/live")] == [503, 200]

        server.chaos("device_back", rank=1)
        wait_for_size(server, 2)
        assert_greedy(tiny_model, prompt(9), server.complete(prompt(9), 5))


def test_a_request_that_no_longer_fits_is_told_why_and_the_others_finish(tiny_model):
    one_head_block = 2 * 2 * 32 * 16 * 4
    sizes = "--max-model-len", 1024, "--kv-cache-memory-bytes", 60 * one_head_block
    with Server(tiny_model, "-tp", 3, *sizes, *FLAGS) as server:
        load = Load(server, tiny_model, streams=2)
        long = server.stream(prompt(24), 1000)
        long.wait_for_tokens(1)
        lose_device(server, 2)
        long.finish()
        assert "needs room for 1024 tokens" in long.error["message"]
        load.assert_unharmed()
