"""The records and constants that Python shares with the machine code."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Struct = Any  # An instance of one of the records below.

PANEL = 32  # Columns of a packed matrix that lie together. In 16 bits, one input's weights fill a cache line.
HALF_PANEL = PANEL // 2
STRANDS = 4  # A dense matrix is stored in this many parts, and input i is in part i % STRANDS.
ROW_BLOCK = 96  # Rows that meet a panel while it is in the cache.
ROW_GROUP = 8  # Rows in one task of an element-wise phase.
KEY_SPAN = 128  # Positions in one step of the online softmax.
SCORE_STRIDE = KEY_SPAN + 16  # Not a power of two, so that rows do not share cache sets.
WIDEST_VECTOR = 16
CANDIDATE_PADDING = 4 * WIDEST_VECTOR

FLOAT32, FLOAT16, BFLOAT16, INT8, INT4 = range(5)
FORMATS = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16, "int8": INT8}


class FloatPointer(c_void_p):
    pass


class Int32Pointer(c_void_p):
    pass


class Int64Pointer(c_void_p):
    pass


class BytePointer(c_void_p):
    pass


class Record(ctypes.Structure):
    """A C struct whose fields are its annotations."""


def record(declared: type) -> Any:
    fields = list(declared.__annotations__.items())
    return type(declared.__name__, (Record,), {"_fields_": fields, "__doc__": declared.__doc__})


CacheLine: Any = c_int64 * 8


@record
class Signal:
    """A counter that can be waited on, with cache lines to itself."""

    before: CacheLine
    value: c_int64
    sleepers: c_int64
    after: CacheLine


@record
class Step:
    """The batch in hand, and how many tasks it makes."""

    token_ids: Int32Pointer
    positions: Int32Pointer
    token_rows: Int32Pointer
    piece_starts: Int32Pointer
    logit_tokens: Int32Pointer
    block_tables: Int32Pointer
    table_stride: c_int64
    pieces: c_int64
    run_starts: Int32Pointer  # A run is up to `run_tokens` tokens of one piece, which attend together.
    run_tokens: c_int64
    runs: c_int64
    delta: FloatPointer


@record
class Rows:
    count: c_int64
    groups: c_int64
    blocks: c_int64


@record
class Phase:
    """Tasks that may run at once. The function takes (argument, step, rows, first task, stop task, scratch)."""

    function: c_int64
    argument: c_int64
    rows: c_int64  # The address of a `Rows`.
    repeats: Int64Pointer  # There are `units * repeats[0]` tasks.
    units: c_int64
    uneven: c_int64  # Tasks differ in length, so they are claimed one at a time.


@record
class Team:
    step: c_int64
    threads: c_int64
    spin_ns: c_int64
    unclaimed: Signal  # Negative dismisses the helpers.
    phase: c_int64
    tasks: c_int64
    uneven: c_int64
    unfinished: Signal


@record
class Packed:
    panels: BytePointer
    panel_bytes: c_int64  # In each strand.
    panel_count: c_int64
    format: c_int64
    multiply: c_int64  # The address of this format's function in native/tiles.py.
    spacing: c_int64  # As that function takes it.
    part_inputs: c_int64  # So many inputs' weights stay in the cache while a block of rows passes.
    part_bytes: c_int64
    inputs: c_int64
    bias: FloatPointer
    bias_stride: c_int64  # 0 gives every panel the same zeros.


@record
class Product:
    matrix: Packed
    source: FloatPointer
    result: FloatPointer
    width: c_int64
    gated: c_int64


@record
class Lookup:
    matrix: Packed
    first_id: c_int64
    ids: c_int64
    residual: FloatPointer
    result: FloatPointer


@record
class Norm:
    weight: FloatPointer
    epsilon: c_double
    width: c_int64
    residual: FloatPointer
    result: FloatPointer
    logit_rows_only: c_int64


@record
class Attention:
    qkv: FloatPointer
    result: FloatPointer
    rope: FloatPointer
    query_norm: FloatPointer  # Null where the model has none, as is `key_norm`.
    key_norm: FloatPointer
    epsilon: c_double
    heads: c_int64
    kv_heads: c_int64
    head_dim: c_int64
    head_offset: c_int64
    queries_per_kv: c_int64
    window: c_int64
    cache: BytePointer  # This layer's part of block 0.
    block_bytes: c_int64
    page_bytes: c_int64  # A page is one KV head's part of a block in one layer.
    format: c_int64
    item_bytes: c_int64
    value_width: c_int64
    multiply_keys: c_int64
    multiply_values: c_int64


@record
class Choice:
    logits: FloatPointer
    vocab: c_int64
    sampled: c_int64  # 0 when every row is greedy.
    knobs: FloatPointer
    keys: Int64Pointer
    result: Int32Pointer


@record
class Exchange:
    rank: c_int64
    ranks: c_int64
    spin_ns: c_int64
    progress: Int64Pointer
    arrivals: c_int64  # The address of a `Signal` for each rank, which counts the collectives it has entered.
    slots: FloatPointer  # [2, ranks, slot_size]
    slot_size: c_int64
    vocab_starts: Int64Pointer  # [ranks + 1]


def address_of(array: Any) -> int:
    """Of a contiguous, writable array. Several times as quick as NumPy's own `ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array)) if array.size else 0


def field_address(owner: Any, name: str) -> int:
    offset: int = getattr(type(owner), name).offset
    return ctypes.addressof(owner) + offset


def weight_product(format: int) -> str:
    return f"multiply_weights_{format}"


def page_product(format: int, width: int) -> str:
    return f"multiply_page_{format}_{width}"
