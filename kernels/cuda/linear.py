# mypy: allow-untyped-decorators
"""Linear layers whose weights go to the tensor cores as they are stored: 16 bits by 16 bits, or FP8 by FP8.

Few tokens give too few tiles to fill the card, so K is then split too (split-K), and summed in a fixed order.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankguard.kernels.cuda.fp8 import Fp8Rows, operands
from rankguard.kernels.cuda.matrices import sum_splits
from rankguard.kernels.cuda.target import Tile, await_inputs, multiprocessors, operand_type, prefetch, tiles
from rankguard.kernels.ops import Matrix
from rankguard.spec.matrix_form import BAND, MatrixForm

# Keyed by the most tokens that they serve. `block_k` is for 16 bits, and doubles for FP8.
DENSE_TILES = {
    16: (
        Tile(16, 32, 256, num_stages=4, prefetch=2048),
        Tile(16, 64, 128, num_stages=5, programs=2, swapped=True, prefetch=1024),
        Tile(16, 32, 128, num_stages=6),
    ),
    64: (Tile(64, 32, 128, num_stages=4, prefetch=2048), Tile(64, 64, 64, num_stages=6, programs=2)),
}
FP8_TILES = {
    16: (
        Tile(16, 64, 128, num_stages=4, programs=2, swapped=True),
        Tile(16, 64, 128, num_stages=6, programs=1, swapped=True, prefetch=2048),
        Tile(16, 32, 256, num_stages=4, prefetch=2048),
    ),
    64: (Tile(64, 64, 64, num_stages=4, programs=2, swapped=True), Tile(64, 32, 128, num_stages=6, prefetch=2048)),
    256: (
        Tile(64, 64, 64, num_stages=4),
        Tile(64, 128, 64, num_stages=5),
        Tile(128, 128, 64, num_warps=8, num_stages=5),
    ),
    2**31: (
        Tile(64, 128, 64, num_stages=3),
        Tile(128, 128, 64, num_warps=8, num_stages=4),
        Tile(128, 256, 64, num_warps=8, num_stages=4),
    ),
}
_MAX_SPLITS, _FEWEST_STEPS = 8, 4
_BAND, _LINE_BYTES = tl.constexpr(BAND), 128


@dataclass(frozen=True)
class Sizes:
    """The kernels' compile-time constant `S`."""

    inputs: int
    outputs: int
    width: int  # The outputs that the grid covers: all, or half if each tile computes both a gate and its partner.
    steps: int
    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    swapped: bool
    has_blocks: bool  # Scales are by block: each step of K is one group, and its sum is scaled.
    shares_scale: bool  # All the outputs of a tile have the same scale.
    line: int  # The weights in a line of the L2 cache.
    prefetched_lines: int
    operand: tl.dtype

    @staticmethod
    def of(tile: Tile, form: MatrixForm, x: Tensor | Fp8Rows, *, gated: bool = False) -> "Sizes":
        dtype = torch.float8_e4m3fn if isinstance(x, Fp8Rows) else x.dtype
        block_k = form.group_size or tile.block_k * 2 // dtype.itemsize
        return Sizes(
            inputs=form.inputs,
            outputs=form.outputs,
            width=form.outputs // (1 + gated),
            steps=tiles(form.inputs, block_k),
            block_m=tile.block_m,
            block_n=tile.block_n,
            block_k=block_k,
            num_stages=tile.num_stages,
            swapped=tile.swapped,
            has_blocks=bool(form.group_size),
            shares_scale=form.scale_rows % tile.block_n == 0,
            line=_LINE_BYTES // dtype.itemsize,
            prefetched_lines=tile.prefetch // _LINE_BYTES,
            operand=operand_type(dtype),
        )


def stored_parts(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The weights, their scales by block, and their factors by output."""
    weight = matrix.parts["weight"]
    weight = weight.view(torch.float8_e4m3fn) if matrix.form.fp8_inputs else weight
    return weight, matrix.parts.get("scales"), matrix.parts.get("factors")


def multiply(tile: Tile, x: Tensor | Fp8Rows, matrix: Matrix) -> Tensor:
    count, sizes, weight = len(x), Sizes.of(tile, matrix.form, x), matrix.parts["weight"]
    grid = tiles(count, tile.block_m), tiles(sizes.outputs, tile.block_n)
    target_splits = tile.programs * multiprocessors(weight.device) // grid[1]
    splits = max(1, min(target_splits, _MAX_SPLITS, sizes.steps // _FEWEST_STEPS))
    out = sums = weight.new_empty(count, sizes.outputs, dtype=x.dtype)
    if splits > 1:
        sums = weight.new_empty(splits, *out.shape, dtype=torch.float32)
    arguments = *operands(x), *stored_parts(matrix), matrix.parts.get("bias"), sums, count
    _linear[(*grid, splits)](*arguments, sizes, splits, **tile.options)
    return sum_splits(sums, out) if splits > 1 else out


@triton.jit(do_not_specialize=["scale_stride", "count"])
def _linear(
    x: tl.tensor,
    x_scales: tl.tensor,
    scale_stride: tl.int32,
    weights: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    S: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * S.block_m + tl.arange(0, S.block_m)
    first_column = tl.program_id(1) * S.block_n
    column, split = first_column + tl.arange(0, S.block_n), tl.program_id(2)
    first, stop = S.steps * split // SPLITS, S.steps * (split + 1) // SPLITS
    if S.prefetched_lines:
        ahead = tl.minimum(first * S.block_k + tl.arange(0, S.prefetched_lines) * S.line, S.inputs - 1)
        prefetch(weights + tl.minimum(column, S.width - 1).to(tl.int64)[:, None] * S.inputs + ahead[None, :])
    await_inputs()
    live, held = row < count, column < S.width
    sums, _ = multiply_tile(
        x, x_scales, scale_stride, row, live, weights, scales, factors, 0, first_column, first, stop, S
    )
    if bias is not None:
        sums += tl.load(bias + column, held & (split == 0), other=0.0).to(tl.float32)[None, :]
    tl.store(out + (split * count + row[:, None]) * S.outputs + column[None, :], sums, live[:, None] & held[None, :])


@triton.jit
def multiply_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    scale_stride: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    expert: tl.tensor,
    first_column: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns a tile's sums over the steps [first, stop) of K and, if gated, the sums of the up projection."""
    GATED: tl.constexpr = S.width < S.outputs
    BANDS: tl.constexpr = S.outputs // _BAND
    depth, column = tl.arange(0, S.block_k)[None, :], tl.minimum(first_column + tl.arange(0, S.block_n), S.width - 1)
    x += row[:, None] * S.inputs + depth
    weights += (expert * S.outputs + column).to(tl.int64)[:, None] * S.inputs + depth
    # Triton fetches ahead only what it loads as a tensor, so a shared scale is loaded once for each row.
    band = tl.full([S.block_m], 0, tl.int32) + first_column // _BAND if S.shares_scale else column // _BAND
    sums = tl.full([S.block_n, S.block_m] if S.swapped else [S.block_m, S.block_n], 0.0, tl.float32)
    others = sums
    for step in tl.range(first, stop, num_stages=S.num_stages):
        at = step * S.block_k
        inside = at + depth < S.inputs if S.inputs % S.block_k else tl.full([1, S.block_k], 1, tl.int1)
        inputs = tl.load(x + at, live[:, None] & inside, other=0.0).to(S.operand)
        if S.has_blocks:
            by_row = tl.load(x_scales + step * scale_stride + row, live, other=0.0)
            own = scales + (expert * S.steps + step) * BANDS + band
            sums += _scaled(_dot(inputs, weights + at, inside, None, S), by_row, tl.load(own), S)
            if GATED:
                block = _dot(inputs, weights + S.width * S.inputs + at, inside, None, S)
                others += _scaled(block, by_row, tl.load(own + BANDS // 2), S)
        else:
            sums = _dot(inputs, weights + at, inside, sums, S)
            if GATED:
                others = _dot(inputs, weights + S.width * S.inputs + at, inside, others, S)
    if S.swapped:
        sums, others = tl.trans(sums), tl.trans(others)
    if factors is not None:
        by_token, factors = tl.load(x_scales + row, live, other=0.0)[:, None], factors + expert * S.outputs + column
        sums *= by_token * tl.load(factors)[None, :]
        if GATED:
            others *= by_token * tl.load(factors + S.width)[None, :]
    return sums, others


@triton.jit
def _dot(inputs: tl.tensor, weights: tl.tensor, inside: tl.tensor, sums: tl.tensor, S: tl.constexpr) -> tl.tensor:
    block = tl.load(weights, inside, other=0.0).to(S.operand)
    if S.swapped:
        sums = tl.dot(block, tl.trans(inputs), sums, input_precision="ieee")
    else:
        sums = tl.dot(inputs, tl.trans(block), sums, input_precision="ieee")
    return sums


@triton.jit
def _scaled(sums: tl.tensor, by_row: tl.tensor, by_weight: tl.tensor, S: tl.constexpr) -> tl.tensor:
    ROW_AXIS: tl.constexpr = 0 if S.swapped else 1
    if S.shares_scale:
        scale = tl.expand_dims(by_row * by_weight, ROW_AXIS)
    else:
        scale = tl.expand_dims(by_row, ROW_AXIS) * tl.expand_dims(by_weight, 1 - ROW_AXIS)
    return sums * scale
