"""Every kernel by name, with its twin and the tiles that it may be launched with."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rankguard.kernels import reference
from rankguard.kernels.cuda import attention, cache, delta_rule, experts, matrices, progress, rowwise, sampling, twins
from rankguard.kernels.cuda.target import Tile
from rankguard.spec.kernel_choices import ALL_KERNELS, EXPERTS_OF_FEW, EXPERTS_OF_MANY, KernelChoices
from rankguard.spec.model_shape import Mixture

Kernel = Callable[..., Any]


class Entry(NamedTuple):
    launch: Kernel  # It takes a tile, and then the twin's arguments.
    twin: Kernel
    tiles: tuple[Tile, ...]  # The first fits every card.

    def bound(self, tile: int) -> Kernel:
        return partial(self.launch, self.tiles[tile])


def product_name(tokens: int) -> str:
    limit = next((limit for limit in matrices.FUSED_TILES if tokens <= limit), None)
    return f"quantized product of up to {limit} tokens" if limit else "quantized product of many tokens"


def experts_name(tokens: int, mixture: Mixture) -> str:
    return EXPERTS_OF_FEW if tokens <= experts.few_tokens(mixture) else EXPERTS_OF_MANY


# Those that tuning can gain the most on come first.
CATALOG = {
    "decode attention": Entry(attention.decode, partial(twins.attend, lone_tokens=True), attention.DECODE_TILES),
    "prefill attention": Entry(attention.prefill, partial(twins.attend, lone_tokens=False), attention.PREFILL_TILES),
    "linear attention": Entry(delta_rule.run, twins.delta_rule, delta_rule.TILES),
    EXPERTS_OF_FEW: Entry(experts.run, twins.run_experts, experts.FEW_TOKEN_TILES),
    EXPERTS_OF_MANY: Entry(experts.run, twins.run_experts, experts.MANY_TOKEN_TILES),
    **{
        product_name(tokens): Entry(matrices.linear_quantized, twins.linear_quantized, tiles)
        for tokens, tiles in [*matrices.FUSED_TILES.items(), (matrices.MANY_TOKENS, matrices.DEQUANTIZING_TILES)]
    },
    "sampler": Entry(sampling.sample, reference.sample, sampling.TILES),
    "add and norm": Entry(rowwise.add_and_norm, twins.add_and_norm, rowwise.NORM_TILES),
    "rotate and store": Entry(cache.rotate_and_store, twins.rotate_and_store, cache.TILES),
    "rotate and store latents": Entry(cache.rotate_and_store_latent, twins.rotate_and_store_latent, cache.LATENT_TILES),
    "norm": Entry(rowwise.norm, twins.norm, rowwise.NORM_TILES),
    "gate": Entry(rowwise.gate, reference.gate, rowwise.ELEMENT_TILES),
    "router": Entry(experts.route, twins.route, experts.ROUTER_TILES),
    "activation": Entry(rowwise.activate, twins.activate, rowwise.ELEMENT_TILES),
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
