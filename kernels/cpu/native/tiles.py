"""The one matrix product that weights, keys and values all go through, written as LLVM IR for each storage format.

    result[rows, width] = start[rows, width] + source[rows, depth] @ panel[depth, width]

A tile keeps some rows' sums in registers while it walks the panel. Every sum adds its terms in the order of the inputs,
so a row gets the same bits from a tile of any shape.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from rankguard.kernels.cpu.native.emit import BYTES, F32, FLOATS, I8, I32, I64, Emitter
from rankguard.kernels.cpu.structs import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8
from rankguard.kernels.cpu.target import TARGET

TALLEST = 8 if TARGET.lanes == 16 else 6
UNROLL = 4
CACHE_LINE = 64
BITS = {FLOAT32: 32, FLOAT16: 16, BFLOAT16: 16, INT8: 8, INT4: 4}
PARAMETERS = {
    "source": FLOATS,
    "source_stride": I64,
    "rows": I64,
    "panel": BYTES,
    "depth": I64,
    "group_size": I64,
    "start": FLOATS,
    "start_stride": I64,
    "result": FLOATS,
    "result_stride": I64,
    "upcoming": BYTES,  # As many bytes as the panel has are prefetched from here, evenly over the call.
}
SIGNATURE = ir.FunctionType(ir.VoidType(), list(PARAMETERS.values()))

Sums = dict[tuple[int, int], Any]  # A vector variable for each (row, first column).


class Multiply(Emitter):
    def __init__(self, module: Any, name: str, format: int, width: int) -> None:
        function = ir.Function(module, SIGNATURE, name)
        super().__init__(ir.IRBuilder(function.append_basic_block()), min(TARGET.lanes, width // 2))
        self.given = dict(zip(PARAMETERS, function.args, strict=True))
        self.format, self.half, self.line_bytes = format, width // 2, width * BITS[format] // 8
        self.upcoming = self.variable(self.given["upcoming"])
        tiles = self.b.udiv(self.b.add(self.given["rows"], I64(TALLEST - 1)), I64(TALLEST))
        self.pace = self.b.udiv(self.b.add(tiles, I64(CACHE_LINE - 1)), tiles)

    def define(self) -> None:
        b, rows = self.b, self.given["rows"]
        left = b.urem(rows, I64(TALLEST))
        whole = b.sub(rows, left)
        with self.loop(I64(0), whole, TALLEST) as first_row:
            self.band(first_row, TALLEST)
        for height in range(1, TALLEST):
            with b.if_then(b.icmp_signed("==", left, I64(height))):
                self.band(whole, height)
        b.ret_void()

    def band(self, first_row: Any, height: int) -> None:
        """Covers the panel's width with the widest tiles that fit the registers."""
        pairs = self.half // self.lanes
        while pairs > 1 and 2 * pairs * height + min(height, 2 * pairs) + 2 > TARGET.registers:
            pairs //= 2
        with self.loop(I64(0), I64(self.half), pairs * self.lanes) as first_column:
            tile = QuantizedTile if self.format == INT4 else Tile
            tile(self, first_row, height, first_column, pairs).emit()

    @contextmanager
    def loop(self, start: Any, stop: Any, step: int) -> Iterator[Any]:
        with cgutils.for_range_slice(self.b, start, stop, I64(step)) as (index, _):
            yield index

    def prefetch_upcoming(self, lines: int) -> None:
        address = self.b.load(self.upcoming)
        for _ in range(lines):
            self.prefetch(address)
            address = self.b.gep(address, [self.pace])
        self.b.store(address, self.upcoming)


class Tile:
    """Columns come in pairs of vectors, half a panel apart, because the narrow formats store them in the same words."""

    def __init__(self, owner: Multiply, first_row: Any, height: int, first_column: Any, pairs: int) -> None:
        self.e, self.b, self.given = owner, owner.b, owner.given
        self.first_row, self.first_column, self.rows = first_row, first_column, range(height)
        self.lows = [pair * owner.lanes for pair in range(pairs)]
        self.columns = [low + offset for low in self.lows for offset in (0, owner.half)]
        self.sources = [self.row_of("source", row) for row in self.rows]

    def emit(self) -> None:
        sums = {key: self.e.variable(self.e.load(self.cell("start", *key))) for key in product(self.rows, self.columns)}
        depth = self.given["depth"]
        unrolled = self.b.and_(depth, I64(-UNROLL))
        with self.e.loop(I64(0), unrolled, UNROLL) as index:
            self.add_inputs(sums, self.given["panel"], index, index, UNROLL)
        with self.e.loop(unrolled, depth, 1) as index:
            self.add_inputs(sums, self.given["panel"], index, index, 1)
        for key, total in sums.items():
            self.e.store(self.cell("result", *key), self.b.load(total))

    def row_of(self, name: str, row: int) -> Any:
        offset = self.b.mul(self.b.add(self.first_row, I64(row)), self.given[f"{name}_stride"])
        return self.b.gep(self.given[name], [offset])

    def cell(self, name: str, row: int, column: int) -> Any:
        return self.b.gep(self.row_of(name, row), [self.b.add(self.first_column, I64(column))])

    def add_inputs(self, sums: Sums, lines: Any, first_line: Any, first_input: Any, count: int) -> None:
        e, b = self.e, self.b
        bytes_read = count * len(self.columns) * e.lanes * BITS[e.format] // 8
        e.prefetch_upcoming(-(-bytes_read // CACHE_LINE))
        lines = b.gep(lines, [b.mul(first_line, I64(e.line_bytes))])
        for step in range(count):
            line = b.gep(lines, [I64(step * e.line_bytes)])
            weights = [vector for low in self.lows for vector in self.read_pair(line, low)]
            for row, source in enumerate(self.sources):
                value = e.spread(b.load(b.gep(b.gep(source, [first_input]), [I64(step)])))
                for column, weight in zip(self.columns, weights, strict=True):
                    b.store(e.fma(value, weight, b.load(sums[row, column])), sums[row, column])

    def read(self, line: Any, item: Any, column: int) -> Any:
        items = self.b.bitcast(line, item.as_pointer())
        return self.e.load(self.b.gep(self.b.gep(items, [self.first_column]), [I64(column)]))

    def read_pair(self, line: Any, low: int) -> list[Any]:
        e, b = self.e, self.b
        if e.format == BFLOAT16:
            words = self.read(line, I32, low)
            halves = b.shl(words, e.spread(I32(16))), b.and_(words, e.spread(I32(-0x10000)))
            return [b.bitcast(half, e.floats) for half in halves]
        columns = low, low + e.half
        if e.format == FLOAT16:
            return [b.fpext(self.read(line, ir.HalfType(), column), e.floats) for column in columns]
        if e.format == INT8:
            return [b.sitofp(self.read(line, I8, column), e.floats) for column in columns]
        return [self.read(line, F32, column) for column in columns]


class QuantizedTile(Tile):
    """A group is float16 scales, uint8 zeros, then a line of bytes for each input, two codes in a byte.

    The inner loop sums inputs times raw codes. Scales and zeros are applied once for the group.
    """

    def emit(self) -> None:
        e, b, size = self.e, self.b, self.given["group_size"]
        for key in product(self.rows, self.columns):
            e.store(self.cell("result", *key), e.load(self.cell("start", *key)))
        header_bytes = 3 * 2 * e.half
        group_bytes = b.add(b.mul(size, I64(e.line_bytes)), I64(header_bytes))
        with e.loop(I64(0), b.udiv(self.given["depth"], size), 1) as index:
            group, first_input = b.gep(self.given["panel"], [b.mul(index, group_bytes)]), b.mul(index, size)
            sums = {key: e.variable(e.spread(F32(0))) for key in product(self.rows, self.columns)}
            e.prefetch_upcoming(1)
            with e.loop(I64(0), size, 2 * UNROLL) as line:
                self.add_inputs(sums, b.gep(group, [I64(header_bytes)]), line, b.add(first_input, line), 2 * UNROLL)
            self.add_group(sums, group, self.sum_inputs(first_input))

    def read_pair(self, line: Any, low: int) -> list[Any]:
        """The low code and the whole byte. `add_group` takes one sum from the other, which saves a shift here."""
        both = self.b.zext(self.read(line, I8, low), self.e.words)
        return [self.b.sitofp(codes, self.e.floats) for codes in (self.b.and_(both, self.e.spread(I32(15))), both)]

    def sum_inputs(self, first_input: Any) -> list[Any]:
        e, b = self.e, self.b
        totals = [e.variable(e.spread(F32(0))) for _ in self.rows]
        with e.loop(first_input, b.add(first_input, self.given["group_size"]), e.lanes) as index:
            for total, source in zip(totals, self.sources, strict=True):
                b.store(b.fadd(b.load(total), e.load(b.gep(source, [index]))), total)
        return [e.fold(b.load(total), b.fadd) for total in totals]

    def add_group(self, sums: Sums, group: Any, input_sums: list[Any]) -> None:
        e, b = self.e, self.b
        zeros = b.gep(group, [I64(2 * 2 * e.half)])
        for row, column in sums:
            total = b.load(sums[row, column])
            if column >= e.half:
                total = b.fmul(b.fsub(total, b.load(sums[row, column - e.half])), e.spread(F32(1 / 16)))
            zero = b.uitofp(self.read(zeros, I8, column), e.floats)
            scale = b.fpext(self.read(group, ir.HalfType(), column), e.floats)
            cell = self.cell("result", row, column)
            e.store(cell, e.fma(e.fma(b.fneg(zero), input_sums[row], total), scale, e.load(cell)))
