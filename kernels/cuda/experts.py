# mypy: allow-untyped-decorators
"""Routing, and the experts' products, with no word to the host.

A pick is one token's choice of one expert. A kernel lists each expert's picks, and a program of a product takes a tile
of one list. There are programs for the worst spread of picks, and those that find no tile end at once. So only the
chosen experts are read, and one CUDA graph serves every batch of its size.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankguard.kernels import reference
from rankguard.kernels.cuda.matrices import Form, multiply_halves, stored_parts
from rankguard.kernels.cuda.rowwise import activated
from rankguard.kernels.cuda.target import Tile, power_of_two, tiles
from rankguard.kernels.ops import Experts, Matrix
from rankguard.spec.model_shape import Activation, Mixture

ROUTER_TILES = (Tile(columns=512), Tile(columns=128, warps=1))
FEW_TOKEN_TILES = (Tile(16, 32, 128, stages=3), Tile(16, 16, 128, warps=2, stages=4), Tile(16, 64, 64, stages=4))
MANY_TOKEN_TILES = (
    Tile(64, 32, 64, stages=3),
    Tile(64, 64, 64, warps=8, stages=3),
    Tile(128, 64, 64, warps=8, stages=3),
)
_PICKS_AT_ONCE = _ADDED_ELEMENTS = 1024
_WORST_MERIT, _TINY_SUM = tl.constexpr(reference.WORST_MERIT), tl.constexpr(reference.TINY_SUM)
_RULED_OUT = tl.constexpr(-float("inf"))


def few_tokens(mixture: Mixture) -> int:
    """Up to so many, an expert's picks fit one small tile on average."""
    return FEW_TOKEN_TILES[0].rows * mixture.experts // mixture.chosen


def route(tile: Tile, scores: Tensor, tokens: Tensor, mixture: Mixture, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights. Padding, whose token is negative, chooses -1."""
    count, lanes = len(scores), power_of_two(mixture.experts)
    chosen, weights = tokens.new_empty(count, mixture.chosen), scores.new_empty(count, mixture.chosen)
    rows, places = max(1, tile.columns // lanes), power_of_two(mixture.chosen)
    arguments = scores, tokens, bias, chosen, weights, count
    _route[(tiles(count, rows),)](*arguments, mixture, rows, lanes, places, **tile.options)
    return chosen, weights


def run(tile: Tile, x: Tensor, chosen: Tensor, weights: Tensor, experts: Experts, activation: Activation) -> Tensor:
    (count, width), mixture, picks = x.shape, experts.mixture, chosen.numel()
    lengths, lists = chosen.new_empty(mixture.experts), chosen.new_empty(mixture.experts, count)
    _list_picks[(mixture.experts,)](chosen, lengths, lists, count, mixture.chosen, _PICKS_AT_ONCE)
    most_tiles = min(picks, mixture.experts + picks // tile.rows)

    def product(rows: Tensor, matrix: Matrix) -> Tensor:
        form, gated = Form.of(matrix.form, x.dtype), matrix.form.gated
        out = x.new_empty(picks, form.half if gated else form.outputs)
        sizes = power_of_two(mixture.experts), tile.rows, tile.columns, form.depth(tile.depth * 2 // x.element_size())
        arguments = rows, *stored_parts(matrix), lengths, lists, out, count, form, mixture, gated, activation != "silu"
        _multiply_picks[tiles(form.half, tile.columns), most_tiles](*arguments, *sizes, **tile.options)
        return out

    results, total = product(product(x, experts.gate_up), experts.down), torch.empty_like(x)
    grid = (tiles(total.numel(), _ADDED_ELEMENTS),)
    _add_picks[grid](results, chosen, weights, total, count, width, mixture.chosen, _ADDED_ELEMENTS)
    return total


@triton.jit
def _first_best(merits: tl.tensor, places: tl.tensor) -> tl.tuple:
    best = tl.max(merits, 1)[:, None]
    return best, tl.min(tl.where(merits == best, places, merits.shape[1]), 1)[:, None]


@triton.jit
def _within_best_groups(merits: tl.tensor, lane: tl.tensor, M: tl.constexpr) -> tl.tensor:
    group = lane // (M.experts // M.groups)
    group_merits = tl.full(merits.shape, _RULED_OUT, tl.float32)
    for index in range(M.groups):
        own = tl.where(group == index, merits, _RULED_OUT)
        best, place = _first_best(own, lane)
        second = tl.max(tl.where(lane == place, _RULED_OUT, own), 1)[:, None]
        group_merits = tl.where(group == index, best + second, group_merits)
    for _ in range(M.chosen_groups):
        group_merits = tl.where(group == _first_best(group_merits, group)[1], _RULED_OUT, group_merits)
    return tl.where(group_merits == _RULED_OUT, merits, _RULED_OUT)


@triton.jit(do_not_specialize=["tokens", "count"])
def _route(
    scores: tl.tensor,
    tokens: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    count: tl.int32,
    M: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane, place = tl.arange(0, LANES)[None, :], tl.arange(0, PLACES)[None, :]
    live, exists = row < count, lane < M.experts
    merits = tl.where(exists, tl.load(scores + row * M.experts + lane, live & exists, other=0.0), _RULED_OUT)
    if M.sigmoid:
        shares = 1 / (1 + tl.exp(-merits))
        merits = shares + tl.load(bias + lane, exists, other=0.0)
    else:
        shares = tl.exp(merits - tl.max(merits, 1)[:, None])
        shares /= tl.sum(shares, 1)[:, None]
    merits = tl.where(
        exists, tl.where(merits > _WORST_MERIT, tl.minimum(merits, -_WORST_MERIT), _WORST_MERIT), _RULED_OUT
    )
    if M.groups > 1:
        merits = _within_best_groups(merits, lane, M)
    picked, picked_shares = tl.full([ROWS, PLACES], 0, tl.int32), tl.full([ROWS, PLACES], 0.0, tl.float32)
    for index in range(M.chosen):
        expert = _first_best(merits, lane)[1]
        share = tl.sum(tl.where(lane == expert, shares, 0.0), 1)[:, None]
        picked, picked_shares = tl.where(place == index, expert, picked), tl.where(place == index, share, picked_shares)
        merits = tl.where(lane == expert, _RULED_OUT, merits)
    if M.normalized:
        picked_shares /= tl.sum(picked_shares, 1)[:, None] + _TINY_SUM
    is_token, inside = tl.load(tokens + row, live, other=-1) >= 0, live & (place < M.chosen)
    tl.store(chosen + row * M.chosen + place, tl.where(is_token, picked, -1), inside)
    tl.store(weights + row * M.chosen + place, picked_shares * M.scale, inside)


@triton.jit(do_not_specialize=["count"])
def _list_picks(
    chosen: tl.tensor, lengths: tl.tensor, lists: tl.tensor, count: tl.int32, CHOSEN: tl.constexpr, TILE: tl.constexpr
) -> None:
    """A token picks an expert at most once, so a list has room for `count`."""
    expert, length = tl.program_id(0), tl.full([], 0, tl.int32)
    for first in range(0, count * CHOSEN, TILE):
        pick = first + tl.arange(0, TILE)
        own = (tl.load(chosen + pick, pick < count * CHOSEN, other=-1) == expert).to(tl.int32)
        tl.store(lists + expert * count + length + tl.cumsum(own, 0) - 1, pick, own > 0)
        length += tl.sum(own, 0)
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["count"])
def _multiply_picks(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    factors: tl.tensor,
    lengths: tl.tensor,
    lists: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    F: tl.constexpr,
    M: tl.constexpr,
    GATED: tl.constexpr,
    GELU: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A gated matrix takes a row for each token, and the other one a row for each pick. Both give one for each pick."""
    lane, tile = tl.arange(0, LANES), tl.program_id(1)
    tile_counts = tl.cdiv(tl.load(lengths + lane, lane < M.experts, other=0), ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32), 0).to(tl.int64)
    if expert >= M.experts:
        return
    place = (tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * ROWS + tl.arange(0, ROWS)[:, None]
    live = place < tl.load(lengths + expert)
    pick = tl.load(lists + expert * count + place, live, other=0).to(tl.int64)
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows, steps = x + (pick // M.chosen if GATED else pick) * F.inputs, (F.inputs + DEPTH - 1) // DEPTH
    low, high = multiply_halves(rows, live, codes, scales, zeros, factors, expert, column, 0, steps, F, DEPTH)
    if GATED:
        tl.store(out + pick * F.half + column, activated(low, GELU) * high, live & (column < F.half))
    else:
        tl.store(out + pick * F.outputs + column, low, live & (column < F.half))
        tl.store(out + pick * F.outputs + F.half + column, high, live & (column + F.half < F.outputs))


@triton.jit(do_not_specialize=["count"])
def _add_picks(
    results: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    token, total = index // WIDTH, tl.full([TILE], 0.0, tl.float32)
    is_token = tl.load(chosen + token * CHOSEN, token < count, other=-1) >= 0
    for place in tl.static_range(CHOSEN):
        pick = token * CHOSEN + place
        result = tl.load(results + pick * WIDTH + index % WIDTH, is_token, other=0.0)
        total += result.to(tl.float32) * tl.load(weights + pick, is_token, other=0.0)
    tl.store(out + index, total, token < count)
