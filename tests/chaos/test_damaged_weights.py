"""Weights that change in memory, and files that change on disk."""

import math
import shutil
import struct
import time
from pathlib import Path

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.load import Load, assert_greedy
from tests.support.prompts import prompt
from tests.support.server import Server

pytestmark = pytest.mark.slow

FLAGS = "-tp", 2, "--dtype", "float32", "--enable-chaos"


def overwrite_weights(server, rank, value):
    """From outside, as failing memory would: a quarter of the region, where the first matrices lie."""
    member = server.status()["ranks"][rank]
    (kept,) = {
        link.stat().st_ino: link
        for link in Path(f"/proc/{member['pid']}/fd").iterdir()
        if "memfd:rankguard " in str(link.readlink()) and link.stat().st_size == member["weight_bytes"]
    }.values()
    with kept.open("r+b") as memory:
        memory.seek(member["weight_bytes"] // 8 * 4)
        memory.write(struct.pack("f", value) * (member["weight_bytes"] // 16))


def assert_cured(server, model, last_id, rank):
    status = server.wait_for_status(
        lambda s: any(i["damaged_since"] and i["recovery"] for i in s["incidents"] if i["id"] > last_id)
    )
    found = status["incidents"][-1]
    assert (found["cause"], found["rank"], found["recovery"], status["set_aside"]) == ("corrupt", rank, "restart", [])
    answer = server.client.post("/v1/completions", json={"prompt": prompt(100), "max_tokens": 1}).json()
    assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert_greedy(model, prompt(100), server.complete(prompt(100), 20))
    return found


@pytest.mark.parametrize("rank", [0, 2])
def test_a_flipped_bit_in_an_idle_server_is_found_and_cured(server, tiny_model, rank):
    server.complete(prompt(100), 1)
    before, flipped_at = server.last_incident_id(), time.time()
    server.chaos("bit_flip", rank=rank)
    found = assert_cured(server, tiny_model, before, rank)
    assert flipped_at - 120 < found["damaged_since"] <= found["time"]


@pytest.mark.parametrize("value", [math.nan, 0.5])
def test_damage_under_load_fails_no_request(server, tiny_model, value):
    before, load = server.last_incident_id(), Load(server, tiny_model, tokens=600)
    overwrite_weights(server, 1, value)
    load.finish()
    assert_cured(server, tiny_model, before, 1)


@pytest.mark.parametrize("same", [True, False])
def test_a_lost_device_never_brings_in_the_weights_of_a_replaced_file(tiny_model, tmp_path, same):
    model = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    other = shutil.copytree(tiny_model, tmp_path / "other") if same else write_checkpoint(tmp_path / "other", seed=1)
    with Server(model, *FLAGS) as server:
        load = Load(server, tiny_model, streams=2)
        (Path(other) / "model.safetensors").replace(model / "model.safetensors")
        server.chaos("device_lost", rank=1)
        if same:
            load.assert_unharmed()
            return
        for ids, stream in zip(load.prompts, load.streams, strict=True):
            assert_greedy(tiny_model, ids, stream.finish())
            assert "files" in stream.error["message"] and "have changed" in stream.error["message"]
        assert server.process.wait(60) == 2
