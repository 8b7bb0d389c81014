"""A rank's arithmetic on CPU: one compiled call for each half-layer, or one for the whole pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from rankguard.kernels.cpu.bfloat16 import native_bfloat16
from rankguard.kernels.cpu.collectives import SharedMemoryCollectives
from rankguard.kernels.cpu.library import library
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.kernels.cpu.programs import Programs
from rankguard.kernels.cpu.structs import FORMATS, HALF_PANEL, ROW_BLOCK, ROW_GROUP, Floats, Struct, address_of
from rankguard.kernels.cpu.threads import Team
from rankguard.kernels.ops import Batch, SamplingBatch, Weights
from rankguard.spec.deployment import Deployment
from rankguard.spec.errors import SetupError

__all__ = ["CpuKernels", "CpuPacking", "preload"]


def preload(deployment: Deployment) -> None:
    """Loads the kernels, or compiles them the first time. It starts no thread, so the caller may still fork."""
    if deployment.shape.head_dim % HALF_PANEL:
        raise SetupError(f"head_dim {deployment.shape.head_dim} is not a multiple of {HALF_PANEL}, as the kernels need")
    if deployment.cache_dtype not in FORMATS:
        raise SetupError(f"--kv-cache-dtype {deployment.cache_dtype} does not run on CPU; use int8")
    library()
    if deployment.dtype == "bfloat16":
        native_bfloat16()


class CpuKernels:
    def __init__(self, deployment: Deployment, rank: int, weights: Weights, cache: Tensor, cores: list[int]) -> None:
        preload(deployment)
        self._vocab = deployment.shape.vocab
        self._programs = programs = Programs(deployment, rank, weights, cache)
        self._team = Team(len(cores), programs.step, programs.scratch_size())
        self._partial = programs.partial[:0]

    def embed(self, batch: Batch) -> Floats:
        self._begin(batch)
        self._team.run(self._programs.embed)
        return self._partial

    def attention(self, layer: int, delta: Floats) -> Floats:
        self._team.run(self._programs.attention[layer], self._address(delta))
        return self._partial

    def mlp(self, layer: int, delta: Floats) -> Floats:
        self._team.run(self._programs.mlp[layer], self._address(delta))
        return self._partial

    def logits(self, delta: Floats) -> Floats:
        self._team.run(self._programs.logits, self._address(delta))
        return self._programs.partial_logits[: self._programs.logit_rows.count]

    def fuse(self, collectives: SharedMemoryCollectives) -> Callable[[Batch], Tensor]:
        """The whole forward pass in one call, with the same bits and the same ticks.

        Python is slow between half-layers, because each one's weights have just swept it out of the caches.
        """
        programs = self._programs
        whole_pass = programs.whole_pass(collectives.exchange)

        def forward(batch: Batch) -> Tensor:
            self._begin(batch)
            self._team.run(whole_pass, self._partial_address)
            return collectives.gather_logits(programs.partial_logits[: programs.logit_rows.count])

        return forward

    def sample(self, logits: Tensor, draw: SamplingBatch | None) -> Tensor:
        rows, vocab = logits.shape
        if vocab > self._vocab or logits.dtype != torch.float32 or not logits.is_contiguous():
            raise ValueError(f"logits must be contiguous float32 rows of at most {self._vocab}")
        choice, chosen = self._programs.choice, torch.empty(rows, dtype=torch.int32)
        choice.logits, choice.vocab, choice.result = logits.data_ptr(), vocab, chosen.data_ptr()
        choice.sampled = draw is not None
        if draw is not None:
            sampling_params, keys = draw.sampling_params.contiguous(), draw.keys.contiguous()
            choice.sampling_params, choice.keys = sampling_params.data_ptr(), keys.data_ptr()
        self._programs.sampled_rows.count = rows
        self._team.run(self._programs.sample)
        return chosen

    def _begin(self, batch: Batch) -> None:
        programs, step = self._programs, self._programs.step
        tokens, logit_rows = batch.tokens.numel(), batch.logit_tokens.numel()
        if tokens > len(programs.partial) or logit_rows > len(programs.partial_logits):
            raise ValueError(f"a step of {tokens} tokens and {logit_rows} rows of logits is larger than was planned")
        self._batch = batch  # The step points into it.
        step.token_ids = batch.tokens.data_ptr()
        step.positions = batch.positions.data_ptr()
        step.token_rows = batch.token_rows.data_ptr()
        step.segment_starts, step.segments = batch.segment_starts.data_ptr(), batch.segment_starts.numel() - 1
        step.logit_tokens = batch.logit_tokens.data_ptr()
        step.block_tables, step.table_stride = batch.block_tables.data_ptr(), batch.block_tables.stride(0)
        _count(programs.tokens, tokens)
        _count(programs.logit_rows, logit_rows)
        self._partial = programs.partial[:tokens]
        self._partial_address = address_of(self._partial)

    def _address(self, delta: Floats) -> int:
        if delta is self._partial:  # It was reduced in place.
            return self._partial_address
        if (delta.shape, delta.dtype) != (self._partial.shape, self._partial.dtype):
            raise ValueError(f"expected float32 {self._partial.shape}, not {delta.dtype} {delta.shape}")
        return address_of(delta)


def _count(rows: Struct, count: int) -> None:
    rows.count, rows.groups, rows.blocks = count, -(-count // ROW_GROUP), -(-count // ROW_BLOCK)
