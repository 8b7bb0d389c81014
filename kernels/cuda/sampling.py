# mypy: allow-untyped-decorators
"""Samples tokens on the device, with no sort and no host synchronization.

Each filter keeps a prefix of the tokens in order of falling logit. So a program takes the token with the best noisy
score, counts what ranks ahead of it, and if the filters would drop it, tries again among those ahead. That gives the
very token that filtering first would, usually in the first round.

Under a small top-k, one pass over the vocabulary makes a shortlist, and the rounds read only that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankguard.kernels import reference
from rankguard.kernels.cuda.target import Tile, await_inputs, power_of_two, tiles
from rankguard.kernels.ops import SamplingBatch

_MIX_FIRST = tl.constexpr(reference.MIX_FIRST)
_MIX_SECOND = tl.constexpr(reference.MIX_SECOND)
_KEY_OFFSET = tl.constexpr(reference.KEY_OFFSET)
_DROPPED_BITS = tl.constexpr(32 - reference.NOISE_BITS)
_NOISE_STEP = tl.constexpr(2.0**-reference.NOISE_BITS)
_LARGEST = tl.constexpr(torch.finfo(torch.float32).max)
_BANNED = tl.constexpr(-torch.inf)
_WEIGHTLESS = tl.constexpr(-32.0)  # Scaled logits below this add nothing to a float32 sum that holds 1.
TILES = (Tile(block_n=4096, num_warps=16), Tile(block_n=8192, num_warps=32), Tile(block_n=2048, num_warps=16))


def sample(tile: Tile, logits: Tensor, sampling: SamplingBatch | None) -> Tensor:
    rows, vocab = logits.shape
    token_ids = torch.empty(rows, dtype=torch.int32, device=logits.device)
    lanes = min(power_of_two(vocab), tile.block_n)
    settings: tuple[Tensor | None, ...] = (None,) * 4
    if sampling:
        shortlists = logits.new_empty(rows, 2 * lanes), token_ids.new_empty(rows, 2 * lanes)
        settings = sampling.sampling_params.contiguous(), sampling.keys.contiguous(), *shortlists
    _sample[(rows,)](logits.contiguous(), *settings, token_ids, vocab, lanes, **tile.options)
    return token_ids


def mask(tile: Tile, logits: Tensor, masks: Tensor) -> None:
    grid = len(masks), tiles(logits.shape[1], tile.block_n)
    _mask[grid](logits, masks, logits.shape[1], masks.shape[1], tile.block_n, **tile.options)


@triton.jit(do_not_specialize=["logits"])
def _mask(logits: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr, STRIDE: tl.constexpr, TILE: tl.constexpr) -> None:
    await_inputs()
    own, token = masks + tl.program_id(0) * STRIDE, tl.program_id(1) * TILE + tl.arange(0, TILE)
    is_banned = tl.load(own + 1 + token // 32, token < VOCAB, other=-1) >> token % 32 & 1 == 0
    tl.store(logits + tl.load(own).to(tl.int64) * VOCAB + token, _BANNED, is_banned)


@triton.jit(do_not_specialize=["logits", "sampling_params", "keys"])
def _sample(
    logits: tl.tensor,
    sampling_params: tl.tensor,
    keys: tl.tensor,
    listed_logits: tl.tensor,
    listed_ids: tl.tensor,
    token_ids: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    index = tl.program_id(0).to(tl.int64)
    row, size = logits + index * VOCAB, tl.full([], VOCAB, tl.int32)
    if sampling_params is None:
        best, token = _best(row, size, TILE)
    else:
        params, ids = sampling_params + 4 * index, listed_ids + index * (2 * TILE)
        is_random, top_k = tl.load(params) > 0, tl.load(params + 1)
        # The shortlist keeps two tokens a lane. With a larger top-k, three of the best would too often share a lane.
        if is_random & (top_k > 0) & (top_k <= TILE // 16) & (size > 2 * TILE):  # noqa: SIM102 (a side effect)
            if _make_shortlist(row, listed_logits + index * (2 * TILE), ids, VOCAB, TILE) >= top_k:
                row, size = listed_logits + index * (2 * TILE), tl.full([], 2 * TILE, tl.int32)
        tl.debug_barrier()
        best, token = _best(row, size, TILE)
        if is_random & (best > _BANNED):
            token = _noisy_best((row, ids, size), best, params, keys + 2 * index, VOCAB, TILE)
    tl.store(token_ids + index, token)


@triton.jit
def _load(row: tl.tensor, places: tl.tensor, size: tl.tensor) -> tl.tensor:
    values = tl.load(row + places, places < size, other=_BANNED)
    return tl.where(values == values, tl.minimum(values, _LARGEST), _BANNED)


@triton.jit
def _load_tile(candidates: tl.tuple, first: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Logits and their ids, from the whole row or from its shortlist."""
    row, ids, size = candidates
    places = first + tl.arange(0, TILE)
    return _load(row, places, size), tl.load(ids + places, (places < size) & (size < VOCAB), other=places)


@triton.jit
def _make_shortlist(
    row: tl.tensor, listed_logits: tl.tensor, listed_ids: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Lists the best two of each lane. Gives how many of them beat everything that is not listed."""
    lane = tl.arange(0, TILE)
    best, best_id = tl.full([TILE], _BANNED, tl.float32), tl.full([TILE], 0, tl.int32)
    second, second_id, third = best, best_id, best
    for first in range(0, VOCAB, TILE):
        values = _load(row, first + lane, VOCAB)
        third = tl.maximum(third, tl.minimum(second, values))
        second_id = tl.where(values > best, best_id, tl.where(values > second, first + lane, second_id))
        second = tl.maximum(second, tl.minimum(best, values))
        best_id = tl.where(values > best, first + lane, best_id)
        best = tl.maximum(best, values)
    tl.store(listed_logits + lane, best)
    tl.store(listed_logits + TILE + lane, second)
    tl.store(listed_ids + lane, best_id)
    tl.store(listed_ids + TILE + lane, second_id)
    unlisted = tl.max(third, 0)
    return tl.sum((best > unlisted).to(tl.int32) + (second > unlisted).to(tl.int32), 0)


@triton.jit
def _best(row: tl.tensor, size: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The highest logit, and the first place that has it."""
    lane_best, lane_place = tl.full([TILE], _BANNED, tl.float32), tl.full([TILE], 0, tl.int32)
    for first in range(0, size, TILE):
        places = first + tl.arange(0, TILE)
        values = _load(row, places, size)
        lane_place = tl.where(values > lane_best, places, lane_place)
        lane_best = tl.maximum(lane_best, values)
    best = tl.max(lane_best, 0)
    return best, tl.min(tl.where(lane_best == best, lane_place, size), 0)


@triton.jit
def _noisy_best(
    candidates: tl.tuple, best: tl.tensor, params: tl.tensor, keys: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    scale, top_k, top_p, min_p = 1 / tl.load(params), tl.load(params + 1), tl.load(params + 2), tl.load(params + 3)
    source = candidates, best, scale, min_p  # All that a pass needs to scale and filter them.
    most_count = tl.where((top_k > 0) & (top_k < VOCAB), top_k, VOCAB).to(tl.int32)
    value, token = tl.full([], _BANNED, tl.float32), tl.full([], 0, tl.int32)
    most_mass = tl.full([], _LARGEST, tl.float32)
    if top_p < 1:
        most_mass = top_p * _mass_of_first(source, most_count, VOCAB, TILE)

    seed, place = tl.load(keys), tl.load(keys + 1).to(tl.uint32)
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    inner = _mix(_mix(_mix(place + _KEY_OFFSET) ^ low) ^ high)
    outer = _mix(_mix(_mix(high + _KEY_OFFSET) ^ low) + place)

    dropped = tl.full([], 1, tl.int1)
    while dropped:
        value, token = _luckiest_ahead(source, value, token, (inner, outer), VOCAB, TILE)
        dropped = (top_p < 1) | (most_count < VOCAB)
        if dropped:
            count, mass, _least, _next = _measure_ahead(source, value, token, VOCAB, TILE)
            dropped = (count > 0) & ((count >= most_count) | (mass >= most_mass))
    return token


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * _MIX_FIRST
    word = (word ^ word >> 13) * _MIX_SECOND
    return word ^ word >> 16


@triton.jit
def _luckiest_ahead(
    source: tl.tuple, value: tl.tensor, token: tl.tensor, keys: tl.tuple, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The scaled logit and id with the best noisy score, among those that rank ahead of (value, token)."""
    candidates, best, scale, min_p = source
    inner, outer = keys
    lane_score, lane_id = tl.full([TILE], _BANNED, tl.float32), tl.full([TILE], 0, tl.int32)
    lane_value = lane_score
    for first in range(0, candidates[2], TILE):
        values, ids = _load_tile(candidates, first, VOCAB, TILE)
        scaled = (values - best) * scale
        ahead = ((scaled > value) | ((scaled == value) & (ids < token))) & (tl.exp(scaled) >= min_p)
        bits = _mix(_mix(ids.to(tl.uint32) ^ inner) + outer)
        uniform = ((bits >> _DROPPED_BITS).to(tl.float32) + 0.5) * _NOISE_STEP
        score = scaled - tl.log(-tl.log(uniform))
        wins = ahead & (score > lane_score)
        lane_score = tl.where(wins, score, lane_score)
        lane_id, lane_value = tl.where(wins, ids, lane_id), tl.where(wins, scaled, lane_value)
    winner = tl.min(tl.where(lane_score == tl.max(lane_score, 0), lane_id, VOCAB), 0)
    return tl.max(tl.where(lane_id == winner, lane_value, _BANNED), 0), winner


@triton.jit
def _measure_ahead(
    source: tl.tuple, value: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Count, mass and least scaled logit of what ranks ahead of (value, token), and the greatest of the rest."""
    candidates, best, scale, min_p = source
    count, mass = tl.full([TILE], 0, tl.int32), tl.full([TILE], 0.0, tl.float32)
    least, following = tl.full([TILE], 0.0, tl.float32), tl.full([TILE], _BANNED, tl.float32)
    for first in range(0, candidates[2], TILE):
        values, ids = _load_tile(candidates, first, VOCAB, TILE)
        scaled = (values - best) * scale
        weight = tl.exp(scaled)
        scaled = tl.where(weight >= min_p, scaled, _BANNED)
        ahead = (scaled > value) | ((scaled == value) & (ids < token))
        count += ahead.to(tl.int32)
        mass += tl.where(ahead, weight, 0.0)
        least = tl.where(ahead, tl.minimum(least, scaled), least)
        following = tl.where(ahead, following, tl.maximum(following, scaled))
    return tl.sum(count, 0), tl.sum(mass, 0), tl.min(least, 0), tl.max(following, 0)


@triton.jit
def _mass_of_first(source: tl.tuple, wanted: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """Bisects for the last wanted token's scaled logit. It lies in [low, high], and `count` tokens lie above."""
    low, high = tl.full([], _WEIGHTLESS, tl.float32), tl.full([], 0.0, tl.float32)
    count, mass = tl.full([], 0, tl.int32), tl.full([], 0.0, tl.float32)
    while high - low > 1e-5:
        pivot = tl.where(wanted < VOCAB, (low + high) / 2, low)
        count_above, mass_above, least, following = _measure_ahead(source, pivot, 0, VOCAB, TILE)
        if (count_above >= wanted) & (wanted < VOCAB):
            low = least
        else:
            count, mass, high = count_above, mass_above, following
    return mass + (wanted - count) * tl.exp(high)
