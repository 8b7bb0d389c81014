from typing import Any

from msgspec.structs import replace

from rankguard.spec.checkpoint.config import Config, Layers, Positive, Size, Window, read_rope, unsupported
from rankguard.spec.model_shape import AttentionSpec, Layer, MlpSpec, ModelShape

_MLP = MlpSpec(norm="pre_feedforward_layernorm", result_norm="post_feedforward_layernorm")


class Family(Config, kw_only=True):
    architecture = "Gemma3ForCausalLM"
    other_types = ("gemma3",)
    activations = ("gelu_pytorch_tanh",)
    # The published multimodal checkpoints leave out the entries that have these values.
    num_hidden_layers: Layers = 26
    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    vocab_size: Size = 262208
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    query_pre_attn_scalar: Positive = 256
    sliding_window: Window | None = 4096
    sliding_window_pattern: Size = 6  # Every nth layer sees every position.
    rope_theta: float | None = 1e6
    rope_local_base_freq: float = 1e4
    local_rope_parameters: dict[str, Any] | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: bool | None = None

    def __post_init__(self) -> None:
        self.hidden_act = self.hidden_activation

    @classmethod
    def respelled(cls, entries: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 gives RoPE for each type of layer."""
        if isinstance(both := entries.get("rope_parameters"), dict) and "full_attention" in both:
            local = both.get("sliding_attention")
            return entries | {"rope_parameters": both["full_attention"], "local_rope_parameters": local}
        return entries

    def layer(self, index: int) -> Layer:
        window = self.window(index) if self.layer_types or (index + 1) % self.sliding_window_pattern else 0
        local = {"rope_theta": self.rope_local_base_freq, "rope_parameters": self.local_rope_parameters}
        attention = AttentionSpec(
            result_norm="post_attention_layernorm",
            head_norms=("self_attn.q_norm", "self_attn.k_norm"),
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=window,
            rope=read_rope(replace(self, rope_scaling=None, **local)) if window else None,
        )
        return attention, _MLP

    def shape(self) -> ModelShape:
        for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
            if getattr(self, key):
                raise unsupported(key)
        shape = super().shape()
        return replace(
            shape,
            dtype="bfloat16" if shape.dtype == "float16" else shape.dtype,
            overflows_float16=True,
            max_positions=self.max_position_embeddings,  # Its linear scaling is already counted there.
            norm_offset=1.0,
            embedding_scale=self.hidden_size**0.5,
            attention_scale=self.query_pre_attn_scalar**-0.5,
        )
