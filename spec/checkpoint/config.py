"""Reads a config.json, in the spelling of transformers 4 or 5, as a ModelShape."""

import math
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from rankguard.spec.errors import SetupError
from rankguard.spec.model_shape import DType, Layer, ModelShape, Rope, TensorNames
from rankguard.spec.weight_formats import Awq, Dense, Gptq, WeightFormat

T = TypeVar("T")
Size = Annotated[int, Meta(ge=1, le=2**26)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Window = Annotated[int, Meta(ge=0, lt=2**31)]

SIZE_UNIT = 16  # The kernels' narrowest tile.


class Config(Struct, kw_only=True):
    """What all families read. Each adds its own entries, and the defaults that transformers assumes for it."""

    architecture: ClassVar[str]
    names: ClassVar[TensorNames] = TensorNames()

    num_hidden_layers: Annotated[int, Meta(ge=1, le=4096)]
    hidden_size: Size
    num_attention_heads: Size
    intermediate_size: Size
    vocab_size: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    dtype: DType | None = None
    torch_dtype: DType | None = None
    sliding_window: Window | None = None
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None
    quantization_config: dict[str, Any] | None = None
    dual_chunk_attention_config: Any = None
    rope_interleaved: Any = None

    def layer(self, index: int) -> Layer:
        raise NotImplementedError

    def window(self, index: int, first_windowed: int = 0) -> int:
        """`layer_types`, where there is one, overrules `first_windowed`."""
        types, layers = self.layer_types, self.num_hidden_layers
        if self.sliding_window and types is not None and len(types) < layers:
            raise SetupError(f"config.json: layer_types names {len(types)} of {layers} layers")
        if not self.sliding_window or (types[index] == "full_attention" if types else index < first_windowed):
            return 0
        return self.sliding_window

    def shape(self) -> ModelShape:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        head_dim, rope = self.head_dim or self.hidden_size // heads, _rope(self)
        if self.hidden_act not in ("silu", "swish"):
            raise unsupported(f"hidden_act {self.hidden_act!r}", "silu")
        for key in ("dual_chunk_attention_config", "rope_interleaved"):
            if getattr(self, key):
                raise unsupported(key)
        if heads % kv_heads:
            raise SetupError(f"config.json: num_key_value_heads {kv_heads} does not divide {heads} heads")
        if head_dim % SIZE_UNIT or not head_dim:
            raise unsupported(f"head_dim {head_dim}", f"multiples of {SIZE_UNIT}")
        layers = tuple(map(self.layer, range(self.num_hidden_layers)))
        period = next(period for period in range(1, len(layers) + 1) if layers[period:] == layers[:-period])
        widths = math.gcd(self.hidden_size, heads * head_dim, self.intermediate_size)
        return ModelShape(
            layers=len(layers),
            hidden=self.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            intermediate=self.intermediate_size,
            vocab=self.vocab_size,
            max_positions=_max_positions(self, rope),
            rope=rope,
            dtype=self.dtype or self.torch_dtype or "float32",
            norm_eps=self.rms_norm_eps,
            tied=self.tie_word_embeddings,
            names=self.names,
            layer_pattern=layers[:period],
            weight_format=_quantized_format(self.quantization_config, widths) if self.quantization_config else Dense(),
        )


class _RopeConfig(Struct, kw_only=True):
    rope_type: str | None = None
    type: str = "default"
    rope_theta: Annotated[float, Meta(gt=1, le=1e30)] = 10000.0
    factor: Annotated[float, Meta(ge=1, le=2**20)] | None = None
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: float = 1.0
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_slow: Positive = 1.0
    beta_fast: Positive = 32.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Annotated[float, Meta(ge=0)] = 0.0
    mscale_all_dim: Annotated[float, Meta(ge=0)] = 0.0


class _QuantizationConfig(Struct, kw_only=True):
    quant_method: str = "unnamed"
    bits: int = 4
    group_size: int = 128
    version: Any = "gemm"
    format: str | None = None
    checkpoint_format: str | None = None
    zero_point: bool = True
    desc_act: bool = False
    static_groups: bool = False
    lm_head: bool = False
    dynamic: Any = None
    modules_to_not_convert: list[str] | None = None
    modules_in_block_to_quantize: Any = None


def convert(entries: dict[str, Any], kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(entries, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{where}: {str(error).replace('$.', '')}") from None


def unsupported(what: str, supported: str = "") -> SetupError:
    return SetupError(f"config.json: {what} is not supported" + (f" (supported: {supported})" if supported else ""))


def _rope(config: Config) -> Rope:
    """A `rope_scaling` block replaces the scaling in `rope_parameters`, and keeps its theta."""
    parameters = _without_nulls(config.rope_parameters or {})
    if any(isinstance(value, dict) for value in parameters.values()):
        raise unsupported("rope_parameters for each type of layer")
    if config.rope_scaling:
        kept = {key: parameters[key] for key in parameters.keys() & {"rope_theta", "partial_rotary_factor"}}
        parameters = kept | _without_nulls(config.rope_scaling)
    outer = _without_nulls({"rope_theta": config.rope_theta, "partial_rotary_factor": config.partial_rotary_factor})
    given = convert(outer | parameters, _RopeConfig, "config.json's RoPE")
    if given.partial_rotary_factor != 1:
        raise unsupported(f"partial_rotary_factor {given.partial_rotary_factor}")
    original = config.original_max_position_embeddings or given.original_max_position_embeddings
    return _scaled_rope(given, original or config.max_position_embeddings)


def _scaled_rope(given: _RopeConfig, original: int) -> Rope:
    scaling, theta, factor = (given.rope_type or given.type).lower(), given.rope_theta, given.factor
    if scaling == "default":
        if factor not in (None, 1):
            raise SetupError("config.json: RoPE scaling has a factor, and needs a rope_type to go with it")
        return Rope(theta)
    if scaling not in ("linear", "llama3", "yarn"):
        raise unsupported(f"the RoPE type {scaling!r}", "linear, llama3, yarn")
    if factor is None:
        raise SetupError(f"config.json: {scaling} RoPE scaling needs a factor")
    if scaling == "linear":
        return Rope(theta, "linear", factor)
    if scaling == "llama3":
        if not given.low_freq_factor or not given.high_freq_factor or given.high_freq_factor <= given.low_freq_factor:
            raise SetupError("config.json: llama3 RoPE scaling needs a low_freq_factor, and a higher high_freq_factor")
        return Rope(theta, "llama3", factor, original, given.low_freq_factor, given.high_freq_factor)
    growth = 0.1 * math.log(factor)
    above, below = (given.mscale, given.mscale_all_dim) if given.mscale and given.mscale_all_dim else (1.0, 0.0)
    magnitude = given.attention_factor or (1 + growth * above) / (1 + growth * below)
    return Rope(theta, "yarn", factor, original, given.beta_slow, given.beta_fast, given.truncate, magnitude)


def _max_positions(config: Config, rope: Rope) -> int:
    stated = config.max_position_embeddings
    stretched = {"linear": stated, "yarn": rope.original_positions}.get(rope.scaling, 0) * rope.factor
    return min(max(stated, int(stretched)), 2**31 - 1)


def _quantized_format(entries: dict[str, Any], widths: int) -> WeightFormat:
    """`widths` divides the inputs of every matrix."""
    named = str(entries.get("quant_method")).lower()
    if named not in ("awq", "gptq"):
        raise unsupported(f"quant_method {named!r}", "awq, gptq")
    given = convert(_without_nulls(entries), _QuantizationConfig, "config.json's quantization_config")
    layout = (given.checkpoint_format or given.format or (str(given.version) if named == "awq" else "gptq")).lower()
    whole_rows = given.group_size == -1
    group_size = math.gcd(widths, 128) if whole_rows else given.group_size
    problems = {
        f"bits {given.bits}": given.bits != 4,
        f"the format {layout!r}": layout not in (("gemm",) if named == "awq" else ("gptq", "gptq_v2")),
        "desc_act": given.desc_act and not (whole_rows or given.static_groups),
        "zero_point false": not given.zero_point,
        "a quantized lm_head": given.lm_head,
        "dynamic": given.dynamic,
        "modules_to_not_convert": set(given.modules_to_not_convert or ()) - {"lm_head"},
        "modules_in_block_to_quantize": given.modules_in_block_to_quantize,
        f"group_size {given.group_size}": group_size <= 0 or group_size % SIZE_UNIT or widths % group_size,
    }
    for what, present in problems.items():
        if present:
            raise unsupported(f"{named} with {what}")
    return Awq(group_size, whole_rows) if named == "awq" else Gptq(group_size, whole_rows, int(layout == "gptq"))


def _without_nulls(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}
