"""Warm-up, and decode steps as CUDA graphs. Both write to the scratch block alone, so a standby may do them."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rankguard.kernels.cuda import matrices, sampling
from rankguard.kernels.ops import Batch, SamplingBatch
from rankguard.rpc.messages import Segment
from rankguard.runtime.device import Forward
from rankguard.runtime.step.rows import make_batch
from rankguard.spec.deployment import Deployment

Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]

LARGEST_BUCKET = 512
NO_TOKEN = -1  # Outside every rank's vocabulary.


def buckets(max_num_seqs: int) -> list[int]:
    largest = min(max_num_seqs, LARGEST_BUCKET)
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, *range(128, LARGEST_BUCKET, 32)]
    return [size for size in sizes if size < largest] + [largest]


def scratch_batch(deployment: Deployment, block_tables: Tensor, lengths: list[int], logit_rows: int) -> Batch:
    """Segments that start at position 0 of the scratch row, the ones of a single token first."""
    segments = [Segment(deployment.scratch_row, 0, length, samples=False) for length in lengths]
    tokens = block_tables.new_full((len(block_tables), max(lengths)), NO_TOKEN)
    batch = make_batch(segments, tokens, block_tables, block_tables.new_tensor)
    return replace(batch, logit_tokens=batch.logit_tokens[:logit_rows])


def compile_everything(deployment: Deployment, forward: Forward, block_tables: Tensor) -> None:
    """Meets every variant of every kernel that a step can need."""
    larger = [matrices.FEW_TOKENS + 1, matrices.SOME_TOKENS + 1] if deployment.shape.weight_format.group_size else []
    for count in [3, *larger]:
        lengths = [1] * (count - 2) + [min(2, deployment.max_model_len)]
        logits = forward(scratch_batch(deployment, block_tables, lengths, logit_rows=1))
    sampling.sample(logits, None)
    sampling.sample(logits, SamplingBatch(logits.new_zeros(1, 4), logits.new_zeros(1, 2, dtype=torch.int64)))


class GraphedForward:
    """Pads a decode step to the next bucket with tokens on the scratch row, and replays that bucket's graph.

    The choice rests on the batch's sizes alone, so all ranks make the same one, as NCCL requires.
    """

    def __init__(self, deployment: Deployment, forward: Forward, block_tables: Tensor, capture: Capture) -> None:
        self._forward = forward
        self._sizes = buckets(deployment.max_num_seqs)
        # A graph holds only the addresses of its inputs, so the batches are kept here.
        self._batches = {size: scratch_batch(deployment, block_tables, [1] * size, size) for size in self._sizes}
        self._scratch_row = deployment.scratch_row
        # The largest comes first, so that the others fit in the memory that it took.
        self._replays = {size: capture(partial(forward, self._batches[size])) for size in reversed(self._sizes)}

    def __call__(self, batch: Batch) -> Tensor:
        count = len(batch.tokens)
        if count > self._sizes[-1] or batch.single_segments != count or len(batch.logit_tokens) != count:
            return self._forward(batch)
        size = self._sizes[bisect_left(self._sizes, count)]
        padded = self._batches[size]
        for target, values, padding in (
            (padded.tokens, batch.tokens, NO_TOKEN),
            (padded.positions, batch.positions, 0),
            (padded.token_rows, batch.token_rows, self._scratch_row),
        ):
            target[:count].copy_(values)
            if count < size:
                target[count:].fill_(padding)
        return self._replays[size]()[:count]
