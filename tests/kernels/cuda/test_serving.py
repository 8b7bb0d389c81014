"""The GPU path's own code, end to end, with the kernels interpreted."""

import os
import signal

import pytest

from tests.support import reference
from tests.support.prompts import prompt
from tests.support.server import Server

pytestmark = pytest.mark.slow

FLAGS = ["--device", "cuda", "-tp", 2, "--dtype", "float32", "--max-num-seqs", 4, "--enable-chaos"]
PATIENT = ["--stall-timeout", 60, "--heartbeat-timeout", 30]


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server(tiny_model, *FLAGS, *PATIENT, env={"TRITON_INTERPRET": "1"}) as server:
        yield server


def test_streams_match_transformers_through_a_kill(server, tiny_model):
    prompts = [prompt(length, seed) for seed, length in enumerate((30, 5, 12))]
    victim = server.wait_for_standby()["ranks"][1]["pid"]
    last = server.last_incident_id()
    streams = [server.stream(ids, 6) for ids in prompts]
    for stream in streams:
        stream.wait_for_tokens(1)
    os.kill(victim, signal.SIGKILL)
    assert [stream.finish() for stream in streams] == [reference.greedy(tiny_model, ids, 6) for ids in prompts]
    (incident,) = server.incidents_after(last)
    assert (incident["cause"], incident["rank"], incident["recovery"]) == ("exited", 1, "standby")
    assert incident["requests_resumed"] == 3 and incident["tokens_recomputed"] == 0


def test_the_ticks_name_the_rank_that_made_nan(server, tiny_model):
    server.wait_for_standby()
    last, ids = server.last_incident_id(), prompt(8, 5)
    stream = server.stream(ids, 5)
    stream.wait_for_tokens(1)
    server.chaos("nan", rank=1)
    assert stream.finish() == reference.greedy(tiny_model, ids, 5)
    assert [(incident["cause"], incident["rank"]) for incident in server.incidents_after(last)] == [("corrupt", 1)]


def test_a_flipped_bit_is_found_and_the_weights_are_loaded_again(server, tiny_model):
    server.wait_for_standby()
    last, ids = server.last_incident_id(), prompt(8, 6)
    server.chaos("bit_flip", rank=1)
    (incident,) = server.incidents_after(last)
    assert (incident["cause"], incident["rank"], incident["recovery"]) == ("corrupt", 1, "restart")
    assert server.complete(ids, 3) == reference.greedy(tiny_model, ids, 3)
