"""A model whose windows give their blocks back, in a cache that could not hold one whole context."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.load import Load, assert_greedy
from tests.support.prompts import prompt
from tests.support.server import Server, completion_body, wait_until

pytestmark = pytest.mark.slow

LAYERS, LONGEST = 6, 2048
LAYER_BYTES = 2 * 2 * 16 * 4  # A token's keys and values in one layer, on the rank with two of the three KV heads.
CACHE_BYTES = LONGEST * LAYER_BYTES * LAYERS // 3
FLAGS = "-tp", 2, "--dtype", "float32", "--enable-chaos", "--max-num-batched-tokens", 96
FLAGS += "--max-model-len", LONGEST, "--kv-cache-memory-bytes", CACHE_BYTES
FLAGS += "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}'


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"num_hidden_layers": LAYERS, "sliding_window": 45, "sliding_window_pattern": LAYERS}
    return write_checkpoint(tmp_path_factory.mktemp("windows"), "gemma3_text", **sizes)


@pytest.fixture(scope="module")
def server(model):
    with Server(model, *FLAGS) as server:
        yield server


def longest(load):
    return max(len(stream.tokens) for stream in load.streams)


def test_a_prompt_that_fits_only_by_its_windows_is_answered_and_found_again(server, model):
    assert max(rank["cache_bytes"] for rank in server.status()["ranks"]) <= CACHE_BYTES
    ids = prompt(LONGEST - 40, 0)
    answer = server.complete(ids, 20)
    assert_greedy(model, ids, answer)
    again = server.client.post("/v1/completions", json=completion_body(ids, 20)).json()
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == (len(ids) - 1) // 32 * 32
    assert again["choices"][0]["token_ids"] == answer


def test_streams_that_use_each_others_old_blocks_survive_kills_and_preemptions(server, model):
    server.wait_for_standby()
    preempted = server.metric("vllm:num_preemptions_total")
    load = Load(server, model, streams=5, tokens=600)
    for rank in (0, 1, 0):
        last = server.last_incident_id()
        server.wait_for_standby()
        server.chaos("kill", rank=rank)
        (incident,) = server.incidents_after(last)
        assert (incident["rank"], incident["tokens_recomputed"]) == (rank, 0) and incident["requests_resumed"]
        load.slow_down()
        goal = longest(load) + 40  # Past the end of a block, so windows have slid since the kill.
        wait_until(lambda goal=goal: longest(load) >= goal)
    server.chaos("clear")
    load.assert_unharmed()
    assert server.metric("vllm:num_preemptions_total") > preempted
    assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
    wait_until(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
