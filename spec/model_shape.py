"""The one decoder that every supported family is a variation of."""

from typing import Literal

from msgspec import Struct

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


class Quantization(Struct, frozen=True):
    method: Literal["awq", "gptq", "gptq_v2"]
    group_size: int
    whole_rows: bool = False  # The checkpoint has one scale for each output, which loading repeats for each group.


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
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    window: int = 0  # A windowed token sees this many positions, itself included.
    windowed_layers: tuple[int, ...] = ()
    quantization: Quantization | None = None

    @property
    def queries_per_kv(self) -> int:
        return self.heads // self.kv_heads

    @property
    def collectives_per_step(self) -> int:
        """One for the embedding, one for each half-layer, and one for the logits."""
        return 2 * self.layers + 2
