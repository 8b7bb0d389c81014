"""Applies each request's biases, penalties and grammar to its logits. What no request uses costs nothing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rankguard.rpc.messages import Segment
from rankguard.runtime.device import Device
from rankguard.runtime.step.rows import Rows

# Finite, so that a grammar which allows nothing but an end token still gets it.
TOO_EARLY_TO_STOP = -1e30
GROUP_TOKENS = 2**18  # Histories are padded to one length in groups of about this size.


class Span(NamedTuple):
    """The tokens of a row that a penalty counts."""

    logit_row: int
    row: int
    start: int
    stop: int


class Sampler:
    def __init__(self, rows: Rows, device: Device, mask: Callable[[Tensor, Tensor], None]) -> None:
        self._rows, self._mask = rows, mask
        self._upload, self._floats = device.upload, partial(device.upload, dtype=np.float32)

    def prepare(self, logits: Tensor, segments: list[Segment]) -> None:
        """Changes each segment's last row of `logits`, in place."""
        repeating: list[Span] = []
        counting: list[Span] = []
        banning, constrained = [], []
        index = -1
        for segment in segments:
            index += segment.logit_rows
            if not segment.samples:
                continue
            request = self._rows.requests[segment.row]
            sampling = request.sampling
            if request.bias:
                logits[index].index_add_(0, *request.bias)
            if sampling.repetition_penalty != 1:
                repeating.append(Span(index, segment.row, 0, segment.stop))
            if sampling.presence_penalty or sampling.frequency_penalty:
                counting.append(Span(index, segment.row, request.prompt_length, segment.stop))
            if request.stop_tokens is not None and segment.stop - request.prompt_length < sampling.min_tokens:
                banning.append((index, request.stop_tokens))
            if segment.allowed:
                constrained.append((index, segment.allowed))
        for group in _groups(repeating):
            self._penalize_repeats(logits, group)
        for group in _groups(counting):
            self._penalize_counts(logits, group)
        if banning:
            indices, tokens = zip(*banning, strict=True)
            logits[self._upload(np.repeat(indices, list(map(len, tokens)))), torch.cat(tokens)] += TOO_EARLY_TO_STOP
        if constrained:
            self._constrain(logits, constrained)

    def _penalize_repeats(self, logits: Tensor, spans: list[Span]) -> None:
        """Counts the prompt as well as the answer, as transformers does."""
        indices, tokens, _ = self._history(spans)
        penalty = self._floats([[self._rows.requests[span.row].sampling.repetition_penalty] for span in spans])
        seen = logits[indices, tokens]
        logits[indices, tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)

    def _penalize_counts(self, logits: Tensor, spans: list[Span]) -> None:
        """Counts the answer alone, as OpenAI does."""
        indices, tokens, counted = self._history(spans)
        by_token = logits.new_zeros((len(spans), logits.shape[1])).scatter_add_(1, tokens, counted.float())
        counts, samplings = by_token.gather(1, tokens), [self._rows.requests[span.row].sampling for span in spans]
        penalties = self._floats([(s.frequency_penalty, s.presence_penalty) for s in samplings])
        logits[indices, tokens] -= counts * penalties[:, :1] + (counts > 0) * penalties[:, 1:]

    def _history(self, spans: list[Span]) -> tuple[Tensor, Tensor, Tensor]:
        """Each span's row of logits, its tokens padded with the latest one, and which of them are not padding."""
        indices, row, start, stop = self._upload(spans)[:, :, None].unbind(1)
        positions = start + torch.arange(spans[0].stop - spans[0].start, device=row.device)
        return indices, self._rows.tokens[row, positions.minimum(stop - 1)].long(), positions < stop

    def _constrain(self, logits: Tensor, constrained: list[tuple[int, bytes]]) -> None:
        size = -(-logits.shape[1] // 32) * 4
        rows = (index.to_bytes(4, "little") + allowed[:size].ljust(size, b"\0") for index, allowed in constrained)
        masks = np.frombuffer(bytearray().join(rows), np.int32).reshape(len(constrained), -1)
        self._mask(logits, self._upload(masks, np.int32))


def _groups(spans: list[Span]) -> Iterator[list[Span]]:
    """Longest first, so that one long history does not make every row cost as much."""
    spans = sorted(spans, key=lambda span: span.start - span.stop)
    while spans and (longest := spans[0].stop - spans[0].start):
        count = max(1, GROUP_TOKENS // longest)
        yield spans[:count]
        del spans[:count]
