"""Every kernel by name, with its twin and the tiles that it may be launched with."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rankguard.kernels import reference
from rankguard.kernels.cuda import attention, cache, matrices, progress, rowwise, sampling, twins
from rankguard.kernels.cuda.target import Tile
from rankguard.spec.kernel_choices import ALL_KERNELS, KernelChoices

Kernel = Callable[..., Any]


class Entry(NamedTuple):
    launch: Kernel  # It takes a tile, and then the twin's arguments.
    twin: Kernel
    tiles: tuple[Tile, ...]  # The first fits every card.

    def bound(self, tile: int) -> Kernel:
        return partial(self.launch, self.tiles[tile])


def product_name(tokens: int) -> str:
    limit = next((limit for limit in matrices.FUSED_TILES if tokens <= limit), None)
    return f"4-bit product of up to {limit} tokens" if limit else "4-bit product of many tokens"


# Those that tuning can gain the most on come first.
CATALOG = {
    "decode attention": Entry(attention.decode, partial(twins.attend, lone_tokens=True), attention.DECODE_TILES),
    "prefill attention": Entry(attention.prefill, partial(twins.attend, lone_tokens=False), attention.PREFILL_TILES),
    **{
        product_name(tokens): Entry(matrices.linear_4bit, twins.linear_4bit, tiles)
        for tokens, tiles in [*matrices.FUSED_TILES.items(), (matrices.MANY_TOKENS, matrices.DEQUANTIZING_TILES)]
    },
    "sampler": Entry(sampling.sample, reference.sample, sampling.TILES),
    "add and norm": Entry(rowwise.add_and_norm, twins.add_and_norm, rowwise.NORM_TILES),
    "rotate and store": Entry(cache.rotate_and_store, twins.rotate_and_store, cache.TILES),
    "SwiGLU": Entry(rowwise.swiglu, twins.swiglu, rowwise.ELEMENT_TILES),
    "embedding": Entry(rowwise.embed, reference.embed, rowwise.ELEMENT_TILES),
    "joining logits": Entry(rowwise.join_logits, twins.join_logits, rowwise.ELEMENT_TILES),
    "entering a collective": Entry(progress.enter, twins.enter, progress.ENTER_TILES),
}


def chosen_kernels(choices: KernelChoices) -> dict[str, Kernel]:
    tiles = dict(choices.tiles)
    return {
        name: entry.twin if choices.replaces(name) or choices.replaces(ALL_KERNELS) else entry.bound(tiles.get(name, 0))
        for name, entry in CATALOG.items()
    }
