"""SmolLM2-135M-Instruct, as users run it."""

import pytest
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.load import assert_greedy
from tests.support.mounts import with_dev_shm
from tests.support.prompts import prompt
from tests.support.server import Server, is_alive

QUESTIONS = ["Why is the sky blue?", "Write a haiku about rain.", "List five rivers, and say where each one ends. " * 6]


@pytest.fixture(scope="module")
def chats(real_model):
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    messages = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return [(m, tokenizer.apply_chat_template(m, add_generation_prompt=True, return_dict=False)) for m in messages]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_float32_tokens_equal_transformers_alone_and_in_a_batch(real_model, chats, ranks):
    expected = [reference.greedy(real_model, ids, 24) for _, ids in chats]
    with Server(real_model, "-tp", ranks, "--dtype", "float32", "--no-enable-prefix-caching") as server:
        assert server.complete(chats[0][1], 24) == expected[0]
        streams = [server.stream(ids, 24) for _, ids in chats]
        assert [stream.finish() for stream in streams] == expected


@pytest.mark.parametrize(("ranks", "dtype"), [(2, "bfloat16"), (3, "float16")])
def test_16_bit_tokens_are_within_one_of_the_best_logit_through_a_kill(real_model, chats, ranks, dtype):
    with Server(real_model, "-tp", ranks, "--dtype", dtype, "--enable-chaos") as server:
        streams = [server.stream(ids, 100) for _, ids in chats]
        streams[0].wait_for_tokens(5)
        server.chaos("kill", rank=1)
        for (messages, ids), stream in zip(chats, streams, strict=True):
            assert len(stream.finish()) == 100
            assert_greedy(real_model, ids, stream.tokens, tolerance=1.0)
            assert server.client.post("/tokenize", json={"messages": messages}).json()["tokens"] == ids
        assert server.status()["incidents"][0]["requests_resumed"] == 3


@pytest.mark.slow
def test_every_round_of_2048_tokens_is_exact_and_nothing_is_left_behind(tiny_model, tmp_path):
    """One warm-up and three rounds of 128 tokens in and 2,048 out on two ranks, two of them through a fault."""
    command = with_dev_shm("--bind", tmp_path)
    with Server(tiny_model, "-tp", 2, "--dtype", "float32", "--enable-chaos", command=command) as server:
        for round_, fault in enumerate([None, None, "kill", "hang"]):
            if fault:
                server.chaos("slow", rank=0, factor=10, seconds=600)
            stream = server.stream(prompt(128, round_), 2048)
            if fault:
                stream.wait_for_tokens(20)
                server.chaos(fault, rank=1)
            assert (len(stream.finish()), stream.finish_reason) == (2048, "length")
            assert_greedy(tiny_model, prompt(128, round_), stream.tokens)
        assert [incident["requests_resumed"] for incident in server.status()["incidents"]] == [1, 1]
        assert server.metric("vllm:generation_tokens_total") == 4 * 2048
        family = server.family()
    assert not any(map(is_alive, family))
    assert list(tmp_path.iterdir()) == []
