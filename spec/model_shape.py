"""A model as data: all that the decoder needs to know of its family and its checkpoint."""

from typing import Literal

from msgspec import Struct

from rankguard.spec.weight_formats import Dense, WeightFormat

DType = Literal["float32", "float16", "bfloat16"]


class Rope(Struct, frozen=True):
    theta: float
    scaling: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: float = 1.0
    original_positions: int = 0
    # llama3 and yarn keep a frequency that turns more than `fast_turns` times over the original positions, divide by
    # `factor` one that turns fewer than `slow_turns` times, and blend those between.
    slow_turns: float = 1.0
    fast_turns: float = 32.0
    round_blend: bool = True  # yarn's blend starts and ends on whole dimensions.
    magnitude: float = 1.0  # Of every cosine and sine.


# Tensors are named without their `.weight`, and by default as Llama names them.
class TensorNames(Struct, frozen=True):
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"  # A layer's number follows, and then the names in its sublayers.
    final_norm: str = "model.norm"
    head: str = "lm_head"


class AttentionSpec(Struct, frozen=True, omit_defaults=True):
    norm: str = "input_layernorm"
    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    head_norms: tuple[str, str] | None = None  # Of each query head, and of each key head.
    qkv_bias: bool = False
    output_bias: bool = False
    window: int = 0  # A token sees this many positions, itself included. 0 is all.


class MlpSpec(Struct, frozen=True, omit_defaults=True):
    norm: str = "post_attention_layernorm"
    gate_up: tuple[str, str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    bias: bool = False


Layer = tuple[AttentionSpec, MlpSpec]  # Its sublayers: one that mixes tokens, then one that treats each alone.


class ModelShape(Struct, frozen=True, kw_only=True):
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    max_positions: int
    rope: Rope
    dtype: DType
    norm_eps: float = 1e-6
    tied: bool = False
    names: TensorNames = TensorNames()
    layer_pattern: tuple[Layer, ...] = ((AttentionSpec(), MlpSpec()),)  # It repeats until there are `layers`.
    weight_format: WeightFormat = Dense()  # Of the sublayers' matrices.

    def layer(self, index: int) -> Layer:
        return self.layer_pattern[index % len(self.layer_pattern)]

    @property
    def cache_slots(self) -> int:
        """A cache block has a slot for each attention's keys and values."""
        return self.layers

    @property
    def queries_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def collectives_per_step(self) -> int:
        """One for the embedding, one for each sublayer, and one for the logits."""
        return 2 * self.layers + 2
