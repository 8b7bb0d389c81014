"""Each family and weight format, through a kill and a lost device."""

import pytest

from tests.chaos.test_lost_devices import FLAGS, lose_device
from tests.models.test_families import FAMILIES_AND_FORMATS
from tests.support import reference
from tests.support.checkpoints import write_checkpoint
from tests.support.load import Load
from tests.support.prompts import prompt
from tests.support.server import Server

pytestmark = pytest.mark.slow

INTERPRETED = ["--device", "cuda", "--max-num-seqs", 2, "--max-num-batched-tokens", 16]
INTERPRETED += ["--stall-timeout", 60, "--heartbeat-timeout", 30]


def resumed(server):
    incidents = server.status()["incidents"]
    return [(each["cause"], each["rank"], each["requests_resumed"]) for each in incidents if each["requests_resumed"]]


@pytest.mark.parametrize("name", FAMILIES_AND_FORMATS)
def test_cpu_kernels(tmp_path, name):
    folder = write_checkpoint(tmp_path, **FAMILIES_AND_FORMATS[name])
    with Server(folder, "-tp", 3, *FLAGS) as server:
        server.wait_for_standby()
        load = Load(server, folder)
        server.chaos("kill", rank=2)
        (incident,) = server.incidents_after(0)
        assert (incident["recovery"], incident["tokens_recomputed"]) == ("standby", 0)
        load.slow_down()
        lose_device(server, 0)
        load.assert_unharmed()
        assert len(server.status()["ranks"]) == 2
        assert resumed(server) == [("exited", 2, len(load.streams)), ("device_lost", 0, len(load.streams))]


def test_triton_kernels(tmp_path):
    folder, ids = write_checkpoint(tmp_path, **FAMILIES_AND_FORMATS["glm4_moe fp8 channel"]), prompt(9, 0)
    with Server(folder, "-tp", 2, *FLAGS, *INTERPRETED, env={"TRITON_INTERPRET": "1"}) as server:
        server.wait_for_standby()
        stream = server.stream(ids, 16)
        stream.wait_for_tokens(1)
        server.chaos("kill", rank=1)
        server.incidents_after(0)
        lose_device(server, 0)
        assert stream.finish() == reference.greedy(folder, ids, 16)
        assert resumed(server) == [("exited", 1, 1), ("device_lost", 0, 1)]
        assert len(server.status()["ranks"]) == 1 and not server.status()["fallbacks"]


def test_a_flipped_bit_in_a_quantized_mixture_is_found_and_cured(tmp_path):
    folder, ids = write_checkpoint(tmp_path, **FAMILIES_AND_FORMATS["qwen3_moe fp8 block"]), prompt(9, 0)
    with Server(folder, "-tp", 2, *FLAGS) as server:
        server.wait_for_standby()
        server.chaos("bit_flip", rank=1)
        assert [(each["cause"], each["rank"]) for each in server.incidents_after(0)] == [("corrupt", 1)]
        assert server.complete(ids, 20) == reference.greedy(folder, ids, 20)
