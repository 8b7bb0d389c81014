# mypy: allow-untyped-decorators
"""Checksums of blocks and states in the cache."""

import triton
import triton.language as tl
from torch import Tensor

from rankguard.kernels.cuda.target import Tile, await_inputs, tiles

TILES = (Tile(block_n=4096, num_warps=8),)


def checksum(tile: Tile, words: Tensor, indices: Tensor) -> Tensor:
    _, pages, width = words.shape
    sums = words.new_empty(len(indices), pages, tiles(width, tile.block_n))
    _sum_words[tuple(sums.shape)](words, indices, sums, *words.stride()[:2], width, tile.block_n, **tile.options)
    return sums.sum((1, 2))


@triton.jit(do_not_specialize=["words", "indices", "row_stride", "page_stride", "width"])
def _sum_words(
    words: tl.tensor,
    indices: tl.tensor,
    sums: tl.tensor,
    row_stride: tl.int64,
    page_stride: tl.int64,
    width: tl.int64,
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    index, page, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    start = tl.load(indices + index).to(tl.int64) * row_stride + page * page_stride
    word = part * TILE + tl.arange(0, TILE)
    total = tl.sum(tl.load(words + start + word, word < width, other=0), 0)
    tl.store(sums + (index * tl.num_programs(1) + page) * tl.num_programs(2) + part, total)
