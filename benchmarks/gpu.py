"""One card's share of its memory bandwidth, and the pause after a kill, with dummy weights in Llama-3.1-8B's shape.

    python -m benchmarks.gpu

It has never run on a GPU. `TRITON_INTERPRET=1 python -m benchmarks.gpu --tiny` only shows that it works.
"""

import argparse
import os
import signal
import statistics
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from triton import OutOfResources

from rankguard.kernels.cuda import attention
from rankguard.kernels.cuda.cache import slot_pages
from rankguard.runtime import trial
from rankguard.runtime.cuda.card import open_card
from rankguard.tools import terminal
from rankguard.tools.doctor.failover import write_dummy_model
from tests.support.server import Server

TARGET_SHARE, TARGET_PAUSE_SECONDS = 0.7, 1
LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "intermediate_size": 14_336,
    "vocab_size": 128_256,
}
TINY = dict(zip(LLAMA_8B, (1, 64, 2, 1, 16, 64, 256), strict=True))
FULL_RUN = argparse.Namespace(
    sizes=LLAMA_8B, tokens=256, batch=64, context=4096, read_bytes=2**32, repeats=20, flags=[]
)
TINY_RUN = argparse.Namespace(
    sizes=TINY, tokens=8, batch=2, context=64, read_bytes=2**20, repeats=1, flags=["--max-num-batched-tokens", 4]
)


def weight_bytes_per_token(sizes):
    """Every 16-bit matrix but the embedding, of which a token reads one row."""
    heads = 2 * (sizes["num_attention_heads"] + sizes["num_key_value_heads"])
    layer = heads * sizes["head_dim"] + 3 * sizes["intermediate_size"]
    return 2 * sizes["hidden_size"] * (sizes["num_hidden_layers"] * layer + sizes["vocab_size"])


def serve(run, args):
    """Over HTTP, with a standby: a stream's mean gap in the median round of three, and its longest after a kill."""
    flags = ["--device", "cuda", "--device-ids", args.device_id, "--load-format", "dummy", "--dtype", "bfloat16"]
    flags += ["--stall-timeout", 30, "--kernel-tuning-seconds", args.tuning_seconds, *run.flags]
    with tempfile.TemporaryDirectory() as folder:
        write_dummy_model(Path(folder), **run.sizes)
        with Server(folder, *flags) as server:
            status, gaps = server.wait_for_status(lambda status: status["standby"] != "warming"), []
            print(server.log())
            for index in range(4):
                stream = server.stream([index] * min(128, run.tokens), run.tokens)
                if index == 3:
                    stream.wait_for_tokens(1)
                    os.kill(status["ranks"][0]["pid"], signal.SIGKILL)
                assert len(stream.finish()) == run.tokens, stream.error
                gaps.append([later - earlier for earlier, later in pairwise(stream.times)])
            (incident,) = server.incidents_after(0)
    assert incident["requests_resumed"] == 1, incident
    return statistics.median(map(statistics.mean, gaps[:3])), max(gaps[3])


def seconds_in_a_graph(card, work, repeats):
    replay, rounds = card.capture(work, work), []
    for _ in range(5):
        card.synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            replay()
        card.synchronize()
        rounds.append((time.perf_counter() - began) / repeats)
    return statistics.median(rounds)


def memory_bandwidth(card, run):
    """The better of summing a buffer, and of copying one half of it to the other."""
    buffer = torch.rand(run.read_bytes // 4, device=card.device)
    works = (buffer.sum, lambda: torch.Tensor.copy_(*buffer.chunk(2)))
    return run.read_bytes / min(seconds_in_a_graph(card, work, run.repeats) for work in works)


def decode_attention(card, run, cache_dtype):
    """One layer's seconds with the best tile, and its cache's bytes, over shuffled blocks."""
    heads, kv_heads, head_dim = (run.sizes[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    deployment = trial.make_deployment(
        dtype="bfloat16",
        cache_dtype=cache_dtype,
        layers=1,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_model_len=run.context,
        max_num_seqs=run.batch,
    )
    # Bytes below 0x40 are small finite numbers in every type.
    cache = trial.nan_cache(deployment, 0, card.device).random_(0x20, 0x40)
    (pages,) = slot_pages(deployment, 0, cache)
    segments = [(row, run.context - 1, run.context) for row in range(run.batch)]
    batch = trial.make_batch(deployment, segments, trial.shuffled_block_tables(deployment, card.device))
    qkv = torch.randn(run.batch, heads + 2 * kv_heads, head_dim, device=card.device).bfloat16()
    rounds = []
    for tile in attention.DECODE_TILES:
        step = attention.AttentionPass.of(deployment, 0, batch)
        with suppress(OutOfResources):
            rounds.append(seconds_in_a_graph(card, partial(attention.decode, tile, qkv, pages, step, 0), run.repeats))
    return min(rounds), len(cache) - deployment.block_bytes(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device-id", type=int, default=0)
    parser.add_argument("--tuning-seconds", type=float, default=60)
    parser.add_argument("--tiny", action="store_true", help="Use sizes that the interpreter can manage.")
    args = parser.parse_args()
    run = TINY_RUN if args.tiny else FULL_RUN
    # The server comes first, while this process holds none of the card.
    gap, pause = serve(run, args)
    print(f"a token takes {gap * 1e3:.3f} ms, and after a kill {pause:.3f} s (the target is {TARGET_PAUSE_SECONDS} s)")
    results = {"one stream's weights": (gap, weight_bytes_per_token(run.sizes))}
    card = open_card(args.device_id)
    bandwidth = memory_bandwidth(card, run)
    for cache_dtype in ("bfloat16", "int8"):
        name = f"decode attention, {run.batch} x {run.context:,}, {cache_dtype}"
        results[name] = decode_attention(card, run, cache_dtype)

    print(f"{card.report().name}, torch {torch.__version__}: measured bandwidth {bandwidth / 1e9:,.0f} GB/s")
    table = terminal.table("work", "ms", "GB/s", "of bandwidth", f"reaches {TARGET_SHARE:.0%}")
    for name, (seconds, size) in results.items():
        share = size / seconds / bandwidth
        reached = "yes" if share >= TARGET_SHARE else "no"
        table.add_row(name, f"{seconds * 1e3:.3f}", f"{size / seconds / 1e9:,.0f}", f"{share:.0%}", reached)
    terminal.console().print(table)


if __name__ == "__main__":
    main()
