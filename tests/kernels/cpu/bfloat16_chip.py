"""Stands in for a chip with AVX-512 BF16. It is a program because the target is fixed on import.

check           the check, with that chip's tile shapes in this chip's instructions
assembly CPU..  prints each chip's own assembly for the tile
"""

import sys
from dataclasses import replace

from rankguard.kernels.cpu import target


def emulated_dot_pairs(e, sums, left, right):
    """Intel's VDPBF16PS: a fused multiply-add of the high halves, then of the low, with denormals taken for zero."""
    b, word = e.b, e.words.element

    def flushed(bits):
        denormal = b.icmp_unsigned("==", b.and_(bits, e.spread(word(0x7F800000))), e.spread(word(0)))
        return b.select(denormal, b.and_(bits, e.spread(word(-(2**31)))), bits)

    total, right = flushed(b.bitcast(sums, e.words)), b.bitcast(right, e.words)
    for widen in (lambda bits: b.and_(bits, e.spread(word(-0x10000))), lambda bits: b.shl(bits, e.spread(word(16)))):
        terms = (b.bitcast(bits, e.floats) for bits in (flushed(widen(left)), flushed(widen(right)), total))
        total = flushed(b.bitcast(e.call(f"llvm.fma.v{e.lanes}f32", e.floats, *terms), e.words))
    return b.bitcast(total, e.floats)


def check():
    target.TARGET = replace(target.TARGET, lanes=16, registers=32, vector_register="")
    from rankguard.kernels.cpu.native import pairs, pairs_check

    pairs.dot_pairs = emulated_dot_pairs
    pairs_check.main()


def assembly(*cpus):
    target.TARGET = target.Target("x86_64-unknown-linux-gnu", cpus[0], "", 16, 32, "v")
    from rankguard.kernels.cpu.native import compiler, pairs
    from rankguard.kernels.cpu.structs import BFLOAT16, PANEL

    for cpu in cpus:
        module = compiler.tile_module([(cpu, pairs.PairedBFloat16Tile, BFLOAT16, PANEL)])
        print(replace(target.TARGET, cpu=cpu).machine().emit_assembly(module))


if __name__ == "__main__":
    {"check": check, "assembly": assembly}[sys.argv[1]](*sys.argv[2:])
