# mypy: allow-untyped-decorators
"""Paged attention. A program serves all the query heads of one KV head, so it reads each key and value once.

A lone token's context is cut into splits, which a second kernel merges. Their number depends on the batch's size
alone, and each program works out its own range on the device, so one CUDA graph serves every context length.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rankguard.kernels.cuda.cache import PAGE_TOKENS
from rankguard.kernels.cuda.target import multiprocessors, operand_type, power_of_two, tiles
from rankguard.kernels.ops import Batch

_FEWEST_SPLITS, _MOST_SPLITS = 4, 64
_PROGRAMS_PER_MULTIPROCESSOR = 16
_SPLIT_UNIT = tl.constexpr(128)  # A split is a whole number of these, and so of tiles.
_MERGED_ELEMENTS = 8192


@dataclass(frozen=True)
class Sizes:
    """What the kernels are compiled for, as their constant `S`. It is no named tuple, which Triton would take apart."""

    heads: int
    kv_heads: int
    group: int
    head_offset: int
    head_dim: int
    dims: int  # `head_dim`, rounded up to a power of two.
    page: int
    table_width: int
    window: int
    scale: float
    operand: tl.dtype
    keys: int  # In a tile.


def attend(qkv: Tensor, pages: Tensor, batch: Batch, group: int, head_offset: int, window: int) -> Tensor:
    """[tokens, heads, head_dim], for the queries that lead `qkv`. `group` query heads read each KV head."""
    count, all_heads, head_dim = qkv.shape
    heads, kv_heads, dims = all_heads - pages.shape[1], pages.shape[1] // 2, power_of_two(head_dim)
    out = qkv.new_empty(count, heads, head_dim)
    page, table_width, row_bytes = pages.shape[2], batch.block_tables.shape[1], dims * qkv.element_size()
    scale, operand = head_dim**-0.5 * math.log2(math.e), operand_type(qkv.dtype)
    # Tiles are sized for the 99 KiB of shared memory that sm_86 and sm_89 allow.
    keys, rows = max(16, min(64, 16384 // row_bytes)), max(16, min(128, 32768 // row_bytes))
    sizes = Sizes(heads, kv_heads, group, head_offset, head_dim, dims, page, table_width, window, scale, operand, keys)
    if batch.single_segments:
        _launch_decode(qkv, pages, batch, out, sizes)
    if segments := len(batch.segment_starts) - 1 - batch.single_segments:
        grid = (tiles(batch.longest_segment * group, rows), kv_heads, segments)
        tables = (batch.positions, batch.token_rows, batch.block_tables, batch.segment_starts[batch.single_segments :])
        _prefill[grid](qkv, pages, *tables, out, sizes, rows, num_warps=8, num_stages=2)
    return out


def _launch_decode(qkv: Tensor, pages: Tensor, batch: Batch, out: Tensor, sizes: Sizes) -> None:
    count, heads = batch.single_segments, sizes.heads
    wanted = tiles(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(qkv.device), count * sizes.kv_heads)
    splits = min(max(wanted, _FEWEST_SPLITS), _MOST_SPLITS)
    parts = torch.empty(count, heads, splits, sizes.head_dim, dtype=torch.float32, device=qkv.device)
    log_sums = parts.new_empty(count, heads, splits)
    tables = (batch.positions, batch.token_rows, batch.block_tables)
    rows = max(16, power_of_two(sizes.group))
    _decode[count, sizes.kv_heads, splits](qkv, pages, *tables, parts, log_sums, sizes, rows, num_stages=3)
    merged = max(1, _MERGED_ELEMENTS // (_MOST_SPLITS * sizes.dims))
    _merge[count, tiles(heads, merged)](parts, log_sums, batch.positions, out, splits, sizes, merged, _MOST_SPLITS)


@triton.jit
def _scan(
    queries: tl.tensor,
    query_positions: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    key_pages: tl.tensor,
    table: tl.tensor,
    S: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Online softmax over positions [start, stop). Gives the weighted mean of the values, and log2 of the weights."""
    dim = tl.arange(0, queries.shape[1])[None, :]
    mixed = tl.full(queries.shape, 0.0, tl.float32)
    weight_sum = tl.full([queries.shape[0]], 0.0, tl.float32)
    highest = tl.full([queries.shape[0]], -1e30, tl.float32)  # Finite, since a row may see nothing in its first tile.
    for first in range(start, stop, S.keys):
        position = first + tl.arange(0, S.keys)
        written = position < stop
        block = tl.load(table + position // PAGE_TOKENS, written, other=0).to(tl.int64)
        page, slot = key_pages + block * (2 * S.kv_heads * S.page), position % PAGE_TOKENS
        elements, inside = (page + slot * S.head_dim)[:, None] + dim, written[:, None] & (dim < S.head_dim)
        keys = tl.load(elements, inside, other=0.0).to(queries.dtype)
        values = tl.load(elements + S.kv_heads * S.page, inside, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * S.scale
        if S.page > PAGE_TOKENS * S.head_dim:
            scales = (page + PAGE_TOKENS * S.head_dim).to(tl.pointer_type(tl.float32)) + slot
            scores *= tl.load(scales, written, other=0.0)[None, :]
            values = values.to(tl.float32) * tl.load(scales + S.kv_heads * S.page // 4, written, other=0.0)[:, None]
        distance = query_positions[:, None] - position[None, :]
        seen = distance >= 0  # A range ends at the edge of a tile, or after its last query.
        if WINDOW:
            seen &= distance < WINDOW
        scores = tl.where(seen, scores, -float("inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        weight_sum = weight_sum * decay + tl.sum(weights, 1)
        mixed *= decay[:, None]
        mixed = tl.dot(weights.to(queries.dtype), values.to(queries.dtype), mixed, input_precision="ieee")
        highest = new_highest
    return mixed / weight_sum[:, None], highest + tl.log2(weight_sum)


@triton.jit(do_not_specialize=["positions", "token_rows", "block_tables", "segment_starts"])
def _prefill(
    qkv: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    token_rows: tl.tensor,
    block_tables: tl.tensor,
    segment_starts: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Row r of a segment is member r % group of the group, at the segment's token r // group."""
    first_row, kv_head = tl.program_id(0) * ROWS, tl.program_id(1)
    first_token = tl.load(segment_starts + tl.program_id(2))
    length = tl.load(segment_starts + tl.program_id(2) + 1) - first_token
    if first_row >= length * S.group:
        return
    row, dim = first_row + tl.arange(0, ROWS), tl.arange(0, S.dims)[None, :]
    offset = tl.minimum(row // S.group, length - 1)
    token, head = (first_token + offset).to(tl.int64), kv_head * S.group + row % S.group - S.head_offset
    inside = ((row < length * S.group) & (head >= 0) & (head < S.heads))[:, None] & (dim < S.head_dim)
    queries = tl.load(qkv + (token * (S.heads + 2 * S.kv_heads) + head)[:, None] * S.head_dim + dim, inside, other=0.0)

    base = tl.load(positions + first_token)
    start = tl.maximum(base + first_row // S.group + 1 - S.window, 0) if S.window else 0
    stop = base + tl.minimum((first_row + ROWS - 1) // S.group + 1, length)
    table = block_tables + tl.load(token_rows + first_token).to(tl.int64) * S.table_width
    queries, key_pages = queries.to(S.operand), pages + kv_head * S.page
    mixed, _ = _scan(queries, base + offset, start, stop, key_pages, table, S, S.window)
    tl.store(out + (token * S.heads + head)[:, None] * S.head_dim + dim, mixed, inside)


@triton.jit
def _split_context(position: tl.tensor, splits: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """How many positions a token sees, and how many of them go to each split."""
    seen = tl.minimum(position + 1, WINDOW) if WINDOW else position + 1
    return seen, ((seen - 1) // (splits * _SPLIT_UNIT) + 1) * _SPLIT_UNIT


@triton.jit(do_not_specialize=["positions", "token_rows", "block_tables"])
def _decode(
    qkv: tl.tensor,
    pages: tl.tensor,
    positions: tl.tensor,
    token_rows: tl.tensor,
    block_tables: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    position, splits = tl.load(positions + token), tl.num_programs(2)
    if split * _SPLIT_UNIT > position:  # Most idle programs can leave before they divide.
        return
    seen, share = _split_context(position, splits, S.window)
    if split * share >= seen:
        return
    row, dim = tl.arange(0, ROWS), tl.arange(0, S.dims)[None, :]
    head = kv_head * S.group + row - S.head_offset
    held = (row < S.group) & (head >= 0) & (head < S.heads)
    inside = held[:, None] & (dim < S.head_dim)
    queries = tl.load(qkv + (token * (S.heads + 2 * S.kv_heads) + head)[:, None] * S.head_dim + dim, inside, other=0.0)

    start = position + 1 - seen + split * share
    stop = tl.minimum(start + share, position + 1)
    table = block_tables + tl.load(token_rows + token).to(tl.int64) * S.table_width
    queries, at, key_pages = queries.to(S.operand), tl.full([ROWS], position, tl.int32), pages + kv_head * S.page
    mixed, log_sum = _scan(queries, at, start, stop, key_pages, table, S, 0)
    part = (token * S.heads + head) * splits + split
    tl.store(parts + part[:, None] * S.head_dim + dim, mixed, inside)
    tl.store(log_sums + part, log_sum, held)


@triton.jit(do_not_specialize=["positions", "splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    S: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    split, dim = tl.arange(0, SPLITS)[None, :], tl.arange(0, S.dims)[None, :]
    seen, share = _split_context(tl.load(positions + token), splits, S.window)
    part, used = (token * S.heads + head) * splits + split, (head < S.heads) & (split * share < seen)
    log_sum = tl.load(log_sums + part, used, other=-1e30)
    weights = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    inside = used[:, :, None] & (dim < S.head_dim)[None, :, :]
    means = tl.load(parts + part[:, :, None] * S.head_dim + dim[None, :, :], inside, other=0.0)
    mixed = tl.sum(means * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + (token * S.heads + head) * S.head_dim + dim, mixed, (head < S.heads) & (dim < S.head_dim))
