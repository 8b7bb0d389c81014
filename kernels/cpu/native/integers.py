"""The matmuls of 8-bit and 4-bit integer weights. A line holds two inputs' codes, side by side for each column.

x86 multiplies two pairs of 16-bit integers in the time of one float. So there, in a 16-bit model, a matmul's source
goes through `round_to_integers` first. Otherwise the codes are widened to floats.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

from llvmlite import ir

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.emit import I8, I16, I32, I64, Emitter
from rankguard.kernels.cpu.native.tiles import BlockTile, DoubleTile, Group, Matmul, StrandedTile, Sums
from rankguard.kernels.cpu.structs import INT4, INT8, PANEL
from rankguard.kernels.cpu.target import TARGET


def matmuls() -> Iterator[Matmul]:
    for format, tile, rounded in ((INT8, Int8Tile, RoundedInt8Tile), (INT4, Int4Tile, RoundedInt4Tile)):
        yield structs.weight_matmul(format), tile, format, PANEL
        if TARGET.integer_dot:
            yield structs.weight_matmul(format, paired=True), rounded, format, PANEL


def dot_integers(e: Emitter, sums: Any, left: Any, right: Any) -> Any:
    """LLVM makes one instruction of this on a chip with VNNI."""
    halves = [e.b.bitcast(each, ir.VectorType(I16, 2 * e.lanes)) for each in (left, right)]
    return e.b.add(sums, e.call(TARGET.integer_dot, e.words, *halves))


class IntegerTile(DoubleTile):
    """A tile whose 32-bit words each hold two 16-bit codes."""

    def zero_sums(self) -> Sums:
        zero = (self.e.words if self.dot else self.e.floats)(None)
        return {key: self.e.variable(zero) for key in product(self.rows, self.columns)}

    def widen(self, words: Any, upper: bool) -> Any:
        e, b = self.e, self.b
        words, half = b.bitcast(words, e.words), e.spread(I32(16))
        return b.sitofp(b.ashr(words if upper else b.shl(words, half), half), e.floats)

    def rounded_dot(self, pair: Any, codes: Any, sums: Any) -> Any:
        return dot_integers(self.e, sums, codes, pair)

    def read_bytes(self, line: Any, column: int) -> Any:
        return self.b.bitcast(self.read(line, I16, column), ir.VectorType(I8, 2 * self.e.lanes))

    def as_floats(self, total: Any, row: int) -> Any:
        if not self.dot:
            return total
        e, b = self.e, self.b
        # Odd words hold the row's scale.
        odd_word = b.select(b.icmp_signed(">", self.given["depth"], I64(1)), I64(1), I64(-1))
        return b.fmul(b.sitofp(total, e.floats), e.spread(b.load(b.gep(self.sources[row], [odd_word]))))

    @property
    def codes(self) -> Any:
        return ir.VectorType(I16, 2 * self.e.lanes)


class Int8Tile(IntegerTile, StrandedTile):
    """Sums fit 32 bits for up to `INT8_DEPTH` inputs."""

    def emit(self) -> None:
        e, b = self.e, self.b
        self.walk(sums := self.zero_sums())
        for row, column in sums:
            total = self.as_floats(b.load(sums[row, column]), row)
            e.store(self.cell("result", row, column), b.fadd(total, e.load(self.cell("start", row, column))))

    def read_pair(self, line: Any, low: int) -> list[Any]:
        return [self.b.sext(self.read_bytes(line, column), self.codes) for column in (low, low + self.e.half)]


class Int4Tile(IntegerTile, BlockTile):
    """Two columns, half a panel apart, share each byte. A trailer is float16 scales, and then uint8 zeros."""

    def add_group(self, sums: Sums, group: Group) -> None:
        self.zeros = {column: self.read_zeros(group.trailer, column) for column in self.columns}
        super().add_group(sums, group)

    def read_scale(self, trailer: Any, column: int) -> Any:
        return self.b.fpext(self.read(trailer, ir.HalfType(), column), self.e.floats)

    def read_zeros(self, trailer: Any, column: int) -> Any:
        e, b = self.e, self.b
        zeros = b.zext(self.read(b.gep(trailer, [I64(2 * PANEL)]), I8, column), e.words)
        return b.bitcast(b.or_(zeros, b.shl(zeros, e.spread(I32(16)))), self.codes)

    def read_pair(self, line: Any, low: int) -> list[Any]:
        b = self.b
        both = self.e.pin(b.zext(self.read_bytes(line, low), self.codes))
        lows, highs = b.and_(both, self.codes(15)), b.lshr(both, self.codes(4))
        return [b.sub(lows, self.zeros[low]), b.sub(highs, self.zeros[low + self.e.half])]


class RoundedInt8Tile(Int8Tile):
    dot = IntegerTile.rounded_dot


class RoundedInt4Tile(Int4Tile):
    dot = IntegerTile.rounded_dot
