# mypy: allow-untyped-decorators
"""Kernels that treat each token's row alone: the embedding, the residual with its norm, and SwiGLU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankguard.kernels.cuda.target import power_of_two, tiles

TILE_ELEMENTS = 2048


def embed(tokens: Tensor, table: Tensor, first_id: int) -> Tensor:
    """Rows of `table`, which starts at `first_id`. Other ids give zeros."""
    held, width = table.shape
    out = table.new_empty(len(tokens), width)
    _embed[(tiles(out.numel(), TILE_ELEMENTS),)](tokens, table, out, len(tokens), first_id, held, width, TILE_ELEMENTS)
    return out


def add_and_norm(delta: Tensor, residual: Tensor, weight: Tensor, eps: float, picks: Tensor | None = None) -> Tensor:
    """Adds `delta` to the float32 `residual` in place and gives its RMSNorm, for the rows in `picks` or for all."""
    count, width = len(delta if picks is None else picks), delta.shape[1]
    out = torch.empty(count, width, dtype=delta.dtype, device=delta.device)
    columns = power_of_two(width)
    rows = max(1, TILE_ELEMENTS // columns)
    grid = (tiles(count, rows),)
    _add_and_norm[grid](delta, residual, weight, picks, out, count, eps, width, rows, columns, num_warps=8)
    return out


def swiglu(gate_up: Tensor) -> Tensor:
    count, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    _swiglu[(tiles(out.numel(), TILE_ELEMENTS),)](gate_up, out, count, width, TILE_ELEMENTS)
    return out


@triton.jit(do_not_specialize=["tokens", "count"])
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    FIRST_ID: tl.constexpr,
    HELD: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row = index // WIDTH
    local = tl.load(tokens + row, row < count, other=-1).to(tl.int64) - FIRST_ID
    values = tl.load(table + local * WIDTH + index % WIDTH, (local >= 0) & (local < HELD), other=0.0)
    tl.store(out + index, values, row < count)


@triton.jit(do_not_specialize=["picks", "count"])
def _add_and_norm(
    delta: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    picks: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < WIDTH)
    token = row if picks is None else tl.load(picks + row, row < count, other=0).to(tl.int64)
    source = token * WIDTH + column
    total = tl.load(residual + source, inside, other=0.0) + tl.load(delta + source, inside, other=0.0).to(tl.float32)
    tl.store(residual + source, total, inside)
    normed = total * tl.rsqrt(tl.sum(total * total, 1) / WIDTH + EPS)[:, None]
    tl.store(out + row * WIDTH + column, normed * tl.load(weight + column, column < WIDTH, other=0.0), inside)


@triton.jit(do_not_specialize=["count"])
def _swiglu(gate_up: tl.tensor, out: tl.tensor, count: tl.int32, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    row = index // WIDTH
    gate = tl.load(gate_up + index + row * WIDTH, row < count, other=0.0).to(tl.float32)
    up = tl.load(gate_up + index + row * WIDTH + WIDTH, row < count, other=0.0).to(tl.float32)
    tl.store(out + index, gate / (1 + tl.exp(-gate)) * up, row < count)
