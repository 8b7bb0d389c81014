"""Checksums of blocks and states in the cache."""

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.language import Pointer, Struct, phase
from rankguard.kernels.cpu.structs import CHECKSUM_WORDS


@phase(structs.Checksums)
def sum_words(sums: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is CHECKSUM_WORDS of one row, read as four streams, which one core reads faster than one."""
    for task in range(first, stop):
        start = task % sums.tasks_per_row * CHECKSUM_WORDS
        words = sums.words + (sums.indices[task // sums.tasks_per_row] * sums.width + start)
        quarter, total = min(CHECKSUM_WORDS, sums.width - start) // 4, 0
        second, third, fourth = words + quarter, words + 2 * quarter, words + 3 * quarter
        for index in range(quarter):
            total += words[index] + second[index] + third[index] + fourth[index]
        sums.result[task] = total
