"""Waiting for a counter to change, between threads or processes: spin for a while, then sleep on a futex.

Every atomic operation is sequentially consistent. So what was written before a change is seen by whoever sees the
change, on Arm too, and either the sleeper sees the new value or the waker sees the sleeper.
"""

import time
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.emit import BYTES, I32, I64, Emitter
from rankguard.kernels.cpu.native.language import Function, Struct, inlined, primitive
from rankguard.kernels.cpu.target import TARGET

FUTEX_CALL = 98 if TARGET.is_arm else 202
FUTEX_WAIT, FUTEX_WAKE, EVERYONE = 0, 1, 2**31 - 1
SPINS_PER_CLOCK_READ = 32


def _field(builder: Any, signal: Any, name: str = "value") -> Any:
    offset = getattr(structs.Signal, name).offset
    return builder.bitcast(builder.gep(builder.bitcast(signal, BYTES), [I64(offset)]), I64.as_pointer())


def _atomic(name: str) -> tuple[Function, Function]:
    """Functions that read a signal's field, and that add to it and return the new value."""

    def load(builder: Any, signal: Any) -> Any:
        return builder.load_atomic(_field(builder, signal, name), "seq_cst", 8)

    def increase(builder: Any, signal: Any, amount: Any) -> Any:
        return builder.add(builder.atomic_rmw("add", _field(builder, signal, name), amount, "seq_cst"), amount)

    return primitive(types.int64, None)(load), primitive(types.int64, None, types.int64)(increase)


read, add = _atomic("value")
_sleepers, _add_sleepers = _atomic("sleepers")


@primitive(types.boolean, None, types.int64, types.int64)
def replace(builder: Any, signal: Any, old: Any, new: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(_field(builder, signal), old, new, "seq_cst", "seq_cst"), 1)


@primitive(types.void, None, types.int64, types.int64)
def _futex(builder: Any, signal: Any, operation: Any, value: Any) -> None:
    """The futex system call, on the low 32 bits of the signal's value."""
    syscall = cgutils.get_or_insert_function(builder.module, ir.FunctionType(I64, [I64], var_arg=True), "syscall")
    builder.call(syscall, [I64(FUTEX_CALL), _field(builder, signal), operation, value, I64(0)])


_pause = primitive(types.void)(lambda builder: Emitter(builder).pause())


@primitive(types.int64)
def now_ns(builder: Any) -> Any:
    moment = cgutils.alloca_once(builder, ir.ArrayType(I64, 2))
    Emitter(builder).call("clock_gettime", I32, I32(time.CLOCK_MONOTONIC), moment)
    seconds, nanoseconds = cgutils.unpack_tuple(builder, builder.load(moment), 2)
    return builder.add(builder.mul(seconds, I64(10**9)), nanoseconds)


@inlined
def wake(signal: Struct) -> None:
    if _sleepers(signal):
        _futex(signal, FUTEX_WAKE, EVERYONE)


@inlined
def wait_while(signal: Struct, value: int, spin_ns: int) -> None:
    deadline = now_ns() + spin_ns
    while now_ns() < deadline:
        for _ in range(SPINS_PER_CLOCK_READ):
            if read(signal) != value:
                return
            _pause()
    _add_sleepers(signal, 1)
    while read(signal) == value:
        _futex(signal, FUTEX_WAIT, value)
    _add_sleepers(signal, -1)
