"""Steps as CUDA graphs: those that only decode, and those that also hold up to 512 prompt tokens.

A graph holds a pass up to its last norm. The head follows without one, for only the rows of logits that are wanted.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rankguard.kernels.ops import Batch
from rankguard.rpc.messages import Segment
from rankguard.runtime.cuda.cases import relative_errors
from rankguard.runtime.device import Forward
from rankguard.runtime.step.rows import make_batch
from rankguard.runtime.trial import TOLERANCES
from rankguard.spec.deployment import SCRATCH_BLOCK, SCRATCH_STATE, Deployment, blocks_for
from rankguard.spec.kernel_choices import DECODE_GRAPHS, MIXED_GRAPHS

Work = Callable[[], Tensor]
Capture = Callable[[Work, Work], Work]  # From the work and its rehearsal, to its replay.

MOST_DECODES = MOST_PROMPT_TOKENS = 512
NO_TOKEN = -1  # Outside every rank's vocabulary, and outside every batch.
_MADE_UP_STATE = SCRATCH_STATE + 1
_SLACK = 5  # NCCL may add in another order in a graph, and the rounding then grows through all the layers.


def buckets(deployment: Deployment, family: str) -> list[int]:
    """The token counts that have a graph."""
    largest = min(deployment.max_num_seqs, MOST_DECODES)
    sizes = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, *range(128, largest, 32)]
    if family == MIXED_GRAPHS:
        largest = min(largest + MOST_PROMPT_TOKENS, deployment.max_step_tokens)
        sizes = [16, *range(32, 256, 32), *range(256, largest, 64)]
    return [size for size in sizes if size < largest] + [largest]


class PaddedBatch:
    """A batch whose addresses stay the same. Its padding is in no segment, and writes to the scratch block alone."""

    def __init__(self, deployment: Deployment, block_tables: Tensor, tokens: int, *, has_prompts: bool) -> None:
        rows = min(tokens, deployment.max_logit_rows)
        sizes = [tokens, tokens, tokens, rows + 1, rows, 2 * rows]
        values = [NO_TOKEN, 0, deployment.scratch_row, 0, NO_TOKEN, SCRATCH_STATE]
        self._padding = [block_tables.new_full((size,), value) for size, value in zip(sizes, values, strict=True)]
        self._whole = torch.cat(self._padding)
        ids, positions, token_rows, starts, picks, slots = self._whole.split_with_sizes(sizes)
        longest = max(2, tokens) if has_prompts else 1
        self.batch = Batch(ids, positions, token_rows, starts, picks, slots, block_tables, longest)

    def fill(self, batch: Batch) -> None:
        """In one launch."""
        fields = batch.tokens, batch.positions, batch.token_rows, batch.segment_starts, batch.logit_tokens
        padded = zip((*fields, batch.state_slots), self._padding, strict=True)
        pairs = ((field, padding[len(field) :]) for field, padding in padded)
        torch.cat([part for pair in pairs for part in pair], out=self._whole)


class Graphs:
    """Gives a batch's hidden states. Its sizes alone choose the graph, so all ranks choose alike, as NCCL requires."""

    def __init__(self, deployment: Deployment, eager: Forward, block_tables: Tensor) -> None:
        self._deployment, self._eager, self._block_tables = deployment, eager, block_tables
        self._sizes: dict[str, list[int]] = {DECODE_GRAPHS: [], MIXED_GRAPHS: []}
        self._graphs: dict[tuple[str, int], tuple[PaddedBatch, Work]] = {}

    def __call__(self, batch: Batch) -> Tensor:
        family = MIXED_GRAPHS if batch.longest_segment > 1 else DECODE_GRAPHS
        sizes = self._sizes[family]
        if (index := bisect_left(sizes, len(batch.tokens))) == len(sizes):
            return self._eager(batch)
        padded, replay = self._graphs[family, sizes[index]]
        padded.fill(batch)
        return replay()[: len(batch.logit_tokens)]

    def capture(self, family: str, capture: Capture, rehearse: Forward) -> None:
        sizes = self._sizes[family] = buckets(self._deployment, family)
        for size in reversed(sizes):  # The others then fit in the memory that the largest took.
            padded = PaddedBatch(self._deployment, self._block_tables, size, has_prompts=family == MIXED_GRAPHS)
            replay = capture(partial(self._eager, padded.batch), partial(rehearse, padded.batch))
            self._graphs[family, size] = padded, replay

    def prove(self, family: str) -> None:
        """Holds each graph to an eager pass, on a batch that it was not captured with. It overwrites the KV cache."""
        deployment, tables = self._deployment, self._block_tables
        blocks = blocks_for(min(self._sizes[family][-1], deployment.max_model_len))
        tables[0, :blocks] = torch.arange(SCRATCH_BLOCK + 1, SCRATCH_BLOCK + 1 + blocks, device=tables.device)
        if deployment.num_states:  # Every made-up segment starts from this state, and writes to the scratch one.
            first = Segment(0, 0, 1, samples=True, writes_state=_MADE_UP_STATE)
            self._eager(make_batch([first], tables.new_zeros(1, 1), tables, tables.new_tensor))
        for size in self._sizes[family]:
            padded, replay = self._graphs[family, size]
            batch = self._made_up_batch(family, size)
            padded.fill(batch)
            # The graph goes first, or it could read the keys and values that it fails to write.
            replayed = replay()[: len(batch.logit_tokens)].nan_to_num()
            errors = relative_errors(replayed, self._eager(padded.batch)[: len(replayed)].nan_to_num())
            # Another order of adding may also send a token to another expert, which changes its row a lot.
            error = float(errors.median() if deployment.shape.mixture and len(deployment.shards) > 1 else errors.max())
            if error > _SLACK * TOLERANCES[deployment.dtype]:
                raise RuntimeError(f"the graph for {size} tokens is off by {error:.2g} of an eager step's result")
        tables[0] = SCRATCH_BLOCK

    def _made_up_batch(self, family: str, size: int) -> Batch:
        """One request's first tokens, cut into segments as if they were several requests'. The same on every rank."""
        deployment, tables = self._deployment, self._block_tables
        count = max(1, min(size - 1, deployment.max_model_len))
        lone = count if family == DECODE_GRAPHS else min(count, deployment.max_num_seqs) // 2
        spans = [(start, start + 1) for start in range(lone)] + [(lone, count)] * (lone < count)
        generator = torch.Generator().manual_seed(2 * size + (family == MIXED_GRAPHS))
        tokens = torch.randint(deployment.shape.vocab, (1, count), generator=generator).to(tables)
        segments = [Segment(0, *span, samples=True, reads_state=_MADE_UP_STATE) for span in spans]
        return make_batch(segments, tokens, tables, tables.new_tensor)
