# mypy: allow-untyped-decorators
"""Matrix products: cuBLAS for dense weights, and a fused dequantize-and-multiply for 4-bit ones.

A 4-bit matrix's codes are [outputs / 2, inputs]. Byte (n, k) holds output n in its low half and output
n + outputs / 2 in its high half, so a tile unpacks into two operands without moving anything between threads.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from rankguard.kernels.cuda.target import multiprocessors, operand_type, tiles
from rankguard.kernels.ops import Layout, Matrix, MatrixValues
from rankguard.kernels.reference import ReferencePacking
from rankguard.spec.weight_formats import MatrixForm

# A 4-bit product has one variant up to each of these token counts, and one above. Warm-up must meet them all.
FEW_TOKENS, SOME_TOKENS = 16, 128
_MOST_SPLITS = 16
_PROGRAMS_PER_MULTIPROCESSOR = 4
_SUMMED_ELEMENTS = 1024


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
            values = MatrixValues(low | high << 4, values.scales.T, values.zeros.T, values.bias)
        super().pack(values, into)


def linear(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.form.group_size:
        return _linear_4bit(x, matrix)
    return functional.linear(x, matrix.parts["weight"], matrix.parts.get("bias"))


def _linear_4bit(x: Tensor, matrix: Matrix) -> Tensor:
    """Few tokens give too few tiles to fill the card, so the inputs are then split too, and summed in a fixed order."""
    count, form, parts = len(x), matrix.form, matrix.parts
    rows, columns, warps = (16, 32, 4) if count <= FEW_TOKENS else (64, 32, 4) if count <= SOME_TOKENS else (128, 64, 8)
    depth = math.gcd(form.group_size, (128 if rows < 128 else 64) * 2 // x.element_size())
    grid = (tiles(count, rows), tiles(form.outputs // 2, columns))
    out = sums = x.new_empty(count, form.outputs)
    splits, bias = 1, parts.get("bias")
    if count <= SOME_TOKENS:
        wanted = tiles(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(x.device), math.prod(grid))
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
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=depth,
        num_warps=warps,
        num_stages=3,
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
    for step in range(INPUTS // DEPTH * split // splits, INPUTS // DEPTH * (split + 1) // splits):
        inputs = tl.load(x + row * INPUTS + step * DEPTH + depth[None, :], live, other=0.0).to(OPERAND)
        packed = tl.load(codes + column * INPUTS + step * DEPTH + depth[:, None], held, other=0).to(tl.uint16)
        group = step * DEPTH // GROUP * OUTPUTS + column
        # The float16 with bits 0x6400 | n is 1024 + n, which spares the slow integer conversion.
        low_zero = (tl.load(zeros + group, held, other=0).to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)
        high_zero = (tl.load(zeros + group + HALF, held, other=0).to(tl.uint16) | 0x6400).to(tl.float16, bitcast=True)
        low = ((packed & 15 | 0x6400).to(tl.float16, bitcast=True) - low_zero).to(OPERAND)
        high = ((packed >> 4 | 0x6400).to(tl.float16, bitcast=True) - high_zero).to(OPERAND)
        low_sum += tl.dot(inputs, low, input_precision="ieee") * tl.load(scales + group, held, other=0.0)
        high_sum += tl.dot(inputs, high, input_precision="ieee") * tl.load(scales + group + HALF, held, other=0.0)
    if bias is not None:
        low_sum += tl.where(split == 0, tl.load(bias + column, held, other=0.0).to(tl.float32), 0.0)
        high_sum += tl.where(split == 0, tl.load(bias + column + HALF, held, other=0.0).to(tl.float32), 0.0)
    target = out + (split * count + row) * OUTPUTS + column
    tl.store(target, low_sum, live & held)
    tl.store(target + HALF, high_sum, live & held)


@triton.jit(do_not_specialize=["size", "splits"])
def _sum_splits(sums: tl.tensor, out: tl.tensor, size: tl.int32, splits: tl.int32, TILE: tl.constexpr) -> None:
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total = tl.full([TILE], 0.0, tl.float32)
    for split in range(splits):
        total += tl.load(sums + split * size + index, index < size, other=0.0)
    tl.store(out + index, total, index < size)
