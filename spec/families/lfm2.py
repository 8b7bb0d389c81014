from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from rankguard.spec.checkpoint.config import Config, Positive, Size
from rankguard.spec.model_shape import AttentionSpec, Layer, MlpSpec, ModelShape, ShortConvSpec, TensorNames

_ATTENTION = AttentionSpec(
    norm="operator_norm", output="self_attn.out_proj", head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm")
)
_MLP = MlpSpec(norm="ffn_norm", gate_up=("feed_forward.w1", "feed_forward.w3"), down="feed_forward.w2")
_PUBLISHED_NAMES = {"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"}


class Family(Config, kw_only=True):
    architecture = "Lfm2ForCausalLM"
    names = TensorNames(final_norm="model.embedding_norm")
    activations = ("silu",)
    kinds_of_layers = ("full_attention", "conv")
    intermediate_size: Size = 12288
    max_position_embeddings: Size = 128000
    num_key_value_heads: Size | None = 8
    tie_word_embeddings: bool = True
    rope_theta: float | None = 1e6
    norm_eps: Positive = 1e-5
    conv_bias: bool = False
    conv_L_cache: Annotated[int, Meta(ge=2, le=16)] = 3
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256
    full_attn_idxs: list[int] | None = None  # `layer_types` overrules it. With neither, every layer attends.

    @classmethod
    def respelled(cls, entries: dict[str, Any]) -> dict[str, Any]:
        return entries | {ours: entries[theirs] for theirs, ours in _PUBLISHED_NAMES.items() if theirs in entries}

    def layer(self, index: int) -> Layer:
        kind = self.layer_type(index)
        attends = kind != "conv" if kind else self.full_attn_idxs is None or index in self.full_attn_idxs
        return _ATTENTION if attends else ShortConvSpec(taps=self.conv_L_cache, bias=self.conv_bias), _MLP

    def shape(self) -> ModelShape:
        width = self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            width = 2 * width // 3
            if self.block_ffn_dim_multiplier is not None:
                unit = self.block_multiple_of
                width = -(-int(self.block_ffn_dim_multiplier * width) // unit) * unit
        return replace(super().shape(), intermediate=width, norm_eps=self.norm_eps)
