"""Real graphs, NCCL and lasting memory on one card, against transformers."""

import os
import signal
from itertools import pairwise

import pytest

from tests.support import reference
from tests.support.prompts import prompt
from tests.support.server import Server

pytestmark = pytest.mark.gpu

PROMPTS = [prompt(length, seed) for seed, length in enumerate((300, 5, 40))]
TOKENS = 400
FLAGS = ["--device", "cuda", "--max-num-seqs", 8, "--gpu-memory-utilization", 0.6, "--enable-chaos"]
FLAGS += ["--kernel-tuning-seconds", 0]


@pytest.fixture(scope="module")
def expected(tiny_model):
    return [reference.greedy(tiny_model, ids, TOKENS) for ids in PROMPTS]


@pytest.fixture(scope="module", params=["0", "0,0"], ids=["one_rank", "two_ranks"])
def server(tiny_model, request):
    ranks = len(request.param.split(","))
    with Server(tiny_model, *FLAGS, "--dtype", "float32", "--device-ids", request.param, "-tp", ranks) as server:
        yield server


def test_greedy_tokens_match_transformers(server, expected):
    streams = [server.stream(ids, 50) for ids in PROMPTS]
    assert [stream.finish() for stream in streams] == [tokens[:50] for tokens in expected]
    assert not server.status()["incidents"] and not server.status()["fallbacks"]


@pytest.mark.parametrize(("fault", "cause"), [("kill", "exited"), ("hang", "stalled"), ("nan", "corrupt")])
def test_streams_outlive_a_fault(server, expected, fault, cause):
    victim = server.wait_for_standby()["ranks"][-1]
    last = server.last_incident_id()
    streams = [server.stream(ids, TOKENS) for ids in PROMPTS]
    streams[0].wait_for_tokens(1)
    if fault == "kill":
        os.kill(victim["pid"], signal.SIGKILL)
    else:
        server.chaos(fault, rank=victim["rank"])
    assert [stream.finish() for stream in streams] == expected
    print(f"longest gap after a {fault}: {max(later - earlier for earlier, later in pairwise(streams[0].times)):.3f} s")
    (incident,) = server.incidents_after(last)
    assert (incident["cause"], incident["recovery"], incident["tokens_recomputed"]) == (cause, "standby", 0)
    assert incident["requests_resumed"]
    if victim["rank"]:
        assert incident["rank"] == victim["rank"]


def test_bfloat16_stays_near_the_best_logit(tiny_model):
    with Server(tiny_model, *FLAGS, "--dtype", "bfloat16", "--no-standby") as server:
        tokens = server.complete(PROMPTS[0], 50)
    logits = reference.logits(tiny_model, PROMPTS[0] + tokens[:-1])[-len(tokens) :]
    assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() <= 1
