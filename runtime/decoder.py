"""The whole decoder, for every family and every backend, written only in the operations of kernels/ops.py.

A rank holds some of the heads, MLP columns and vocabulary, so each result is partial until the ranks add theirs up.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from rankguard.kernels import reference
from rankguard.kernels.ops import (
    Activations,
    AttentionParams,
    Collectives,
    DeltaRuleParams,
    Experts,
    Matrix,
    Operations,
    ResidualUpdate,
)
from rankguard.spec.cache_layout import CachePlace, PagesPlace, StatePlace
from rankguard.spec.model_shape import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LinearAttentionSpec,
    MlpSpec,
    ModelShape,
    Rope,
    ShortConvSpec,
    SublayerSpec,
)
from rankguard.spec.sharding import Shard, attention_shape


class Block(Protocol):
    def forward(self, ops: Operations[Activations], x: Activations) -> Activations: ...


@dataclass(frozen=True)
class Attention:
    qkv: Matrix  # This rank's query heads, then its key heads, then its value heads, then any gates.
    params: AttentionParams
    output: Matrix
    gated: bool = False

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        qkv = ops.linear(x, self.qkv)
        attn_output = ops.attend(ops.rotate_and_store(qkv, self.params), self.params)
        return ops.linear(ops.gate(attn_output, qkv) if self.gated else attn_output, self.output)


@dataclass(frozen=True)
class LatentAttention:
    """Every rank caches the whole latent, and its own heads attend to that directly."""

    down: Matrix  # The queries' latent or this rank's queries, then the latent to cache, then the key to rotate.
    keys: Matrix  # Absorbed key projection: maps each head's query into the latent space of the cache.
    params: AttentionParams
    values: Matrix  # Absorbed value projection: maps each head's weighted sum of latents to its output.
    output: Matrix
    norm_eps: float
    query_norm: Tensor | None = None
    queries: Matrix | None = None

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        queries = down = ops.linear(x, self.down)
        if self.queries and self.query_norm is not None:
            queries = ops.linear(ops.norm(down, self.query_norm, self.norm_eps), self.queries)
        queries = ops.rotate_and_store_latent(ops.linear_by_head(queries, self.keys), down, self.params)
        return ops.linear(ops.linear_by_head(ops.attend(queries, self.params), self.values), self.output)


@dataclass(frozen=True)
class LinearAttention:
    rates: Matrix  # in_proj_b and in_proj_a: how strongly each value head writes to its state, and how fast it forgets.
    qkvz: Matrix  # This rank's queries, keys and values, then the gates of the results.
    params: DeltaRuleParams
    state: StatePlace
    output: Matrix

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        rates = ops.linear(x, self.rates)
        return ops.linear(ops.delta_rule(ops.linear(x, self.qkvz), rates, self.params, self.state), self.output)


@dataclass(frozen=True)
class ShortConv:
    in_proj: Matrix  # This rank's channels of the gate before the convolution, the gate after it, and its input.
    out_proj: Matrix
    state: StatePlace
    weight: Tensor
    bias: Tensor | None = None

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        convolve = partial(reference.short_conv, weight=self.weight, bias=self.bias)
        bcx = ops.linear(x, self.in_proj)
        conv_output = ops.run_reference(convolve, self.out_proj.form.inputs, bcx, cache=self.state)
        return ops.linear(conv_output, self.out_proj)


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        return ops.mlp(x, self.gate_up, self.down)


@dataclass(frozen=True)
class MixtureOfExperts:
    router: Matrix
    experts: Experts
    shared: Mlp | None
    shared_gate: Matrix | None = None

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        routed = ops.run_experts(x, ops.linear(x, self.router), self.experts)
        if not self.shared:
            return routed
        gates = ops.linear(x, self.shared_gate) if self.shared_gate else None
        shared = self.shared.forward(ops, x)
        return ops.add(routed, shared if gates is None else ops.gate(shared, gates))


@dataclass(frozen=True)
class Sublayer:
    norm: Tensor
    block: Block
    update: ResidualUpdate


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    sublayers: list[Sublayer]
    final_norm: Tensor
    head: Matrix  # The same object as `embedding` when they are tied.
    embedding_scale: float = 1.0

    def forward(self, ops: Operations[Activations], ranks: Collectives[Activations]) -> Activations:
        residual, partial = ops.embed(self.embedding)
        update = ResidualUpdate(self.embedding_scale)
        for sublayer in self.sublayers:
            x = ops.add_and_norm(residual, ranks.all_reduce(partial), update, sublayer.norm)
            partial, update = sublayer.block.forward(ops, x), sublayer.update
        x = ops.add_and_norm(residual, ranks.all_reduce(partial), update, self.final_norm, logit_rows_only=True)
        return ranks.gather_logits(ops.linear(x, self.head))

    def only_layers(self, layers: Iterable[int]) -> "Decoder":
        return replace(self, sublayers=[each for layer in layers for each in self.sublayers[2 * layer : 2 * layer + 2]])


class Weights(NamedTuple):
    """A sublayer's weights, keyed as in its `SublayerPlan`, and the model's RoPE tables."""

    matrices: dict[str, Matrix]
    vectors: dict[str, Tensor]
    ropes: dict[tuple[Rope, int], Tensor]


def build_block(
    shape: ModelShape, shard: Shard, spec: SublayerSpec, weights: Weights, cache: CachePlace | None
) -> Block:
    matrices, vectors, ropes = weights
    match spec, cache:
        case AttentionSpec() as spec, PagesPlace() as pages:
            rope, stores = ropes[shape.rope_of(spec)], spec.shares_kv_of is None
            params = AttentionParams(attention_shape(shape, shard, spec), pages, rope, stores=stores, **vectors)
            return Attention(params=params, gated=spec.gated, **matrices)
        case LatentAttentionSpec() as spec, PagesPlace() as pages if shape.latent:
            rope, key_norm = ropes[shape.rope_of(spec)], vectors["latent_norm"]
            params = AttentionParams(attention_shape(shape, shard, spec), pages, rope, key_norm=key_norm)
            eps, query_norm = shape.latent.norm_eps, vectors.get("query_norm")
            return LatentAttention(params=params, norm_eps=eps, query_norm=query_norm, **matrices)
        case LinearAttentionSpec(), StatePlace() as state if shape.delta_net:
            delta_params = DeltaRuleParams(shape.delta_net, shape.norm_eps, **vectors)
            return LinearAttention(params=delta_params, state=state, **matrices)
        case ShortConvSpec(), StatePlace() as state:
            return ShortConv(matrices["in_proj"], matrices["out_proj"], state, **vectors)
        case MlpSpec(), _:
            return Mlp(**matrices)
        case ExpertsSpec(), _ if shape.mixture:
            experts = Experts(shape.mixture, matrices["gate_up"], matrices["down"], **vectors)
            shared = Mlp(matrices["shared_gate_up"], matrices["shared_down"]) if shape.mixture.shared_width else None
            return MixtureOfExperts(matrices["router"], experts, shared, matrices.get("shared_gate"))
    raise TypeError(f"no block is built from {spec} and {cache}")
