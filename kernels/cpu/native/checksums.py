"""Sums of the cache's 64-bit words: of whole blocks and states, and of the pages that attention has just read."""

from typing import Any

from numba.core import types
from numba.core.types.misc import CPointer

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.language import Pointer, Struct, inlined, phase, view_as
from rankguard.kernels.cpu.native.pages import page_of
from rankguard.kernels.cpu.structs import CHECKSUM_WORDS
from rankguard.spec.cache_kinds import BLOCK_TOKENS

as_words = view_as(CPointer(types.int64))


@phase(structs.Checksums)
def sum_words(sums: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is CHECKSUM_WORDS of one row."""
    for task in range(first, stop):
        start = task % sums.tasks_per_row * CHECKSUM_WORDS
        words = sums.words + (sums.indices[task // sums.tasks_per_row] * sums.width + start)
        sums.result[task] = _sum(words, min(CHECKSUM_WORDS, sums.width - start))


@inlined
def sum_pages(attn: Struct, step: Struct, table: Pointer, kv_head: int, low: int, high: int) -> None:
    """Sums a KV head's pages at these positions, if asked to. Two tasks that race for a page write the same."""
    page = attn.first_page + (kv_head if attn.page_bytes else 0)
    for position in range(low - low % BLOCK_TOKENS, high, BLOCK_TOKENS):
        place = step.sum_places[table[position // BLOCK_TOKENS]]
        entry = step.page_sums + 2 * (page * step.places + place)
        if place >= 0 and not entry[1]:
            entry[0] = _sum(as_words(page_of(attn, table, kv_head, position)), attn.page_words)
            entry[1] = attn.page_words


@inlined
def _sum(words: Pointer, count: int) -> Any:
    """Reads four streams, which one core does faster than one. `count` is a multiple of 4."""
    quarter, total = count // 4, 0
    second, third, fourth = words + quarter, words + 2 * quarter, words + 3 * quarter
    for index in range(quarter):
        total += words[index] + second[index] + third[index] + fourth[index]
    return total
