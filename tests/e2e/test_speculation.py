"""With drafts, every answer is the one without them, to the last bit of its log-probabilities."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import reference
from tests.support.checkpoints import write_checkpoint
from tests.support.prompts import prompt
from tests.support.server import Server, completion_body

pytestmark = pytest.mark.slow

FLAGS = "-tp", 2, "--enable-chaos", "--quantization", "int8"
DRAFTS = "--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 5})
ACCEPTED, DRAFTED = (f"vllm:spec_decode_num_{kind}_tokens_total" for kind in ("accepted", "draft"))


def mostly(*tokens):
    """A random model repeats nothing by itself. With this bias it writes runs of the first token, and a few others."""
    return {"logit_bias": {token: 16 - 4 * bool(index) for index, token in enumerate(tokens)}}


SEVENS = 25  # The tokenizer's id of "7". The other digits lie around it.
SETTINGS = {
    "greedy": mostly(300, 301, 302),
    "sampled": mostly(300, 301) | {"temperature": 0.7, "seed": 5, "top_k": 3, "top_p": 0.99, "n": 2},
    "penalties": mostly(300, 301) | {"frequency_penalty": 0.03, "presence_penalty": 0.2, "repetition_penalty": 1.05},
    "stop string": {"logit_bias": {SEVENS: 99}, "stop": "7" * 45},
    "min_tokens": {"logit_bias": {300: 90, 301: 99}, "stop_token_ids": [301], "min_tokens": 47},
    "grammar": {"logit_bias": {SEVENS: 99}, "ignore_eos": False, "structured_outputs": {"regex": "(7{22}[a-c]){4}"}},
}


def answer(server, fields):
    body = completion_body(prompt(20), 150, logprobs=2) | fields
    reply = server.client.post("/v1/completions", json=body).raise_for_status().json()
    return reply["choices"], reply["usage"]["completion_tokens"]


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def served(request, tmp_path_factory):
    """A server that drafts, and the answers of one that does not."""
    model = write_checkpoint(tmp_path_factory.mktemp("m"), request.param)
    with Server(model, *FLAGS, "--no-standby") as plain:
        expected = {name: answer(plain, fields) for name, fields in SETTINGS.items()}
        assert plain.metric(DRAFTED) == 0
    with Server(model, *FLAGS, *DRAFTS) as server:
        yield server, expected


@pytest.mark.parametrize("name", SETTINGS)
def test_an_answer_is_the_same(served, name):
    server, expected = served
    before = server.metric(ACCEPTED)
    assert answer(server, SETTINGS[name]) == expected[name]
    assert server.metric(ACCEPTED) > before + 5


def test_so_are_all_together_through_a_kill(served):
    server, expected = served
    victim, drafted, accepted = server.wait_for_standby()["ranks"][1], server.metric(DRAFTED), server.metric(ACCEPTED)
    server.chaos("slow", rank=0, factor=30, seconds=600)
    with ThreadPoolExecutor(len(SETTINGS)) as pool:
        answers = {name: pool.submit(answer, server, fields) for name, fields in SETTINGS.items()}
        server.wait_for_status(lambda _: server.metric(ACCEPTED) > accepted)
        os.kill(victim["pid"], signal.SIGKILL)
        assert {name: each.result() for name, each in answers.items()} == expected
    (incident,) = server.incidents_after(0)
    assert incident["requests_resumed"] and not incident["tokens_recomputed"]
    assert server.metric(DRAFTED) - drafted > server.metric(ACCEPTED) - accepted


def test_the_gpu_path_verifies_drafts(tiny_model):
    flags = "--device", "cuda", "--dtype", "float32", "--max-num-seqs", 1, "--max-num-batched-tokens", 8, "--no-standby"
    patient = "--stall-timeout", 60, "--heartbeat-timeout", 30
    with Server(tiny_model, *flags, *patient, *DRAFTS, env={"TRITON_INTERPRET": "1"}) as server:
        ids = [300] * 8
        (choice,), _ = answer(server, {"prompt": ids, "max_tokens": 9, "logit_bias": {300: 99}})
        assert server.metric(ACCEPTED) > 3 and not server.status()["fallbacks"]
    expected = reference.logits(tiny_model, [300] * 16)[7:].log_softmax(1)[:, 300].tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
