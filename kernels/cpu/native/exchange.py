"""Collectives through shared memory. Each rank writes its part to its own buffer, waits for the others, and reads all.

Collectives alternate between two sets of buffers. A rank reuses a set only after every rank has entered the collective
in between, and so has finished reading it. Sizes are never taken from a peer, so one that is out of step does no harm.
"""

import ctypes
import math
from typing import Any

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native import signals
from rankguard.kernels.cpu.native.language import Pointer, Struct, exported, inlined, phase, view_as
from rankguard.kernels.ops import COMPUTED_NS, FIRST_BAD_TICK, TICKS, WAITED_NS

SIGNAL_BYTES = ctypes.sizeof(structs.Signal)
SUM_IN_CACHE = 2048

as_exchange, as_signal = view_as(structs.Exchange), view_as(structs.Signal)


@phase(structs.Reduction)
def all_reduce_rows(reduction: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """One task."""
    all_reduce(as_exchange(step.exchange), reduction.values, rows.count, reduction.width)


@exported(structs.Exchange, structs.FloatPointer, structs.Int, structs.Int, structs.FloatPointer)
def gather_columns(exchange: Struct, values: Pointer, rows: int, width: int, result: Pointer) -> None:
    began = _enter(exchange, values, rows, width)
    if exchange.ranks > 1:
        buffers, starts = _meet(exchange, values, rows * width), exchange.vocab_starts
        for rank in range(exchange.ranks):
            part, columns = buffers + rank * exchange.buffer_size, starts[rank + 1] - starts[rank]
            for row in range(rows):
                _copy(part + row * columns, columns, result + (row * starts[exchange.ranks] + starts[rank]))
    _leave(exchange, began)
    exchange.left_at = 0


@inlined
@exported(structs.Exchange, structs.FloatPointer, structs.Int, structs.Int)
def all_reduce(exchange: Struct, values: Pointer, rows: int, width: int) -> None:
    """Sums in place. Every rank adds the parts in the order of the ranks."""
    began, size = _enter(exchange, values, rows, width), rows * width
    if exchange.ranks > 1:
        buffers = _meet(exchange, values, size)
        for start in range(0, size, SUM_IN_CACHE):
            count, total = min(SUM_IN_CACHE, size - start), values + start
            _copy(buffers + start, count, total)
            for rank in range(1, exchange.ranks):
                part = buffers + (rank * exchange.buffer_size + start)
                for index in range(count):
                    total[index] += part[index]
    _leave(exchange, began)


@inlined
def _copy(source: Pointer, count: int, result: Pointer) -> None:
    for index in range(count):
        result[index] = source[index]


@inlined
def _enter(exchange: Struct, values: Pointer, rows: int, width: int) -> Any:
    progress = exchange.progress
    progress[TICKS] += 1
    for row in range(rows):
        if not progress[FIRST_BAD_TICK] and not math.isfinite(values[row * width]):
            progress[FIRST_BAD_TICK] = progress[TICKS]
    now = signals.now_ns()
    if exchange.left_at:
        progress[COMPUTED_NS] += now - exchange.left_at
    return now


@inlined
def _leave(exchange: Struct, began: int) -> None:
    exchange.left_at = signals.now_ns()
    exchange.progress[WAITED_NS] += exchange.left_at - began
    exchange.progress[TICKS] += 1


@inlined
def _meet(exchange: Struct, values: Pointer, size: int) -> Pointer:
    """Publishes this rank's part, waits for the peers, and returns the set of buffers that holds every rank's part."""
    own = as_signal(exchange.arrivals + exchange.rank * SIGNAL_BYTES)
    before = signals.read(own)
    buffers = exchange.buffers + before % 2 * exchange.ranks * exchange.buffer_size
    _copy(values, size, buffers + exchange.rank * exchange.buffer_size)
    signals.add(own, 1)
    signals.wake(own)
    for rank in range(exchange.ranks):
        peer = as_signal(exchange.arrivals + rank * SIGNAL_BYTES)
        if signals.read(peer) == before:
            signals.wait_while(peer, before, exchange.spin_ns)
    return buffers
