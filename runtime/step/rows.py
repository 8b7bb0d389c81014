"""A rank's copy of each running request's tokens and block table, and the batches that it makes from them."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankguard.kernels.ops import Batch
from rankguard.rpc.messages import Admission, Segment
from rankguard.runtime.device import Device
from rankguard.spec.deployment import SCRATCH_BLOCK, Deployment
from rankguard.spec.sampling import Sampling


@dataclass(slots=True)
class Row:
    sampling: Sampling
    prompt_length: int
    blocks: int = 0


class Rows:
    """Tokens stay on the device, so a step can read the token that the one before it drew without the front."""

    def __init__(self, deployment: Deployment, device: Device[Any]) -> None:
        count, where = deployment.scratch_row + 1, device.torch_device
        self.tokens = torch.empty((count, deployment.max_model_len + 1), dtype=torch.int32, device=where)
        self.block_tables = torch.full(
            (count, deployment.blocks_per_row), SCRATCH_BLOCK, dtype=torch.int32, device=where
        )
        self.states = {deployment.scratch_row: Row(Sampling(), 0)}
        self.tokens[deployment.scratch_row] = 0
        self._device = device
        self._nowhere = deployment.scratch_row, deployment.max_model_len

    def admit(self, admission: Admission) -> None:
        self.states[admission.row] = Row(admission.sampling, admission.prompt_length)
        self.tokens[admission.row, : len(admission.tokens)] = self._upload(admission.tokens)

    def batch(self, segments: list[Segment]) -> Batch:
        self._extend_block_tables(segments)
        lengths = [segment.stop - segment.start for segment in segments]
        starts = list(accumulate(lengths, initial=0))
        positions: list[int] = []
        token_rows: list[int] = []
        logit_tokens: list[int] = []
        for segment, length, end in zip(segments, lengths, starts[1:], strict=True):
            positions += range(segment.start, segment.stop)
            token_rows += [segment.row] * length
            logit_tokens += range(end - segment.logit_rows, end)
        at, rows, segment_starts, wanted = self._upload_together(positions, token_rows, starts, logit_tokens)
        return Batch(
            tokens=self.tokens[rows, at],
            positions=at,
            token_rows=rows,
            segment_starts=segment_starts,
            logit_tokens=wanted,
            block_tables=self.block_tables,
            single_segments=next((index for index, length in enumerate(lengths) if length > 1), len(segments)),
            longest_segment=max(lengths),
            longest_context=max(segment.stop for segment in segments),
        )

    def append(self, segments: list[Segment], sampled: Tensor) -> None:
        rows, positions = zip(*((p.row, p.stop) if p.samples else self._nowhere for p in segments), strict=True)
        self.tokens.index_put_(self._upload_together(list(rows), list(positions)), sampled)

    def _extend_block_tables(self, segments: list[Segment]) -> None:
        rows: list[int] = []
        columns: list[int] = []
        blocks: list[int] = []
        for segment in segments:
            if segment.new_blocks:
                state = self.states[segment.row]
                rows += [segment.row] * len(segment.new_blocks)
                columns += range(state.blocks, state.blocks + len(segment.new_blocks))
                blocks += segment.new_blocks
                state.blocks += len(segment.new_blocks)
        if blocks:
            *places, values = self._upload_together(rows, columns, blocks)
            self.block_tables.index_put_(tuple(places), values)

    def _upload(self, values: list[int]) -> Tensor:
        return self._device.upload(np.array(values, np.int32))

    def _upload_together(self, *lists: list[int]) -> tuple[Tensor, ...]:
        """One copy to the device, however many lists."""
        joined: list[int] = []
        for values in lists:
            joined += values
        return self._upload(joined).split_with_sizes([len(values) for values in lists])
