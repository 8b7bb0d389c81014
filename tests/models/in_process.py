"""Runs all of a model's ranks in this process, through the real loader and kernels, and sums their parts."""

import os

import torch
from msgspec.structs import replace

from rankguard.kernels.ops import Batch
from rankguard.runtime.cpu import memory
from rankguard.runtime.decoder import forward
from rankguard.runtime.weights.loader import load_weights
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.deployment import DeviceReport
from rankguard.spec.memory.plan import deploy
from rankguard.spec.settings.schema import Settings

HOST = DeviceReport(kind="cpu", name="a host", total_bytes=2**36, free_bytes=2**36)


class HostDevice:
    create_region = staticmethod(memory.create_host_region)
    seal_region = staticmethod(memory.seal_host_region)
    map_region = staticmethod(memory.map_host_region)

    def __init__(self, packing):
        self.packing = packing


class Ranks:
    """Looks like one rank's kernels, and like their collectives."""

    def __init__(self, kernels):
        self._kernels = kernels

    def embed(self, batch):
        return [rank.embed(batch) for rank in self._kernels]

    def attention(self, layer, delta):
        return [rank.attention(layer, delta) for rank in self._kernels]

    def mlp(self, layer, delta):
        return [rank.mlp(layer, delta) for rank in self._kernels]

    def logits(self, delta):
        return [rank.logits(delta) for rank in self._kernels]

    def all_reduce(self, parts):
        return sum(parts)

    def gather_logits(self, parts):
        return torch.cat([torch.as_tensor(part).float() for part in parts], dim=1)


def deployment_of(folder, ranks, **settings):
    settings = replace(Settings(model=str(folder), dtype="float32", max_model_len=256, max_num_seqs=1), **settings)
    return deploy(settings, open_checkpoint(settings, weights=True), HOST, ranks, ranks)


def backend(name, dtype):
    """A packing, and the kernels that read it."""
    if name == "triton":
        from rankguard.kernels.cuda.backend import CudaKernels
        from rankguard.kernels.cuda.matrices import CudaPacking

        return CudaPacking(dtype), CudaKernels
    from rankguard.kernels.cpu.backend import CpuKernels, CpuPacking

    return CpuPacking(dtype), lambda *arguments: CpuKernels(*arguments, cores=[0])


def load(deployment, rank, packing):
    weights, region = load_weights(deployment, rank, HostDevice(packing), None, lambda share: None)
    os.close(region.descriptor)
    return weights, region


def logits(deployment, ids, stops, kernels="cpu"):
    """The logits at every position, computed in steps that end at `stops`."""
    packing, make_kernels = backend(kernels, deployment.dtype)
    group = []
    for rank in range(len(deployment.shards)):
        cache = torch.zeros(deployment.num_blocks * deployment.block_bytes(rank), dtype=torch.uint8)
        group.append(make_kernels(deployment, rank, load(deployment, rank, packing)[0], cache))
    ranks, tables = Ranks(group), torch.zeros((2, deployment.blocks_per_row), dtype=torch.int32)
    tables[0] = torch.arange(deployment.blocks_per_row, 0, -1)
    batches = [_batch(ids, start, stop, tables) for start, stop in zip([0, *stops], stops, strict=False)]
    return torch.cat([forward(ranks, ranks, deployment.shape.layers, batch) for batch in batches])


def _batch(ids, start, stop, tables):
    def int32(values):
        return torch.tensor(list(values), dtype=torch.int32)

    count = stop - start
    return Batch(
        tokens=int32(ids[start:stop]),
        positions=int32(range(start, stop)),
        token_rows=int32([0] * count),
        segment_starts=int32([0, count]),
        logit_tokens=int32(range(count)),
        block_tables=tables,
        single_segments=int(count == 1),
        longest_segment=count,
        longest_context=stop,
    )
