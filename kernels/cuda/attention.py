# mypy: allow-untyped-decorators
"""Paged attention. A program serves all the query heads of one KV head, so it reads each key and value once.

A lone token's context is cut into splits, which a second kernel merges. Their number depends on the batch's size
alone, and each program works out its own range on the device, so one CUDA graph serves every context length.
"""

import math
from typing import Any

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


def attend(qkv: Tensor, pages: Tensor, batch: Batch, group: int, head_offset: int, window: int) -> Tensor:
    """[tokens, heads, head_dim], for the queries that lead `qkv`. `group` query heads read each KV head."""
    count, all_heads, head_dim = qkv.shape
    heads, dims = all_heads - pages.shape[1], power_of_two(head_dim)
    out = qkv.new_empty(count, heads, head_dim)
    row_bytes = dims * qkv.element_size()
    sizes = {
        "HEADS": heads,
        "KV_HEADS": pages.shape[1] // 2,
        "GROUP": group,
        "HEAD_OFFSET": head_offset,
        "HEAD_DIM": head_dim,
        "PAGE": pages.shape[2],
        "TABLE_WIDTH": batch.block_tables.shape[1],
        "WINDOW": window,
        "SCALE": head_dim**-0.5 * math.log2(math.e),
        "OPERAND": operand_type(qkv.dtype),
        "DIMS": dims,
        # Tiles are sized for the 99 KiB of shared memory that sm_86 and sm_89 allow.
        "KEYS": max(16, min(64, 16384 // row_bytes)),
    }
    if batch.single_segments:
        _launch_decode(qkv, pages, batch, out, sizes)
    if segments := len(batch.segment_starts) - 1 - batch.single_segments:
        rows = max(16, min(128, 32768 // row_bytes))
        grid = (tiles(batch.longest_segment * group, rows), sizes["KV_HEADS"], segments)
        tables = (batch.positions, batch.token_rows, batch.block_tables, batch.segment_starts[batch.single_segments :])
        _prefill[grid](qkv, pages, *tables, out, ROWS=rows, num_warps=8, num_stages=2, **sizes)
    return out


def _launch_decode(qkv: Tensor, pages: Tensor, batch: Batch, out: Tensor, sizes: dict[str, Any]) -> None:
    count, heads, head_dim = batch.single_segments, out.shape[1], out.shape[2]
    wanted = tiles(_PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(qkv.device), count * sizes["KV_HEADS"])
    splits = min(max(wanted, _FEWEST_SPLITS), _MOST_SPLITS)
    parts = torch.empty(count, heads, splits, head_dim, dtype=torch.float32, device=qkv.device)
    log_sums = parts.new_empty(count, heads, splits)
    tables = (batch.positions, batch.token_rows, batch.block_tables)
    rows = max(16, power_of_two(sizes["GROUP"]))
    _decode[count, sizes["KV_HEADS"], splits](qkv, pages, *tables, parts, log_sums, ROWS=rows, num_stages=3, **sizes)
    merged_heads = max(1, _MERGED_ELEMENTS // (_MOST_SPLITS * sizes["DIMS"]))
    _merge[count, tiles(heads, merged_heads)](
        parts,
        log_sums,
        batch.positions,
        out,
        splits,
        HEADS=heads,
        HEAD_DIM=head_dim,
        WINDOW=sizes["WINDOW"],
        TILE_HEADS=merged_heads,
        SPLITS=_MOST_SPLITS,
        DIMS=sizes["DIMS"],
    )


@triton.jit
def _scan(
    queries: tl.tensor,
    query_positions: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    key_pages: tl.tensor,
    table: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Online softmax over positions [start, stop). Gives the weighted mean of the values, and log2 of the weights."""
    dim = tl.arange(0, queries.shape[1])[None, :]
    mixed = tl.full(queries.shape, 0.0, tl.float32)
    weight_sum = tl.full([queries.shape[0]], 0.0, tl.float32)
    highest = tl.full([queries.shape[0]], -1e30, tl.float32)  # Finite, since a row may see nothing in its first tile.
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        written = position < stop
        block = tl.load(table + position // PAGE_TOKENS, written, other=0).to(tl.int64)
        page, slot = key_pages + block * (2 * KV_HEADS * PAGE), position % PAGE_TOKENS
        elements, inside = (page + slot * HEAD_DIM)[:, None] + dim, written[:, None] & (dim < HEAD_DIM)
        keys = tl.load(elements, inside, other=0.0).to(queries.dtype)
        values = tl.load(elements + KV_HEADS * PAGE, inside, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE
        if PAGE > PAGE_TOKENS * HEAD_DIM:
            scales = (page + PAGE_TOKENS * HEAD_DIM).to(tl.pointer_type(tl.float32)) + slot
            scores *= tl.load(scales, written, other=0.0)[None, :]
            values = values.to(tl.float32) * tl.load(scales + KV_HEADS * PAGE // 4, written, other=0.0)[:, None]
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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_OFFSET: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Row r of a segment is member r % GROUP of the group, at the segment's token r // GROUP."""
    first_row, kv_head = tl.program_id(0) * ROWS, tl.program_id(1)
    first_token = tl.load(segment_starts + tl.program_id(2))
    length = tl.load(segment_starts + tl.program_id(2) + 1) - first_token
    if first_row >= length * GROUP:
        return
    row, dim = first_row + tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    offset = tl.minimum(row // GROUP, length - 1)
    token, head = (first_token + offset).to(tl.int64), kv_head * GROUP + row % GROUP - HEAD_OFFSET
    inside = ((row < length * GROUP) & (head >= 0) & (head < HEADS))[:, None] & (dim < HEAD_DIM)
    queries = tl.load(qkv + (token * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_DIM + dim, inside, other=0.0)

    base = tl.load(positions + first_token)
    start = tl.maximum(base + first_row // GROUP + 1 - WINDOW, 0) if WINDOW else 0
    stop = base + tl.minimum((first_row + ROWS - 1) // GROUP + 1, length)
    table = block_tables + tl.load(token_rows + first_token).to(tl.int64) * TABLE_WIDTH
    queries, key_pages = queries.to(OPERAND), pages + kv_head * PAGE
    mixed, _ = _scan(
        queries, base + offset, start, stop, key_pages, table, KV_HEADS, HEAD_DIM, PAGE, WINDOW, SCALE, KEYS
    )
    tl.store(out + (token * HEADS + head)[:, None] * HEAD_DIM + dim, mixed, inside)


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
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_OFFSET: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    OPERAND: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    token, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    position, splits = tl.load(positions + token), tl.num_programs(2)
    if split * _SPLIT_UNIT > position:  # Most idle programs can leave before they divide.
        return
    seen, share = _split_context(position, splits, WINDOW)
    if split * share >= seen:
        return
    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    head = kv_head * GROUP + row - HEAD_OFFSET
    held = (row < GROUP) & (head >= 0) & (head < HEADS)
    inside = held[:, None] & (dim < HEAD_DIM)
    queries = tl.load(qkv + (token * (HEADS + 2 * KV_HEADS) + head)[:, None] * HEAD_DIM + dim, inside, other=0.0)

    start = position + 1 - seen + split * share
    stop = tl.minimum(start + share, position + 1)
    table = block_tables + tl.load(token_rows + token).to(tl.int64) * TABLE_WIDTH
    queries, at, key_pages = queries.to(OPERAND), tl.full([ROWS], position, tl.int32), pages + kv_head * PAGE
    mixed, log_sum = _scan(queries, at, start, stop, key_pages, table, KV_HEADS, HEAD_DIM, PAGE, 0, SCALE, KEYS)
    part = (token * HEADS + head) * splits + split
    tl.store(parts + part[:, None] * HEAD_DIM + dim, mixed, inside)
    tl.store(log_sums + part, log_sum, held)


@triton.jit(do_not_specialize=["positions", "splits"])
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    split, dim = tl.arange(0, SPLITS)[None, :], tl.arange(0, DIMS)[None, :]
    seen, share = _split_context(tl.load(positions + token), splits, WINDOW)
    part, used = (token * HEADS + head) * splits + split, (head < HEADS) & (split * share < seen)
    log_sum = tl.load(log_sums + part, used, other=-1e30)
    weights = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    inside = used[:, :, None] & (dim < HEAD_DIM)[None, :, :]
    means = tl.load(parts + part[:, :, None] * HEAD_DIM + dim[None, :, :], inside, other=0.0)
    mixed = tl.sum(means * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + (token * HEADS + head) * HEAD_DIM + dim, mixed, (head < HEADS) & (dim < HEAD_DIM))
