"""Runs all of a model's ranks in this process, through the real loader and kernels, and sums their parts."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import torch
from msgspec.structs import replace

from rankguard.kernels.reference_backend import ReferenceBackend, ReferencePacking
from rankguard.rpc.messages import Segment
from rankguard.runtime.cpu.memory import HostMemory
from rankguard.runtime.self_check import nan_cache, with_blocks_for_every_row
from rankguard.runtime.step.rows import make_batch
from rankguard.runtime.weights.loader import load_weights
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.deployment import DeviceReport
from rankguard.spec.memory.plan import deploy
from rankguard.spec.settings.schema import Settings

HOST = DeviceReport(kind="cpu", name="a host", total_bytes=2**36, free_bytes=2**36)
CARD = replace(HOST, kind="cuda", name="a card")


class HostDevice(HostMemory):
    def __init__(self, packing):
        self.packing = packing


class TakingTurns:
    """Collectives among threads, of which one computes at a time, since Triton's interpreter is not thread-safe."""

    def __init__(self, ranks):
        self._turn, self._barrier, self._parts = threading.Lock(), threading.Barrier(ranks), [None] * ranks
        self._own = threading.local()

    def run(self, rank, work):
        self._own.rank = rank
        with self._turn:
            try:
                return work(self)
            except Exception:
                self._barrier.abort()
                raise

    def all_reduce(self, part):
        return part.copy_(sum(self._exchange(part)))

    def gather_logits(self, part):
        return torch.cat(self._exchange(part), dim=1).float()

    def _exchange(self, part):
        self._parts[self._own.rank] = part.clone()
        self._turn.release()
        try:
            self._barrier.wait()
            parts = list(self._parts)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return parts


def deployment_of(folder, ranks, device=HOST, **settings):
    settings = replace(Settings(model=str(folder), dtype="float32", max_model_len=256, max_num_seqs=1), **settings)
    return deploy(settings, open_checkpoint(settings, weights=True), device, ranks, ranks)


def backend(name, dtype):
    """A packing, and the backend that reads it."""
    if name == "reference":
        return ReferencePacking(dtype), ReferenceBackend
    if name == "triton":
        from rankguard.kernels.cuda.matrices import CudaPacking
        from tests.kernels.cuda.checks import cuda_backend

        return CudaPacking(dtype), cuda_backend
    from rankguard.kernels.cpu.backend import CpuBackend
    from rankguard.kernels.cpu.packing import CpuPacking

    return CpuPacking(dtype), partial(CpuBackend, threads=1)


def load(deployment, rank, packing):
    decoder, region = load_weights(deployment, rank, HostDevice(packing), None, lambda share: None)
    os.close(region.descriptor)
    return decoder, region


def logits(deployment, ids, stops, kernels="cpu"):
    """The logits at every position, computed in steps that end at `stops`."""
    packing, make_backend = backend(kernels, deployment.dtype)
    group = []
    for rank in range(len(deployment.shards)):
        cache = nan_cache(with_blocks_for_every_row(deployment), rank)
        group.append(make_backend(deployment, rank, load(deployment, rank, packing)[0], cache))
    tables = torch.zeros((2, deployment.table_width), dtype=torch.int32)
    tables[0] = torch.arange(deployment.table_width, 0, -1)
    segments = [
        Segment(0, start, stop, samples=False, scores=True, reads_state=1 + step % 2, writes_state=2 - step % 2)
        for step, (start, stop) in enumerate(pairwise([0, *stops]))
    ]
    batches = [make_batch([segment], tables.new_tensor([ids]), tables, tables.new_tensor) for segment in segments]

    def run(own, collectives):
        return torch.cat([own.forward(batch, collectives) for batch in batches])

    with ThreadPoolExecutor(len(group)) as pool:
        first, *_ = pool.map(TakingTurns(len(group)).run, range(len(group)), [partial(run, own) for own in group])
    return first
