"""The product of bfloat16 weights for AVX-512 BF16, whose vdpbf16ps multiplies two inputs at once.

It reads the same panels as the float32 arithmetic, and pairs two lines in registers, which costs what widening does.
"""

from typing import Any

from llvmlite import ir

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.emit import I32, I64, Emitter
from rankguard.kernels.cpu.native.formats import round_row
from rankguard.kernels.cpu.native.language import Pointer, Struct, phase
from rankguard.kernels.cpu.native.tiles import UNROLL, StrandedTile, Sums
from rankguard.kernels.cpu.structs import ROW_GROUP


class BFloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


PAIRS = ir.VectorType(BFloatType(), 32)


def dot_pairs(e: Emitter, sums: Any, left: Any, right: Any) -> Any:
    """Adds to each sum the products of two words' high halves and of their low halves."""
    return e.call("llvm.x86.avx512bf16.dpbf16ps.512", e.floats, sums, *(e.b.bitcast(v, PAIRS) for v in (left, right)))


class PairedTile(StrandedTile):
    """Its source has been through `round_to_pairs`."""

    def walk(self, sums: Sums) -> None:
        b, depth = self.b, self.given["depth"]
        rounds, left = b.udiv(depth, I64(UNROLL)), b.urem(depth, I64(UNROLL))
        with self.e.loop(I64(0), rounds, 1) as index:
            self.prefetch_round()
            for step in range(0, UNROLL, 2):
                self.add_pair(sums, index, I64(step))
        paired = b.and_(left, I64(-2))
        with self.e.loop(I64(0), paired, 2) as last_step:
            self.add_pair(sums, rounds, last_step)
        with b.if_then(b.icmp_signed("!=", paired, left)):
            self.add_pair(sums, rounds, paired, alone=True)

    def add_pair(self, sums: Sums, index: Any, step: Any, alone: bool = False) -> None:
        e, b, weights = self.e, self.b, []
        shift, low_bits, high_bits = (e.spread(I32(value)) for value in (16, 0xFFFF, -0x10000))
        for low in self.lows:
            even = self.read(self.line(index, step), I32, low)
            odd = e.spread(I32(0)) if alone else self.read(self.line(index, b.add(step, I64(1))), I32, low)
            weights += [
                b.or_(b.and_(even, low_bits), b.shl(odd, shift)),
                b.or_(b.lshr(even, shift), b.and_(odd, high_bits)),
            ]
        for row, source in enumerate(self.sources):
            pair = e.spread(b.bitcast(b.load(b.gep(b.gep(source, [b.mul(index, I64(UNROLL))]), [step])), I32))
            for column, weight in zip(self.columns, weights, strict=True):
                b.store(e.pin(dot_pairs(e, b.load(sums[row, column]), pair, weight)), sums[row, column])


@phase(structs.Product)
def round_to_pairs(product: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is a group of a product's source rows."""
    width = product.matrix.inputs
    for row in range(first * ROW_GROUP, min(stop * ROW_GROUP, rows.count)):
        round_row(product.source + row * width, width)
