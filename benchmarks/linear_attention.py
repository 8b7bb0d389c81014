"""Decoding with dummy weights in the shape of Qwen3.5-0.8B: against the memory's bandwidth, and against the context.

python -m benchmarks.linear_attention
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import torch
from msgspec.structs import replace

from benchmarks.cpu_kernels import SMALL_IN_EVERY_TYPE
from benchmarks.cpu_limits import Limits, seconds
from benchmarks.four_bit_decode import tokens_per_second
from rankguard.kernels.cpu.backend import CpuBackend
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.kernels.cpu.target import TARGET
from rankguard.runtime import self_check
from rankguard.runtime.cpu.cores import allowed_cores
from rankguard.spec.families import read_shape
from rankguard.spec.sharding import split
from tests.support.checkpoints import write_tokenizer
from tests.support.server import Server
from tests.support.shapes import QWEN3_5_0_8B, write_config

CONTEXTS = 128, 4096, 65536


def against_bandwidth(threads: int, rounds: int) -> None:
    limits = Limits(threads)
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(write_config(Path(folder), QWEN3_5_0_8B)))
        with Server(folder, "--load-format", "dummy", "--max-model-len", 4096, "--no-standby") as server:
            weights = server.status()["ranks"][0]["weight_bytes"]
            samples = [
                (tokens_per_second(server, 32), median(limits.bytes_per_second(2**30) for _ in range(3)))
                for _ in range(rounds)
            ]
    speed, bandwidth = map(median, zip(*samples, strict=True))
    print(f"one stream: {speed:.1f} tokens/s over {weights / 1e9:.2f} GB of weights")
    print(f"{speed * weights / bandwidth:.0%} of the {bandwidth / 1e9:.1f} GB/s that a plain loop reads")


def against_context(threads: int, rounds: int) -> None:
    """One period of the model, three linear layers and a full one, with next to no vocabulary."""
    shape = read_shape(QWEN3_5_0_8B | {"num_hidden_layers": 4, "vocab_size": 32})
    small = self_check.make_deployment(dtype="bfloat16", max_model_len=max(CONTEXTS) + 1, max_num_seqs=1)
    deployment = replace(small, shape=shape, shards=split(shape, 1), num_states=16)
    decoder = self_check.random_decoder(deployment, 0, CpuPacking("bfloat16"))
    cache = self_check.nan_cache(deployment, 0).fill_(SMALL_IN_EVERY_TYPE)
    tables = self_check.shuffled_block_tables(deployment)
    batches = [self_check.make_batch(deployment, [(0, context, context + 1)], tables) for context in CONTEXTS]
    for name, layers in (("linear", range(3)), ("full", range(3, 4))):
        backend = CpuBackend(deployment, 0, decoder.only_layers(layers), cache, threads)
        times = [
            [seconds(lambda: backend.forward(batch, self_check.SingleRankCollectives())) for batch in batches]  # noqa: B023
            for _ in range(10 * rounds)
        ]
        for context, column in zip(CONTEXTS, zip(*times, strict=True), strict=True):
            print(f"a {name} layer after {context:,} tokens: {1e3 * median(column) / len(layers):.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, threads = parser.parse_args().rounds, len(allowed_cores())
    torch.set_num_threads(1)
    print(f"{TARGET.cpu}, {threads} threads")
    against_bandwidth(threads, rounds)
    against_context(threads, rounds)


if __name__ == "__main__":
    main()
