"""Applies each request's sampling settings to its logits. A setting that no request in the step uses costs nothing."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rankguard.kernels.ops import SamplingBatch
from rankguard.rpc.messages import Segment
from rankguard.runtime.device import Device
from rankguard.runtime.step.rows import Rows

# Finite, so that a grammar which allows nothing but an end token still gets it.
TOO_EARLY_TO_STOP = -1e30


class Sampler:
    def __init__(self, rows: Rows, device: Device) -> None:
        self._rows = rows
        self._upload, self._floats = device.upload, partial(device.upload, dtype=np.float32)

    def prepare(self, logits: Tensor, segments: list[Segment]) -> SamplingBatch | None:
        """Changes `logits`, one row for each segment, in place. Returns what the sampling kernel is to apply."""
        states = [self._rows.states[segment.row] for segment in segments]
        biases: list[tuple[int, int, float]] = []
        bans: list[tuple[int, int, float]] = []
        repeating, counting, constrained = [], [], []
        for index, (segment, state) in enumerate(zip(segments, states, strict=True)):
            sampling = state.sampling
            if not segment.samples:
                continue
            if sampling.logit_bias:
                biases += [(index, token, bias) for token, bias in sampling.logit_bias]
            if sampling.repetition_penalty != 1:
                repeating.append(index)
            if sampling.presence_penalty or sampling.frequency_penalty:
                counting.append(index)
            if segment.stop - state.prompt_length < sampling.min_tokens:
                bans += [(index, token, TOO_EARLY_TO_STOP) for token in sampling.stop_token_ids]
            if segment.allowed:
                constrained.append(index)
        if biases:
            self._add(logits, biases)
        if repeating:
            self._penalize_repeats(logits, repeating, [segments[index] for index in repeating])
        if counting:
            self._penalize_counts(logits, counting, [segments[index] for index in counting])
        if bans:
            self._add(logits, bans)
        if constrained:
            self._constrain(logits, constrained, [segments[index].allowed or b"" for index in constrained])
        samplings = [state.sampling for state in states]
        if not any(sampling.temperature for sampling in samplings):
            return None
        return SamplingBatch(
            self._floats([(s.temperature, s.top_k, s.top_p, s.min_p) for s in samplings]),
            self._upload([(s.seed, segment.stop) for s, segment in zip(samplings, segments, strict=True)]),
        )

    def _add(self, logits: Tensor, entries: list[tuple[int, int, float]]) -> None:
        indices, tokens, amounts = zip(*entries, strict=True)
        logits[self._upload(indices), self._upload(tokens)] += self._floats(amounts)

    def _penalize_repeats(self, logits: Tensor, indices: list[int], segments: list[Segment]) -> None:
        """Counts the prompt as well as the answer, as transformers does."""
        tokens, _ = self._history(segments, [0] * len(segments))
        places = self._upload(indices)[:, None], tokens
        penalty = self._floats([[self._rows.states[segment.row].sampling.repetition_penalty] for segment in segments])
        seen = logits[places]
        logits[places] = torch.where(seen > 0, seen / penalty, seen * penalty)

    def _penalize_counts(self, logits: Tensor, indices: list[int], segments: list[Segment]) -> None:
        """Counts the answer alone, as OpenAI does."""
        states = [self._rows.states[segment.row] for segment in segments]
        tokens, counted = self._history(segments, [state.prompt_length for state in states])
        counts = logits.new_zeros((len(segments), logits.shape[1])).scatter_add_(1, tokens, counted.float())
        penalties = self._floats([(s.sampling.frequency_penalty, s.sampling.presence_penalty) for s in states])
        logits[self._upload(indices)] -= counts * penalties[:, :1] + (counts > 0) * penalties[:, 1:]

    def _history(self, segments: list[Segment], starts: list[int]) -> tuple[Tensor, Tensor]:
        """Each row's tokens from its start on, padded with its latest token, and which of them are not padding."""
        spans = [(segment.row, start, segment.stop) for segment, start in zip(segments, starts, strict=True)]
        row, start, stop = self._upload(spans)[:, :, None].unbind(1)
        positions = start + torch.arange(max(span[2] - span[1] for span in spans), device=row.device)
        return self._rows.tokens[row, positions.minimum(stop - 1)].long(), positions < stop

    def _constrain(self, logits: Tensor, indices: list[int], masks: list[bytes]) -> None:
        packed = np.stack([np.frombuffer(mask, np.uint8, -(-logits.shape[1] // 8)) for mask in masks])
        banned = np.unpackbits(~packed, axis=1, count=logits.shape[1], bitorder="little").view(np.bool_)
        rows = self._upload(indices)
        logits[rows] = logits[rows].masked_fill_(self._upload(banned, np.bool_), -torch.inf)
