"""Two long workloads on small random checkpoints, each through a fault, with every token judged by transformers.

python -m benchmarks.workloads long-chats
    Five chats of 15,000 tokens in and 15,000 out on 8 ranks; one rank hangs.
python -m benchmarks.workloads long-prompts
    Two prompts of 81,920 tokens, AWQ, an int8 cache; a kill during the prefill.
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.support import reference
from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server, wait_until

QWEN = {"family": "qwen2", "max_position_embeddings": 32768, "rope_theta": 1e6}
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}}
HUNG_RANK = 5
PATIENCE_SECONDS = 3600


def long_chats(folder: Path, tokens_in: int = 15_000, tokens_out: int = 15_000) -> dict[str, object]:
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 8, "hidden_size": 128}
    write_checkpoint(folder, **QWEN, **sizes)
    began = time.monotonic()
    with ThreadPoolExecutor(5) as clients, Server(folder, "-tp", 8, "--dtype", "float32", "--enable-chaos") as server:
        server.wait_for_standby()
        chats = [clients.submit(_chat, server, seed, tokens_in, tokens_out) for seed in range(5)]

        def under_way() -> bool:
            return server.status()["generation_tokens"] >= tokens_out or any(chat.done() for chat in chats)

        wait_until(under_way, PATIENCE_SECONDS)
        server.chaos("hang", rank=HUNG_RANK)
        answers = [chat.result() for chat in chats]
        incidents = server.status()["incidents"]
    seconds = time.monotonic() - began
    assert [(len(prompt), len(answer)) for prompt, answer in answers] == [(tokens_in, tokens_out)] * 5
    assert [(i["cause"], i["rank"], i["requests_resumed"]) for i in incidents] == [("stalled", HUNG_RANK, 5)], incidents
    return _judged(folder, answers, 0.01) | _outcome(seconds, incidents[0])


def long_prompts(folder: Path, tokens_in: int = 81_920, slowdown: float = 1) -> dict[str, object]:
    """A `slowdown` of the first group keeps a short prefill going until the kill."""
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 64}
    write_checkpoint(folder, **QWEN, **sizes, **YARN, quantization="awq", dtype="float16")
    prompts = [random.Random(seed).choices(range(3, 512), k=tokens_in) for seed in range(2)]
    flags = ["--max-model-len", 90_000, "--kv-cache-dtype", "int8", "--enforce-eager", "--enable-chaos"]
    began = time.monotonic()
    with Server(folder, *flags) as server:
        (rank,) = server.wait_for_standby()["ranks"]
        server.chaos("slow", rank=0, factor=slowdown, seconds=PATIENCE_SECONDS)
        streams = [server.stream(prompt, 150) for prompt in prompts]
        # A quarter of the first prompt, in steps of 256 tokens with 6 collectives each.
        quarter = rank["collectives"] + tokens_in // 4 // 256 * 6
        wait_until(lambda: server.status()["ranks"][0]["collectives"] >= quarter, PATIENCE_SECONDS)
        os.kill(rank["pid"], signal.SIGKILL)
        assert not any(stream.tokens for stream in streams), "the kill came after the prefill"
        answers = [(prompt, stream.finish()) for prompt, stream in zip(prompts, streams, strict=True)]
        incidents = server.status()["incidents"]
    seconds = time.monotonic() - began
    assert [(stream.finish_reason, len(stream.tokens)) for stream in streams] == [("length", 150)] * 2
    assert [(i["cause"], i["rank"], i["tokens_recomputed"]) for i in incidents] == [("exited", 0, 0)], incidents
    return _judged(folder, answers, 1.0) | _outcome(seconds, incidents[0])


def _chat(server: Server, seed: int, tokens_in: int, tokens_out: int) -> tuple[list[int], list[int]]:
    def messages(digits: int) -> dict[str, object]:  # Each digit is one token.
        return {"messages": [{"role": "user", "content": "".join(random.Random(seed).choices("0123456789", k=digits))}]}

    def tokenize(body: dict[str, object]) -> list[int]:
        return server.client.post("/tokenize", json=body).raise_for_status().json()["tokens"]

    body = messages(tokens_in - len(tokenize(messages(1))) + 1)
    fields = {"max_tokens": tokens_out, "temperature": 0, "ignore_eos": True, "return_token_ids": True, "stream": True}
    with server.client.stream("POST", "/v1/chat/completions", json=body | fields) as response:
        *events, last = [line.removeprefix("data: ") for line in response.raise_for_status().iter_lines() if line]
    choices = [choice for event in events for choice in json.loads(event).get("choices", [])]
    assert (last, choices[-1]["finish_reason"]) == ("[DONE]", "length"), events[-1]
    return tokenize(body), [token for choice in choices for token in choice.get("token_ids") or []]


def _judged(folder: Path, answers: list[tuple[list[int], list[int]]], tolerance: float) -> dict[str, object]:
    """How far each token's logit lies below the best one, when transformers reads the same text in float32."""
    gaps = []
    for prompt, answer in answers:
        logits = reference.logits(folder, prompt + answer[:-1])[-len(answer) :]
        gaps.append(logits.amax(1) - logits[torch.arange(len(answer)), answer])
    gap = torch.cat(gaps)
    assert gap.max() <= tolerance, f"a token lies {gap.max():.3f} below transformers' best"
    return {"tokens": len(gap), "same_as_transformers": int((gap == 0).sum()), "worst_logit_gap": float(gap.max())}


def _outcome(seconds: float, incident: dict[str, object]) -> dict[str, object]:
    shown = ("cause", "rank", "detect_seconds", "recover_seconds", "requests_resumed", "tokens_recomputed")
    return {"seconds": round(seconds, 1)} | {name: incident[name] for name in shown}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=["long-chats", "long-prompts"])
    workload = long_chats if parser.parse_args().workload == "long-chats" else long_prompts
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(workload(Path(folder)), indent=2))
