"""The one matrix product that weights, keys and values all go through, written as LLVM IR for each way to store them.

    result[rows, width] = start[rows, width] + source[rows, depth] @ panel[depth, width]

A tile keeps some rows' sums in registers while it walks the panel. Every sum adds its terms in the order of the inputs,
so a row gets the same bits from a tile of any shape.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.emit import BYTES, CACHE_LINE, F32, FLOATS, I8, I16, I32, I64, Emitter
from rankguard.kernels.cpu.structs import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FP8,
    FP8_BLOCKS,
    HALF_PANEL,
    INT4,
    INT8,
    NVFP4,
    PANEL,
    STRANDS,
    TRAILER_BYTES,
)
from rankguard.kernels.cpu.target import TARGET

UNROLL = STRANDS
BITS = {FLOAT32: 32, FLOAT16: 16, BFLOAT16: 16, INT8: 8, INT4: 4, FP8: 8, FP8_BLOCKS: 8, NVFP4: 4}
PARAMETERS = {
    "source": FLOATS,
    "source_stride": I64,
    "rows": I64,
    "panel": BYTES,
    "depth": I64,
    "spacing": I64,  # The bytes between strands, or the inputs in a group.
    "start": FLOATS,
    "start_stride": I64,
    "result": FLOATS,
    "result_stride": I64,
    "upcoming": BYTES,  # A panel like this one is prefetched from here, evenly over the call.
}
SIGNATURE = ir.FunctionType(ir.VoidType(), list(PARAMETERS.values()))

Sums = dict[tuple[int, int], Any]  # A vector variable for each (row, first column).
Product = tuple[str, type["Tile"], int, int]  # Its name, tile, format and width.


def portable_products() -> Iterator[Product]:
    in_groups = {INT4: QuantizedTile, FP8_BLOCKS: ScaledTile, NVFP4: ScaledTile}
    for format in (FLOAT32, FLOAT16, BFLOAT16, INT8, FP8, *in_groups):
        yield structs.weight_product(format), in_groups.get(format, StrandedTile), format, PANEL
    for format, width in product(structs.FORMATS.values(), (PANEL, HALF_PANEL)):
        yield structs.page_product(format, width), Tile, format, width


class Multiply(Emitter):
    """Emits one function, which covers its rows and columns with tiles."""

    def __init__(self, module: Any, name: str, tile: type["Tile"], format: int, width: int) -> None:
        function = ir.Function(module, SIGNATURE, name)
        super().__init__(ir.IRBuilder(function.append_basic_block()), min(TARGET.lanes, width // 2))
        self.given = dict(zip(PARAMETERS, function.args, strict=True))
        self.tile, self.format, self.half, self.line_bytes = tile, format, width // 2, width * BITS[format] // 8
        self.upcoming = self.variable(self.given["upcoming"])
        self.bands = self.b.udiv(self.b.add(self.given["rows"], I64(tile.tallest - 1)), I64(tile.tallest))
        self.entry = self.b.block

    def define(self) -> None:
        b, rows, tallest = self.b, self.given["rows"], self.tile.tallest
        left = b.urem(rows, I64(tallest))
        whole = b.sub(rows, left)
        with self.loop(I64(0), whole, tallest) as first_row:
            self.band(first_row, tallest)
        for height in range(1, tallest):
            with b.if_then(b.icmp_signed("==", left, I64(height))):
                self.band(whole, height)
        b.ret_void()

    def band(self, first_row: Any, height: int) -> None:
        """Covers the panel's width with the widest tiles that fit the registers."""
        pairs = self.half // self.lanes
        while pairs > 1 and 2 * pairs * height + min(height, 2 * pairs) + 2 > TARGET.registers:
            pairs //= 2
        with self.loop(I64(0), I64(self.half), pairs * self.lanes) as first_column:
            self.tile(self, first_row, height, first_column, pairs).emit()

    def prefetch_share(self, size: int, offsets: list[Any]) -> None:
        """Prefetches this band's share of the next `size` bytes at each offset from the upcoming panel."""
        address = self.b.load(self.upcoming)
        for offset, start in product(offsets, range(0, size, CACHE_LINE)):
            self.prefetch(self.b.gep(address, [self.b.add(offset, self.share_of(start))]))
        self.b.store(self.b.gep(address, [self.share_of(size)]), self.upcoming)

    def share_of(self, size: int) -> Any:
        with self.b.goto_block(self.entry):
            return self.b.udiv(self.b.add(self.bands, I64(size - 1)), self.bands)


class Tile:
    """For a panel whose lines, one for each input, follow one another.

    Columns come in pairs of vectors, half a panel apart, because the narrow formats store them in the same words.
    """

    tallest = 8 if TARGET.lanes == 16 else 6

    def __init__(self, owner: Multiply, first_row: Any, height: int, first_column: Any, pairs: int) -> None:
        self.e, self.b, self.given = owner, owner.b, owner.given
        self.first_row, self.first_column, self.rows = first_row, first_column, range(height)
        self.lows = [pair * owner.lanes for pair in range(pairs)]
        self.columns = [low + offset for low in self.lows for offset in (0, owner.half)]
        self.sources = [self.row_of("source", row) for row in self.rows]
        self.bytes_per_input = len(self.columns) * owner.lanes * BITS[owner.format] // 8

    def emit(self) -> None:
        e = self.e
        sums = {key: e.variable(e.load(self.cell("start", *key))) for key in product(self.rows, self.columns)}
        self.walk(sums)
        for key, total in sums.items():
            e.store(self.cell("result", *key), self.b.load(total))

    def walk(self, sums: Sums) -> None:
        e, b, depth = self.e, self.b, self.given["depth"]
        rounds = b.udiv(depth, I64(UNROLL))
        with e.loop(I64(0), rounds, 1) as index:
            self.prefetch_round()
            for step in range(UNROLL):
                self.add_input(sums, self.line(index, I64(step)), b.mul(index, I64(UNROLL)), I64(step))
        with e.loop(I64(0), b.urem(depth, I64(UNROLL)), 1) as last_step:
            self.add_input(sums, self.line(rounds, last_step), b.mul(rounds, I64(UNROLL)), last_step)

    def line(self, index: Any, step: Any) -> Any:
        """The weights of input `index * UNROLL + step`."""
        b, size = self.b, self.e.line_bytes
        return b.gep(b.gep(self.given["panel"], [b.mul(index, I64(UNROLL * size))]), [b.mul(step, I64(size))])

    def prefetch_round(self) -> None:
        self.e.prefetch_share(UNROLL * self.bytes_per_input, [I64(0)])

    def row_of(self, name: str, row: int) -> Any:
        offset = self.b.mul(self.b.add(self.first_row, I64(row)), self.given[f"{name}_stride"])
        return self.b.gep(self.given[name], [offset])

    def cell(self, name: str, row: int, column: int) -> Any:
        return self.b.gep(self.row_of(name, row), [self.b.add(self.first_column, I64(column))])

    def add_input(self, sums: Sums, line: Any, first_input: Any, step: Any) -> None:
        e, b = self.e, self.b
        weights = [vector for low in self.lows for vector in self.read_pair(line, low)]
        for row, source in enumerate(self.sources):
            value = e.spread(b.load(b.gep(b.gep(source, [first_input]), [step])))
            for column, weight in zip(self.columns, weights, strict=True):
                b.store(e.pin(e.fma(value, weight, b.load(sums[row, column]))), sums[row, column])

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
        if e.format in (FP8, FP8_BLOCKS):
            return [self.read_e4m3(line, column) for column in columns]
        if e.format == NVFP4:
            both = b.sext(self.read(line, I8, low), ir.VectorType(I16, e.lanes))
            lows = b.ashr(b.shl(both, e.spread(I16(12))), e.spread(I16(3)))
            return [self.as_float16(bits, 0x8E00) for bits in (lows, b.shl(both, e.spread(I16(5))))]
        return [self.read(line, F32, column) for column in columns]

    def read_e4m3(self, line: Any, column: int) -> Any:
        codes = self.b.sext(self.read(line, I8, column), ir.VectorType(I16, self.e.lanes))
        return self.as_float16(self.b.shl(codes, self.e.spread(I16(7))), 0xBF80)

    def as_float16(self, bits: Any, mask: int) -> Any:
        """A small float's fields, at the places of a float16's. Subnormals come out right too."""
        e, b = self.e, self.b
        return b.fpext(b.bitcast(b.and_(bits, e.spread(I16(mask))), ir.VectorType(ir.HalfType(), e.lanes)), e.floats)


class StrandedTile(Tile):
    """For weights without groups. Their lines lie in strands, since a core reads several streams faster than one."""

    def line(self, index: Any, step: Any) -> Any:
        b = self.b
        first = b.gep(self.given["panel"], [b.mul(index, I64(self.e.line_bytes))])
        return b.gep(first, [b.mul(step, self.given["spacing"])])

    def prefetch_round(self) -> None:
        strands = [self.b.mul(I64(strand), self.given["spacing"]) for strand in range(STRANDS)]
        self.e.prefetch_share(self.bytes_per_input, strands)


class ScaledTile(Tile):
    """For groups of small floats: lines of codes, and then their scales, which multiply each weight as it is read."""

    tallest = Tile.tallest if TARGET.registers == 32 else 4  # The scales need registers too.

    def walk(self, sums: Sums) -> None:
        e, b, size = self.e, self.b, self.given["spacing"]
        code_bytes, trailer_bytes = b.mul(size, I64(e.line_bytes)), TRAILER_BYTES[e.format]
        with e.loop(I64(0), b.udiv(self.given["depth"], size), 1) as group:
            codes = b.gep(self.given["panel"], [b.mul(group, b.add(code_bytes, I64(trailer_bytes)))])
            self.scales = {column: self.read_scale(b.gep(codes, [code_bytes]), column) for column in self.columns}
            e.prefetch_share(trailer_bytes * len(self.columns) * e.lanes // PANEL, [I64(0)])
            with e.loop(I64(0), size, UNROLL) as done:
                self.prefetch_round()
                for step in range(UNROLL):
                    line = b.gep(b.gep(codes, [b.mul(done, I64(e.line_bytes))]), [I64(step * e.line_bytes)])
                    self.add_input(sums, line, b.add(b.mul(group, size), done), I64(step))

    def read_scale(self, trailer: Any, column: int) -> Any:
        e, b = self.e, self.b
        if e.format == NVFP4:
            return self.read_e4m3(trailer, column)
        return e.spread(b.load(b.gep(b.bitcast(trailer, FLOATS), [I64(column // e.half)])))

    def read_pair(self, line: Any, low: int) -> list[Any]:
        pair = zip(super().read_pair(line, low), (low, low + self.e.half), strict=True)
        return [self.b.fmul(weights, self.scales[column]) for weights, column in pair]


class Group(NamedTuple):
    codes: Any
    first_input: Any
    sums: Sums  # Of inputs times raw codes.
    input_sums: list[Any]


class QuantizedTile(Tile):
    """For 4-bit groups: lines of codes, a pair of columns in each byte, then float16 scales and uint8 zeros.

    The inner loop sums inputs times low codes, and inputs times whole bytes. The high codes' sums, the zeros and the
    scales are all worked out from those, once for the group.
    """

    tallest = Tile.tallest if TARGET.registers == 32 else 4  # Unpacking needs registers too.

    def emit(self) -> None:
        e, b, size = self.e, self.b, self.given["spacing"]
        for key in product(self.rows, self.columns):
            e.store(self.cell("result", *key), e.load(self.cell("start", *key)))
        groups, paired = b.udiv(self.given["depth"], size), I64(0)
        if len(self.rows) == 1:  # One row's sums are too few to hide the adder's latency, so two groups go together.
            paired = b.and_(groups, I64(-2))
            with e.loop(I64(0), paired, 2) as index:
                self.add_groups([index, b.add(index, I64(1))])
        with e.loop(paired, groups, 1) as index:
            self.add_groups([index])

    def add_groups(self, indices: list[Any]) -> None:
        e, b, size = self.e, self.b, self.given["spacing"]
        code_bytes, trailer_bytes = b.mul(size, I64(e.line_bytes)), TRAILER_BYTES[INT4]
        groups = [
            Group(
                b.gep(self.given["panel"], [b.mul(index, b.add(code_bytes, I64(trailer_bytes)))]),
                b.mul(index, size),
                {key: e.variable(e.spread(F32(0))) for key in product(self.rows, self.columns)},
                self.sum_inputs(b.mul(index, size)),
            )
            for index in indices
        ]
        with e.loop(I64(0), size, UNROLL) as done:
            e.prefetch_share(len(groups) * UNROLL * self.bytes_per_input, [I64(0)])
            for step, group in product(range(UNROLL), groups):
                line = b.gep(b.gep(group.codes, [b.mul(done, I64(e.line_bytes))]), [I64(step * e.line_bytes)])
                self.add_input(group.sums, line, b.add(group.first_input, done), I64(step))
        for group in groups:
            e.prefetch_share(3 * len(self.columns) * e.lanes, [I64(0)])
            self.scale_and_add(group, b.gep(group.codes, [code_bytes]))

    def read_pair(self, line: Any, low: int) -> list[Any]:
        e, b = self.e, self.b
        both = e.pin(b.zext(self.read(line, I8, low), e.words))
        return [b.sitofp(codes, e.floats) for codes in (b.and_(both, e.spread(I32(15))), both)]

    def sum_inputs(self, first_input: Any) -> list[Any]:
        e, b = self.e, self.b
        totals = [e.variable(e.spread(F32(0))) for _ in self.rows]
        with e.loop(first_input, b.add(first_input, self.given["spacing"]), e.lanes) as index:
            for total, source in zip(totals, self.sources, strict=True):
                b.store(b.fadd(b.load(total), e.load(b.gep(source, [index]))), total)
        return [e.fold(b.load(total), b.fadd) for total in totals]

    def scale_and_add(self, group: Group, scales: Any) -> None:
        e, b = self.e, self.b
        zeros = b.gep(scales, [I64(2 * 2 * e.half)])
        for column in self.columns:
            zero = b.uitofp(self.read(zeros, I8, column), e.floats)
            scale = b.fpext(self.read(scales, ir.HalfType(), column), e.floats)
            for row in self.rows:
                total = b.load(group.sums[row, column])
                if column >= e.half:
                    total = b.fmul(b.fsub(total, b.load(group.sums[row, column - e.half])), e.spread(F32(1 / 16)))
                total = e.fma(b.fneg(zero), group.input_sums[row], total)
                cell = self.cell("result", row, column)
                e.store(cell, e.fma(total, scale, e.load(cell)))
