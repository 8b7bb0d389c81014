"""What a device's kernels offer the model, and the data that passes between them."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

# The array type that a device's kernels and collectives hand to each other: NumPy's on CPU, torch's on GPU.
Activations = TypeVar("Activations")

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]

# A rank's progress is three int64 counters, which its collectives write and its heartbeat thread reads.
TICKS = 0  # Advances on entering and on leaving each collective, on a single rank too.
WAITED_NS = 1  # Time spent between the two.
FIRST_BAD_TICK = 2  # TICKS after entering the first collective whose input had a non-finite first column, or 0.
PROGRESS_FIELDS = 3


@dataclass(frozen=True)
class MatrixForm:
    outputs: int
    inputs: int
    group_size: int = 0  # Inputs that share a scale and a zero in a 4-bit matrix, a multiple of 16. 0 is dense.
    biased: bool = False
    gated: bool = False  # The first half of the outputs is SwiGLU's gate, and the second what it multiplies.


@dataclass(frozen=True)
class MatrixValues:
    """A matrix on the host, free of any checkpoint's or kernel's packing. A 4-bit weight is (code - zero) * scale."""

    weight: Tensor  # [outputs, inputs]: any float type, or uint8 codes below 16.
    scales: Tensor | None = None  # float16 [outputs, inputs / group_size]
    zeros: Tensor | None = None  # uint8, at most 16, shaped like the scales.
    bias: Tensor | None = None


@dataclass(frozen=True)
class Matrix:
    form: MatrixForm
    parts: dict[str, Tensor]  # As its `Packing` laid them out.


@dataclass(frozen=True)
class LayerWeights:
    """Norm weights are float32 on every device."""

    attention_norm: Tensor
    qkv: Matrix  # This rank's query heads, then its key heads, then its value heads.
    query_norm: Tensor | None
    key_norm: Tensor | None
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    window: int  # 0 sees every earlier position.


@dataclass(frozen=True)
class Weights:
    embedding: Matrix  # Dense [this rank's vocabulary, hidden]. The same object as `head` when they are tied.
    layers: list[LayerWeights]
    final_norm: Tensor
    head: Matrix
    rope: Tensor  # float32 [max_model_len, head_dim]: cosines, then sines. Element i pairs with i + head_dim / 2.


@dataclass(frozen=True)
class Batch:
    """One step's tokens, as contiguous int32 tensors on the device. A segment is one request's run of tokens."""

    tokens: Tensor  # [tokens]. An id outside this rank's vocabulary embeds as zeros.
    positions: Tensor  # [tokens]
    token_rows: Tensor  # [tokens]: each token's row of `block_tables`.
    segment_starts: Tensor  # [segments + 1]: segment p is tokens[segment_starts[p] : segment_starts[p + 1]].
    logit_tokens: Tensor  # Ascending indices of the tokens whose logits are wanted.
    block_tables: Tensor  # [max_num_seqs + 1, blocks_per_row]. The same tensor in every step.
    single_segments: int  # This many leading segments have one token each. Later ones may too.
    longest_segment: int
    longest_context: int


@dataclass(frozen=True)
class SamplingBatch:
    """Sampling settings for each row of logits."""

    sampling_params: Tensor  # float32 [rows, 4]: temperature (0 is greedy), top_k (0 is off), top_p, min_p.
    keys: Tensor  # int64 [rows, 2]: the request's seed, and the position of the token to draw.


class Packing(Protocol):
    def layout(self, form: MatrixForm) -> Layout:
        """The tensors that hold a matrix of this form."""

    def pack(self, values: MatrixValues, into: Matrix) -> None: ...


class Kernels(Protocol[Activations]):
    """One rank's arithmetic, a half-layer at a time, built from (deployment, rank, weights, uint8 cache tensor).

    The kernels keep the residual stream. Each call adds `delta`, the sum over all ranks of the previous call's result,
    to it, and returns this rank's part of the next one. A result is valid until the next call.
    """

    def embed(self, batch: Batch) -> Activations:
        """Starts a pass over `batch`, with a residual of zero."""

    def attention(self, layer: int, delta: Activations) -> Activations: ...

    def mlp(self, layer: int, delta: Activations) -> Activations: ...

    def logits(self, delta: Activations) -> Activations:
        """[logit_tokens, this rank's vocabulary]"""

    def sample(self, logits: Tensor, draw: SamplingBatch | None) -> Tensor:
        """An int32 id within the vocabulary for each row, whatever the row holds. No `draw` means all greedy.

        The noise is a function of (seed, position, token id) alone. -inf bans a token, and ties go to the lowest id.
        """


class Collectives(Protocol[Activations]):
    """Every rank gets the same bits. Each call ticks the rank's progress counters."""

    def all_reduce(self, partial: Activations) -> Activations: ...

    def gather_logits(self, partial: Activations) -> Tensor:
        """Writable float32 [rows, the whole vocabulary], valid until the next call."""

    def tally(self) -> Tensor:
        """A copy of the progress counters as the work queued so far leaves them. It resets FIRST_BAD_TICK."""
