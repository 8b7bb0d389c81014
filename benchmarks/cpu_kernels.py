"""How close the CPU kernels come to this machine's limits, on random weights in the shapes of real models.

python benchmarks/cpu_kernels.py [--threads N] [CASE ...]
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache
from statistics import median
from typing import Any

import numpy as np
import torch
from llvmlite import binding
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from rankguard.kernels.cpu.backend import CpuBackend
from rankguard.kernels.cpu.collectives import SharedMemoryCollectives
from rankguard.kernels.cpu.library import Library
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.kernels.cpu.structs import address_of
from rankguard.kernels.cpu.target import TARGET
from rankguard.kernels.ops import PROGRESS_FIELDS, Matrix
from rankguard.runtime import trial
from rankguard.runtime.cpu.cores import allowed_cores
from rankguard.runtime.decoder import Decoder
from rankguard.spec.deployment import BLOCK_TOKENS, blocks_for
from rankguard.spec.memory.memfd import memfd_create
from rankguard.spec.model_shape import ModelShape
from rankguard.spec.sharding import split
from rankguard.spec.weight_formats import Awq

SMOLLM2_135M = {"layers": 30, "hidden": 576, "heads": 9, "kv_heads": 3, "head_dim": 64, "intermediate": 1536}
SMOLLM2_135M |= {"vocab": 49152, "tied": True}
# Four of its 22 layers, which is far more than any cache holds, and a vocabulary cut in proportion.
TINYLLAMA_1B = {"layers": 4, "hidden": 2048, "heads": 32, "kv_heads": 4, "head_dim": 64, "intermediate": 5632}
TINYLLAMA_1B |= {"vocab": 32000 * 4 // 22}
LONGEST = 4097
SMALL_IN_EVERY_TYPE = 0x3C
SECONDS_PER_CASE = 1.5
FMA_CHAINS, FMA_ROUNDS = 12, 5_000_000
STREAMS, STREAM_BYTES = 6, 25_000_000  # For each thread. One stream alone would not reach the limit.


@dataclass(frozen=True)
class Case:
    model: dict[str, Any]
    streams: int
    context: int
    tokens: int  # For each stream.
    settings: dict[str, Any] = field(default_factory=dict)


CASES = {
    "decode": Case(SMOLLM2_135M, 1, 192, 1),
    "decode-long": Case(SMOLLM2_135M, 1, 4096, 1),
    "decode-long-int8": Case(SMOLLM2_135M, 1, 4096, 1, {"cache_dtype": "int8"}),
    "decode-16": Case(SMOLLM2_135M, 16, 192, 1),
    "prefill": Case(SMOLLM2_135M, 1, 0, 256),
    "prefill-long": Case(SMOLLM2_135M, 1, 3840, 256),
    "1b-decode": Case(TINYLLAMA_1B, 1, 192, 1),
    "1b-decode-4bit": Case(TINYLLAMA_1B, 1, 192, 1, {"weight_format": Awq(128)}),
    "1b-prefill": Case(TINYLLAMA_1B, 1, 0, 128),
    "1b-prefill-4bit": Case(TINYLLAMA_1B, 1, 0, 128, {"weight_format": Awq(128)}),
}


def seconds(work: Callable[[], object], threads: int) -> float:
    """One thread is timed in CPU time, which other work on the machine disturbs less."""
    clock = time.process_time if threads == 1 else time.perf_counter
    began = clock()
    work()
    return clock() - began


def limit_loops() -> str:
    """LLVM IR. `spin` only multiplies and adds in registers, and `read` only loads one word of each cache line."""
    vector, chains = f"<{TARGET.lanes} x float>", range(FMA_CHAINS)
    fma = f"{vector} @llvm.fmuladd.v{TARGET.lanes}f32"
    lines = [
        f"declare {fma}({vector}, {vector}, {vector})",
        f"@cell = global {vector} zeroinitializer",
        "define void @spin() { entry:",
        *(f"%first{i} = load volatile {vector}, ptr @cell" for i in (*chains, "")),
        "br label %loop loop: %round = phi i64 [0, %entry], [%next, %loop]",
        *(f"%old{i} = phi {vector} [%first{i}, %entry], [%new{i}, %loop]" for i in chains),
        *(f"%new{i} = call {fma}({vector} %first, {vector} %first, {vector} %old{i})" for i in chains),
        f"%next = add i64 %round, 1 %more = icmp ult i64 %next, {FMA_ROUNDS}",
        "br i1 %more, label %loop, label %done done:",
        *(f"store volatile {vector} %new{i}, ptr @cell" for i in chains),
        "ret void }",
        "define void @read(ptr %memory) { entry:",
        "br label %loop loop: %offset = phi i64 [0, %entry], [%next, %loop]",
        *(
            f"%line{i} = getelementptr [{STREAM_BYTES} x i8], ptr %memory, i64 {i}, i64 %offset "
            f"%word{i} = load volatile i64, ptr %line{i}"
            for i in range(STREAMS)
        ),
        f"%next = add i64 %offset, 64 %more = icmp ult i64 %next, {STREAM_BYTES}",
        "br i1 %more, label %loop, label %done done: ret void }",
    ]
    return "\n".join(lines)


class Limits:
    """Measured again between a case's steps, because a shared machine's speed drifts."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._memory = np.ones((threads, STREAMS * STREAM_BYTES), np.uint8)
        self._code = Library(TARGET.machine().emit_object(binding.parse_assembly(limit_loops())))
        self._read, self._spin = self._code.function("read", 1), self._code.function("spin", 0)

    def bytes_per_second(self) -> float:
        return self._memory.nbytes / self._on_each_thread(self._read)

    def flops(self) -> float:
        operations = len(self._memory) * 2 * TARGET.lanes * FMA_CHAINS * FMA_ROUNDS
        return operations / self._on_each_thread(lambda _: self._spin())

    def _on_each_thread(self, work: Callable[[int], None]) -> float:
        return seconds(lambda: list(self._pool.map(work, map(address_of, self._memory))), len(self._memory))


def work_of(case: Case, decoder: Decoder, cache_bytes_per_token: float) -> tuple[float, float]:
    """The bytes that a step must read and the operations that it must do."""
    matrices = [
        held for sublayer in decoder.sublayers for held in vars(sublayer.block).values() if isinstance(held, Matrix)
    ]
    stored = sum(part.nbytes for matrix in (*matrices, decoder.head) for part in matrix.parts.values())
    products = case.tokens * sum(matrix.form.inputs * matrix.form.outputs for matrix in matrices)
    products += decoder.head.form.inputs * decoder.head.form.outputs
    pairs = case.tokens * (case.context + (case.tokens + 1) / 2)
    attention = 2 * pairs * case.model["layers"] * case.model["heads"] * case.model["head_dim"]
    return stored + case.streams * case.context * cache_bytes_per_token, 2 * case.streams * (products + attention)


@lru_cache(maxsize=2)
def decoder_for(shape: ModelShape) -> Decoder:
    deployment = replace(trial.make_deployment(max_model_len=LONGEST), shape=shape, shards=split(shape, 1))
    return trial.random_decoder(deployment, 0, CpuPacking("bfloat16"))


def measure(case: Case, threads: int, limits: Limits) -> list[str]:
    length = case.context + case.tokens
    sizes = {"max_model_len": LONGEST, "max_num_seqs": case.streams, "max_step_tokens": case.streams * case.tokens}
    deployment = trial.make_deployment(dtype="bfloat16", **sizes, **case.model, **case.settings)
    decoder = decoder_for(deployment.shape)
    width = blocks_for(length)
    tables = torch.randperm(case.streams * width, dtype=torch.int32).view(-1, width)
    cache = torch.full([tables.numel() * deployment.block_bytes(0)], SMALL_IN_EVERY_TYPE, dtype=torch.uint8)
    backend = CpuBackend(deployment, 0, decoder, cache, threads)
    alone = SharedMemoryCollectives(
        deployment, 0, memfd_create("rendezvous"), np.zeros(PROGRESS_FIELDS, np.int64), False
    )
    segments = [(row, case.context, length) for row in range(case.streams)]
    batch = trial.make_batch(deployment, segments, tables)
    samples, deadline = [], time.monotonic() + SECONDS_PER_CASE
    while len(samples) < 3 or time.monotonic() < deadline:
        step = seconds(lambda: backend.sample(backend.forward(batch, alone), None), threads)
        samples.append((step, limits.bytes_per_second(), limits.flops()))
    step, bandwidth, flops = map(median, zip(*samples, strict=True))
    read, operations = work_of(case, decoder, deployment.block_bytes(0) / BLOCK_TOKENS)
    return [
        f"{step * 1e3:.2f}",
        f"{case.streams * case.tokens / step:.0f}",
        f"{read / step / 1e9:.1f} ({read / step / bandwidth:.0%})",
        f"{operations / step / 1e9:.0f} ({operations / step / flops:.0%})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--threads", type=int, default=len(allowed_cores()))
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    limits = Limits(arguments.threads)
    table = Table("case", "ms a step", "tokens/s", "GB/s (of the limit)", "GFLOP/s (of the limit)", box=None)
    table.title = f"{TARGET.cpu}, {arguments.threads} threads"
    for name in arguments.cases or CASES:
        table.add_row(name, *measure(CASES[name], arguments.threads, limits))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
