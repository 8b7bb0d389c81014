"""A rank's copy of each running request's tokens and block table, and the batches that it makes from them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
from torch import Tensor

from rankguard.kernels.ops import Batch
from rankguard.rpc.messages import Admission, Segment
from rankguard.runtime.device import Device
from rankguard.spec.deployment import SCRATCH_BLOCK, Deployment
from rankguard.spec.sampling import Sampling

Upload = Callable[[list[int]], Tensor]  # To the device, as int32.


@dataclass(slots=True)
class Row:
    sampling: Sampling
    prompt_length: int
    blocks: int = 0
    bias: tuple[Tensor, Tensor] | None = None  # Token ids, and their amounts.
    stop_tokens: Tensor | None = None  # Only under min_tokens.


class Rows:
    """Tokens stay on the device, so a step can read the token that the one before it sampled without the front."""

    def __init__(self, deployment: Deployment, device: Device) -> None:
        count, where = deployment.scratch_row + 1, device.torch_device
        self.tokens = torch.empty((count, deployment.max_model_len + 1), dtype=torch.int32, device=where)
        self.block_tables = torch.full(
            (count, deployment.blocks_per_row), SCRATCH_BLOCK, dtype=torch.int32, device=where
        )
        self.states = {deployment.scratch_row: Row(Sampling(), 0)}
        self.tokens[deployment.scratch_row] = 0
        self._upload = partial(device.upload, dtype=np.int32)
        self._nowhere = deployment.scratch_row, deployment.max_model_len

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        state = self.states[admission.row] = Row(sampling, admission.prompt_length)
        if sampling.logit_bias:
            ids, amounts = self._upload(np.frombuffer(bytearray(sampling.logit_bias), np.int32)).chunk(2)
            state.bias = ids, amounts.view(torch.float32)
        if sampling.min_tokens and sampling.stop_token_ids:
            state.stop_tokens = self._upload(list(sampling.stop_token_ids))
        self.tokens[admission.row, : len(admission.tokens)] = self._upload(admission.tokens)

    def batch(self, segments: list[Segment]) -> Batch:
        self._extend_block_tables(segments)
        if drafts := [(p.row, p.start + 1 + at, token) for p in segments for at, token in enumerate(p.drafts)]:
            *places, values = _upload_together(self._upload, *map(list, zip(*drafts, strict=True)))
            self.tokens.index_put_(tuple(places), values)
        return make_batch(segments, self.tokens, self.block_tables, self._upload)

    def append(self, segments: list[Segment], sampled: Tensor) -> None:
        rows, positions = zip(*((p.row, p.stop) if p.samples else self._nowhere for p in segments), strict=True)
        self.tokens.index_put_(_upload_together(self._upload, list(rows), list(positions)), sampled)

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
            *places, values = _upload_together(self._upload, rows, columns, blocks)
            self.block_tables.index_put_(tuple(places), values)


def one_for_each_sample(segments: list[Segment]) -> list[Segment]:
    """Cuts a segment with drafts into the steps that it stands for, so that each is sampled as it would be alone."""
    parts = []
    for segment in segments:
        if not segment.drafts:
            parts.append(segment)
            continue
        masks, count = segment.allowed or b"", segment.logit_rows
        for index, start in enumerate(range(segment.start, segment.stop)):
            allowed = masks[index * len(masks) // count : (index + 1) * len(masks) // count]
            parts.append(Segment(segment.row, start, start + 1, samples=True, allowed=allowed))
    return parts


def make_batch(segments: list[Segment], tokens: Tensor, block_tables: Tensor, upload: Upload) -> Batch:
    """`tokens` and `block_tables` have a row for each request."""
    lengths = [segment.stop - segment.start for segment in segments]
    starts = list(accumulate(lengths, initial=0))
    positions: list[int] = []
    token_rows: list[int] = []
    logit_tokens: list[int] = []
    slots: list[int] = []
    for segment, length, end in zip(segments, lengths, starts[1:], strict=True):
        positions += range(segment.start, segment.stop)
        token_rows += [segment.row] * length
        logit_tokens += range(end - segment.logit_rows, end)
        slots += segment.reads_state, segment.writes_state
    lists = positions, token_rows, starts, logit_tokens, slots
    at, rows, segment_starts, wanted, state_slots = _upload_together(upload, *lists)
    return Batch(
        tokens=tokens[rows, at],
        positions=at,
        token_rows=rows,
        segment_starts=segment_starts,
        logit_tokens=wanted,
        state_slots=state_slots,
        block_tables=block_tables,
        longest_segment=max(lengths),
    )


def _upload_together(upload: Upload, *lists: list[int]) -> tuple[Tensor, ...]:
    """One copy to the device, however many lists."""
    return upload(list(chain(*lists))).split_with_sizes([len(values) for values in lists])
