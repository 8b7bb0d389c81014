# mypy: allow-untyped-decorators
"""Products with 4-bit matrices: fused for few tokens, and dequantized for cuBLAS where arithmetic bounds the time.

A 4-bit matrix's codes are [outputs / 2, inputs]. Byte (n, k) holds output n in its low half and output
n + outputs / 2 in its high half, so a tile unpacks into two operands without moving anything between threads.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankguard.kernels.cuda.target import Tile, multiprocessors, operand_type, tiles
from rankguard.kernels.ops import Layout, Matrix, MatrixValues
from rankguard.kernels.reference import ReferencePacking
from rankguard.spec.weight_formats import MatrixForm

# A tile with a depth is fused, and one without dequantizes for cuBLAS.
DEQUANTIZING_TILES = (Tile(32, 128), Tile(16, 128, warps=2), Tile(128, 128, warps=8))
FUSED_TILES = {  # By the most tokens that they serve.
    16: (
        Tile(16, 32, 128, stages=3, programs=4),
        Tile(16, 64, 128, stages=3, programs=4),
        Tile(16, 32, 128, stages=4, programs=8),
        Tile(16, 16, 128, warps=2, stages=4, programs=8),
    ),
    128: (
        Tile(64, 32, 128, stages=3, programs=4),
        Tile(32, 64, 128, stages=3, programs=2),
        Tile(64, 64, 64, warps=8, stages=4, programs=2),
    ),
    384: (DEQUANTIZING_TILES[0], Tile(64, 32, 128, stages=3, programs=2), Tile(128, 64, 64, warps=8, stages=3)),
}
MANY_TOKENS = max(FUSED_TILES) + 1
_MOST_SPLITS = 16
_SUMMED_ELEMENTS = 1024
SCRATCH_WEIGHTS = 2**26


class CudaPacking(ReferencePacking):
    """A dense matrix is kept as the twin keeps it."""

    def layout(self, form: MatrixForm) -> Layout:
        if not form.group_size:
            return super().layout(form)
        codes, groups = (form.outputs // 2, form.inputs), (form.inputs // form.group_size, form.outputs)
        packed = {"weight": (codes, torch.uint8), "scales": (groups, torch.float16), "zeros": (groups, torch.uint8)}
        return super().layout(form) | packed

    def pack(self, values: MatrixValues, into: Matrix) -> None:
        if values.scales is not None and values.zeros is not None:
            low, high = values.weight.chunk(2)
            values = MatrixValues(torch.add(low, high, alpha=16), values.scales.T, values.zeros.T, values.bias)
        super().pack(values, into)


def linear_4bit(tile: Tile, x: Tensor, matrix: Matrix) -> Tensor:
    return _fused(tile, x, matrix) if tile.depth else linear_in_parts(x, matrix, partial(_dequantize, tile, matrix))


def linear_in_parts(x: Tensor, matrix: Matrix, dequantize: Callable[[int, Tensor], None]) -> Tensor:
    """`dequantize(first, into)` writes the outputs from `first` on. The parts bound the scratch memory."""
    outputs, inputs, bias = matrix.form.outputs, matrix.form.inputs, matrix.parts.get("bias")
    size = 128 * tiles(outputs, 128 * tiles(outputs * inputs, SCRATCH_WEIGHTS))
    out, scratch = x.new_empty(len(x), outputs), x.new_empty(min(size, outputs), inputs)
    for first in range(0, outputs, size):
        weights, part = scratch[: outputs - first], slice(first, first + size)
        dequantize(first, weights)
        if bias is None:
            torch.mm(x, weights.T, out=out[:, part])
        else:
            torch.addmm(bias[part], x, weights.T, out=out[:, part])
    return out


def _dequantize(tile: Tile, matrix: Matrix, first: int, into: Tensor) -> None:
    form, parts, columns = matrix.form, matrix.parts, math.gcd(matrix.form.group_size, tile.columns)
    arguments = parts["weight"], parts["scales"], parts["zeros"], into, first, len(into)
    grid = form.inputs // columns, tiles(len(into), tile.rows)
    _dequantize_4bit[grid](*arguments, form.inputs, form.outputs, form.group_size, tile.rows, columns, **tile.options)


def _fused(tile: Tile, x: Tensor, matrix: Matrix) -> Tensor:
    """Few tokens give too few tiles to fill the card, so the inputs are then split too, and summed in a fixed order."""
    count, form, parts = len(x), matrix.form, matrix.parts
    depth = math.gcd(form.group_size, tile.depth * 2 // x.element_size())
    grid = (tiles(count, tile.rows), tiles(form.outputs // 2, tile.columns))
    out = sums = x.new_empty(count, form.outputs)
    splits, bias = 1, parts.get("bias")
    if tile.programs:
        wanted = tiles(tile.programs * multiprocessors(x.device), math.prod(grid))
        splits = min(wanted, _MOST_SPLITS, form.inputs // depth)
        sums = x.new_empty(splits, count, form.outputs, dtype=torch.float32)
    _multiply_4bit[(*grid, splits)](
        x,
        parts["weight"],
        parts["scales"],
        parts["zeros"],
        bias,
        sums,
        count,
        INPUTS=form.inputs,
        OUTPUTS=form.outputs,
        GROUP=form.group_size,
        OPERAND=operand_type(x.dtype),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=depth,
        **tile.options,
    )
    if sums is not out:
        _sum_splits[(tiles(out.numel(), _SUMMED_ELEMENTS),)](sums, out, out.numel(), splits, _SUMMED_ELEMENTS)
    return out


@triton.jit(do_not_specialize=["count"])
def _multiply_4bit(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """DEPTH divides GROUP. So the tensor cores multiply exact small integers, and the scale is applied in float32."""
    HALF: tl.constexpr = OUTPUTS // 2
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    split, splits, depth = tl.program_id(2), tl.num_programs(2), tl.arange(0, DEPTH)
    live, held = row < count, column < HALF
    low_sum, high_sum = tl.full([ROWS, COLUMNS], 0.0, tl.float32), tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    first, stop = INPUTS // DEPTH * split // splits, INPUTS // DEPTH * (split + 1) // splits
    # Triton fetches ahead only what feeds a dot, so the loop carries the next step's scales and zeros itself.
    coming = _load_group(scales, zeros, first * DEPTH // GROUP * OUTPUTS + column, held, HALF)
    for step in range(first, stop):
        low_scale, high_scale, low_zero, high_zero = coming
        coming = _load_group(
            scales, zeros, tl.minimum(step + 1, stop - 1) * DEPTH // GROUP * OUTPUTS + column, held, HALF
        )
        inputs = tl.load(x + row * INPUTS + step * DEPTH + depth[None, :], live, other=0.0).to(OPERAND)
        packed = tl.load(codes + column * INPUTS + step * DEPTH + depth[:, None], held, other=0)
        low = (_plus_1024(packed & 15) - _plus_1024(low_zero)).to(OPERAND)
        high = (_plus_1024(packed >> 4) - _plus_1024(high_zero)).to(OPERAND)
        low_sum += tl.dot(inputs, low, input_precision="ieee") * low_scale
        high_sum += tl.dot(inputs, high, input_precision="ieee") * high_scale
    if bias is not None:
        low_sum += tl.where(split == 0, tl.load(bias + column, held, other=0.0).to(tl.float32), 0.0)
        high_sum += tl.where(split == 0, tl.load(bias + column + HALF, held, other=0.0).to(tl.float32), 0.0)
    target = out + (split * count + row) * OUTPUTS + column
    tl.store(target, low_sum, live & held)
    tl.store(target + HALF, high_sum, live & held)


@triton.jit
def _load_group(scales: tl.tensor, zeros: tl.tensor, index: tl.tensor, held: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    low_scale, high_scale = tl.load(scales + index, held, other=0.0), tl.load(scales + index + HALF, held, other=0.0)
    return low_scale, high_scale, tl.load(zeros + index, held, other=0), tl.load(zeros + index + HALF, held, other=0)


@triton.jit
def _plus_1024(code: tl.tensor) -> tl.tensor:
    """The float16 with bits 0x6400 | n is 1024 + n, which spares the slow integer conversion."""
    return (code.to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)


@triton.jit(do_not_specialize=["first", "count"])
def _dequantize_4bit(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """COLUMNS divides GROUP."""
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    output, live, group = first + row, row < count, tl.program_id(0) * COLUMNS // GROUP * OUTPUTS
    packed = tl.load(codes + (output % (OUTPUTS // 2)).to(tl.int64) * INPUTS + column, live, other=0)
    code = tl.where(output < OUTPUTS // 2, packed & 15, packed >> 4)
    steps = (_plus_1024(code) - _plus_1024(tl.load(zeros + group + output, live, other=0))).to(tl.float32)
    tl.store(out + row * INPUTS + column, steps * tl.load(scales + group + output, live, other=0.0), live)


@triton.jit(do_not_specialize=["size", "splits"])
def _sum_splits(sums: tl.tensor, out: tl.tensor, size: tl.int32, splits: tl.int32, TILE: tl.constexpr) -> None:
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.full([TILE], 0.0, tl.float32)
    for split in range(splits):
        total += tl.load(sums + split * size + index, index < size, other=0.0)
    tl.store(out + index, total, index < size)
