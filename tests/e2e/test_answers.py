"""Answers through the whole server equal transformers', however they are split and batched."""

import pytest

from tests.support import reference
from tests.support.prompts import prompt
from tests.support.server import Server

# Small steps, so that prompts are cut into chunks, and shared with other requests' tokens.
FLAGS = ("--dtype", "float32", "--max-num-batched-tokens", 48, "--no-standby")


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_greedy_tokens_equal_transformers_alone_and_in_a_mixed_batch(tiny_model, ranks):
    cases = [(prompt(length, seed=length), count) for length, count in [(1, 40), (31, 3), (33, 70), (200, 25), (97, 1)]]
    expected = [reference.greedy(tiny_model, *case) for case in cases]
    with Server(tiny_model, "-tp", ranks, *FLAGS) as server:
        assert [server.complete(*case, cache_salt="alone") for case in cases] == expected
        sampled = server.stream(prompt(60), 200, temperature=1.0)
        streams = [server.stream(*case) for case in cases]
        assert [stream.finish() for stream in streams] == expected
        assert len(sampled.finish()) == 200
        assert server.status()["incidents"] == []


def test_preempted_requests_finish_unchanged(tiny_model):
    cases = [(prompt(20, seed=seed), 200) for seed in range(4)]
    with Server(tiny_model, *FLAGS, "--max-model-len", 256, "--kv-cache-memory-bytes", 12 * 24576) as server:
        batch = server.client.post(
            "/v1/completions",
            json={"prompt": [ids for ids, _ in cases], "max_tokens": 200, "temperature": 0}
            | {"ignore_eos": True, "return_token_ids": True},
        ).json()
        assert [choice["token_ids"] for choice in batch["choices"]] == [reference.greedy(tiny_model, *c) for c in cases]
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("vllm:kv_cache_usage_perc") == 0
