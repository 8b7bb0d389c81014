"""Log-probabilities of sampled tokens and of prompts, for the requests that ask for them."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from rankguard.rpc.messages import Segment
from rankguard.runtime.device import Device
from rankguard.runtime.step.rows import Rows
from rankguard.spec.sampling import Logprobs


class Scores:
    """Made from a step's logits before sampling changes them. A row of logits scores the token that follows it."""

    def __init__(self, logits: Tensor, segments: list[Segment], rows: Rows, device: Device) -> None:
        # (segment's index, whether in the prompt, number of top logprobs).
        self._requested: list[tuple[int, bool, int]] = []
        self._scoring = [index for index, segment in enumerate(segments) if segment.scores]
        indices: list[tuple[int, int, int]] = []  # Row of logits, request's row, position of the scored token.
        end = 0
        for index, segment in enumerate(segments):
            request = rows.requests[segment.row]
            end += segment.logit_rows
            if request.sampling.logprobs is None:
                continue
            prompt = range(segment.start + 1, min(segment.stop + 1, request.prompt_length)) if segment.scores else ()
            for position in [*prompt, *([segment.stop] if segment.samples else [])]:
                indices.append((end - 1 - (segment.stop - position), segment.row, position))
                self._requested.append((index, position < request.prompt_length, request.sampling.logprobs))
        self._rows = rows
        if indices:
            self._indices = device.upload(indices)
            self._logprobs = logits[self._indices[:, 0]].log_softmax(1)

    def tensors(self) -> list[Tensor]:
        """To be called once, when the sampled tokens are in their rows."""
        if not self._requested:
            return []
        targets = self._rows.tokens[self._indices[:, 1], self._indices[:, 2]].long()
        most = min(max(count for _, _, count in self._requested), self._logprobs.shape[1])
        values, ids = torch.topk(self._logprobs, most)
        chosen = self._logprobs.gather(1, targets[:, None])
        better = self._logprobs.gt_(chosen).sum(1)  # In place: a sum of booleans would copy them all as int64.
        return [chosen[:, 0], ids, values, better]

    def read(self, arrays: list[NDArray[Any]]) -> tuple[dict[int, Logprobs], dict[int, list[Logprobs]]]:
        sampled: dict[int, Logprobs] = {}
        prompts: dict[int, list[Logprobs]] = {index: [] for index in self._scoring}
        for (index, in_prompt, count), chosen, ids, values, better in zip(self._requested, *arrays, strict=True):
            # Row by row, so that the heartbeat gets the GIL, and no row pays for another's alternatives.
            entry = Logprobs(float(chosen), ids[:count].tolist(), values[:count].tolist(), int(better) + 1)
            if in_prompt:
                prompts[index].append(entry)
            else:
                sampled[index] = entry
        return sampled, prompts
