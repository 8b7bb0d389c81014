"""Faults that kill nothing, with real processes at default settings."""

import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from threading import Event, Thread

import pytest

from tests.support.load import Load, assert_greedy
from tests.support.prompts import prompt
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

WITH_A_SPARE = "-tp", 2, "--device-ids", "0,1,2", "--dtype", "float32", "--enable-chaos"


@contextmanager
def steady_client(server, model):
    """Asks the same again and again, so that an answer that changes or fails shows."""
    enough, streams = Event(), []

    def ask():
        while not enough.is_set():
            streams.append(server.stream(prompt(20), 150))
            streams[-1].finish()

    (thread := Thread(target=ask)).start()
    try:
        yield
    finally:
        enough.set()
        thread.join()
    assert {(stream.error, len(stream.finish())) for stream in streams} == {(None, 150)}
    for tokens in {tuple(stream.tokens) for stream in streams}:
        assert_greedy(model, prompt(20), list(tokens))


def cached_tokens(server, ids):
    answer = server.client.post("/v1/completions", json={"prompt": ids, "max_tokens": 1}).json()
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def weights_of(status):
    """The inode of each rank's weights."""
    return [
        next(
            link.stat().st_ino
            for link in Path(f"/proc/{rank['pid']}/fd").iterdir()
            if "memfd:rankguard " in str(link.readlink()) and link.stat().st_size == rank["weight_bytes"]
        )
        for rank in status["ranks"]
    ]


def test_a_slow_device_gives_way_to_a_spare_that_loads_one_share(tiny_model):
    with Server(tiny_model, *WITH_A_SPARE) as server:
        before = weights_of(server.wait_for_standby())
        with steady_client(server, tiny_model):
            server.chaos("slow_device", rank=0, factor=8)
            [incident] = server.incidents_after(0)
        assert (incident["cause"], incident["rank"], incident["recovery"]) == ("slow", 0, "resize")
        assert incident["detect_seconds"] > 10 and "could not load" not in server.log()
        wait_until(lambda: "still fails: it takes" in server.log())
        status = server.wait_for_standby()
        assert [rank["device"] for rank in status["ranks"]] == ["cpu:2", "cpu:1"]
        assert [now == then for now, then in zip(weights_of(status), before, strict=True)] == [False, True]
        server.chaos("device_back", rank=0)
        assert server.wait_for_status(lambda status: not status["set_aside"])["epoch"] == status["epoch"]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_spare_for_a_lost_device_loads_one_share_unless_the_files_are_new(tiny_model, tmp_path, is_replaced):
    model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    with Server(model, *WITH_A_SPARE) as server:
        before, load = weights_of(server.status()), Load(server, tiny_model, streams=2)
        if is_replaced:
            Path(shutil.copy(model / "model.safetensors", tmp_path)).replace(model / "model.safetensors")
        server.chaos("device_lost", rank=0)
        load.assert_unharmed()
        status = server.wait_for_standby()
        assert [rank["device"] for rank in status["ranks"]] == ["cpu:2", "cpu:1"]
        assert [now == then for now, then in zip(weights_of(status), before, strict=True)] == [False, not is_replaced]


@pytest.mark.parametrize("is_busy", [False, True])
def test_wrong_arithmetic_sets_its_device_aside_and_drops_what_it_wrote(tiny_model, is_busy):
    with Server(tiny_model, "-tp", 2, "--dtype", "float32", "--enable-chaos") as server:
        ids, rank = prompt(100), int(is_busy)
        if is_busy:
            server.chaos("slow", rank=0, factor=100, seconds=600)
            stream = server.stream(prompt(20, seed=1), 1500)
            stream.wait_for_tokens(1)
        server.chaos("wrong_arithmetic", rank=rank)
        injected_at = time.time()
        server.complete(ids, 1)
        [incident] = server.incidents_after(0)
        assert (incident["cause"], incident["rank"], incident["damage"]) == ("corrupt", rank, "arithmetic")
        assert injected_at - 30 < incident["damaged_since"] < injected_at
        if is_busy:
            assert incident["requests_resumed"] and (len(stream.finish()), stream.error) == (1500, None)
        assert_greedy(tiny_model, ids, server.complete(ids, 20))
        wait_until(lambda: "still fails: its arithmetic is wrong" in server.log())
        assert [device["full_rank"] for device in server.status()["set_aside"]] == [rank]
        server.chaos("device_back", rank=rank)
        server.wait_for_status(lambda status: len(status["ranks"]) == 2)
        checks = server.metric("rankguard_arithmetic_checks_total")
        wait_until(lambda: server.metric("rankguard_arithmetic_checks_total") > checks)
        assert server.last_incident_id() == incident["id"]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_damaged_block_is_computed_again_before_a_token_relies_on_it(server, tiny_model, rank):
    ids, other, before = prompt(100, seed=70 + rank), prompt(100, seed=80 + rank), server.last_incident_id()
    assert [cached_tokens(server, each) for each in (other, ids, ids)] == [0, 0, 96]
    server.chaos("cache_flip", rank=rank)
    assert cached_tokens(server, ids) == 64
    [incident] = server.incidents_after(before)
    assert (incident["cause"], incident["rank"], incident["damage"]) == ("corrupt", rank, "cache")
    assert (incident["recovery"], incident["tokens_recomputed"], server.status()["set_aside"]) == ("standby", 32, [])
    assert [cached_tokens(server, each) for each in (other, ids)] == [96, 96]
    assert_greedy(tiny_model, ids, server.complete(ids, 20))
    assert server.last_incident_id() == incident["id"]
