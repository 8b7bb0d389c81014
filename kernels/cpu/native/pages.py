"""Writing keys and values to the cache.

A block holds a page for each layer and KV head. A page is laid out as the panels that attention multiplies by:

    keys    [head_dim, 32 tokens]
    values  [head_dim / value_width, 32 tokens, value_width]
    scales  float32 [2, 32 tokens], for int8 only: the keys', then the values'
"""

import numpy as np

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.formats import place_of, write_item
from rankguard.kernels.cpu.native.language import (
    Pointer,
    Struct,
    as_floats,
    as_rows,
    as_step,
    exported,
    inlined,
    is_null,
    view_as,
)
from rankguard.kernels.cpu.native.norms import normalize
from rankguard.kernels.cpu.structs import INT8, ROW_GROUP
from rankguard.spec.deployment import BLOCK_TOKENS

as_attention = view_as(structs.Attention)


@exported
def write_pages(argument: int, step_address: int, rows_address: int, first: int, stop: int, scratch: int) -> None:
    """A task is one KV head of a group of tokens."""
    layer, step, rows = as_attention(argument), as_step(step_address), as_rows(rows_address)
    size, key = layer.head_dim, as_floats(scratch)
    for task in range(first, stop):
        kv_head, group = task // rows.groups, task % rows.groups
        for token in range(group * ROW_GROUP, min((group + 1) * ROW_GROUP, rows.count)):
            position = step.positions[token]
            rotate(layer, head_of(layer, token, layer.heads + kv_head), layer.key_norm, position, 1.0, key)
            value = head_of(layer, token, layer.heads + layer.kv_heads + kv_head)
            page, slot = page_of(layer, table_of(step, token), kv_head, position), position % BLOCK_TOKENS
            if layer.format == INT8:
                scales = scales_of(layer, page)
                scales[slot], scales[BLOCK_TOKENS + slot] = _scale_to_int8(key, size), _scale_to_int8(value, size)
            _write_slot(layer, page, slot, key, value)


@inlined
def head_of(layer: Struct, token: int, head: int) -> Pointer:
    return layer.qkv + (token * (layer.heads + 2 * layer.kv_heads) + head) * layer.head_dim


@inlined
def table_of(step: Struct, token: int) -> Pointer:
    return step.block_tables + step.token_rows[token] * step.table_stride


@inlined
def page_of(layer: Struct, table: Pointer, kv_head: int, position: int) -> Pointer:
    return layer.cache + (table[position // BLOCK_TOKENS] * layer.block_bytes + kv_head * layer.page_bytes)


@inlined
def values_of(layer: Struct, page: Pointer) -> Pointer:
    return page + BLOCK_TOKENS * layer.head_dim * layer.item_bytes


@inlined
def scales_of(layer: Struct, page: Pointer) -> Pointer:
    return as_floats(page + 2 * BLOCK_TOKENS * layer.head_dim)


@inlined
def rotate(layer: Struct, head: Pointer, norm: Pointer, position: int, scale: float, result: Pointer) -> None:
    """The head's own RMSNorm, if it has one, then RoPE."""
    if not is_null(norm):
        normalize(head, norm, layer.head_dim, layer.epsilon, head)
    half, angles, factor = layer.head_dim // 2, layer.rope + position * layer.head_dim, np.float32(scale)
    for index in range(half):
        low, high, cosine, sine = head[index], head[half + index], angles[index], angles[half + index]
        result[index] = (low * cosine - high * sine) * factor
        result[half + index] = (high * cosine + low * sine) * factor


@inlined
def _scale_to_int8(head: Pointer, size: int) -> np.float32:
    """Divides the head by the scale that it returns. A NaN has no code, so it is kept in the scale."""
    peak = np.float32(0.0)
    for index in range(size):
        if abs(head[index]) > peak or head[index] != head[index]:
            peak = abs(head[index])
    scale = peak / np.float32(127.0)
    for index in range(size):
        head[index] /= scale
    return scale


@inlined
def _write_slot(layer: Struct, page: Pointer, slot: int, key: Pointer, value: Pointer) -> None:
    format, width, values = layer.format, layer.value_width, values_of(layer, page)
    place = place_of(slot, BLOCK_TOKENS, format)
    for index in range(layer.head_dim):
        write_item(page, index * BLOCK_TOKENS + place, format, key[index])
    for panel in range(layer.head_dim // width):
        line = (panel * BLOCK_TOKENS + slot) * width
        for column in range(width):
            write_item(values, line + place_of(column, width, format), format, value[panel * width + column])
