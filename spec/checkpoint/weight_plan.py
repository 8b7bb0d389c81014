"""The checkpoint's tensors, and the part of each that a rank holds."""

import math
from dataclasses import dataclass

from rankguard.spec.model_shape import ModelShape
from rankguard.spec.sharding import Shard, Span

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
FINAL_NORM = "model.norm.weight"


@dataclass(frozen=True)
class Projection:
    """A whole matrix, as the checkpoint has it."""

    name: str
    outputs: int
    inputs: int
    biased: bool = False
    group_size: int = 0  # 0 is dense.


@dataclass(frozen=True)
class MatrixPlan:
    """One of a rank's matrices: some outputs of each of these projections, stacked, over the same inputs."""

    slices: tuple[tuple[Projection, Span], ...]
    inputs: Span
    biased: bool = False
    group_size: int = 0
    gated: bool = False

    @property
    def outputs(self) -> int:
        return sum(rows.size for _, rows in self.slices)


def vocabulary_matrix(name: str, shape: ModelShape, shard: Shard) -> MatrixPlan:
    return MatrixPlan(((Projection(name, shape.vocab, shape.hidden), shard.vocab),), Span(0, shape.hidden))


def layer_matrices(shape: ModelShape, shard: Shard, layer: int) -> dict[str, MatrixPlan]:
    quantization, hidden = shape.quantization, Span(0, shape.hidden)

    def projection(name: str, outputs: int, inputs: int, biased: bool) -> Projection:
        group_size = 0 if not quantization else inputs if quantization.whole_rows else quantization.group_size
        return Projection(f"model.layers.{layer}.{name}", outputs, inputs, biased, group_size)

    def matrix(slices: list[tuple[Projection, Span]], inputs: Span, gated: bool = False) -> MatrixPlan:
        # The ranks' products are summed, so only the rank with the first inputs adds the bias.
        biased = slices[0][0].biased and inputs.start == 0
        # Where a rank's heads cut a group, its scale is repeated over smaller ones.
        group_size = math.gcd(quantization.group_size, inputs.start, inputs.stop) if quantization else 0
        return MatrixPlan(tuple(slices), inputs, biased, group_size, gated)

    queries, keys = (Span(s.start * shape.head_dim, s.stop * shape.head_dim) for s in (shard.heads, shard.kv_heads))
    all_queries, all_keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    qkv = [
        (projection(f"self_attn.{name}_proj", outputs, shape.hidden, shape.qkv_bias), rows)
        for name, outputs, rows in (("q", all_queries, queries), ("k", all_keys, keys), ("v", all_keys, keys))
    ]
    gate_up = [
        (projection(f"mlp.{name}_proj", shape.intermediate, shape.hidden, shape.mlp_bias), shard.columns)
        for name in ("gate", "up")
    ]
    output = projection("self_attn.o_proj", shape.hidden, all_queries, shape.output_bias)
    down = projection("mlp.down_proj", shape.hidden, shape.intermediate, shape.mlp_bias)
    return {
        "qkv": matrix(qkv, hidden),
        "output": matrix([(output, hidden)], queries),
        "gate_up": matrix(gate_up, hidden, gated=True),
        "down": matrix([(down, hidden)], shard.columns),
    }


def layer_norms(shape: ModelShape, layer: int) -> dict[str, tuple[str, int]]:
    """Each norm's name in the checkpoint, and its size. Every rank holds all of it."""
    norms = {
        "attention_norm": ("input_layernorm", shape.hidden),
        "mlp_norm": ("post_attention_layernorm", shape.hidden),
    }
    if shape.qk_norm:
        norms |= {"query_norm": ("self_attn.q_norm", shape.head_dim), "key_norm": ("self_attn.k_norm", shape.head_dim)}
    return {role: (f"model.layers.{layer}.{name}.weight", size) for role, (name, size) in norms.items()}
