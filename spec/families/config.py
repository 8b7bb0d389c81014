"""Reads a config.json, in the spelling of transformers 4 or 5, as a ModelShape."""

import math
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from rankguard.spec.errors import SetupError
from rankguard.spec.model_shape import DType, ModelShape, Quantization, Rope

T = TypeVar("T")
Size = Annotated[int, Meta(ge=1, le=2**26)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]

SIZE_UNIT = 16  # The kernels' narrowest tile.

_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096}
# Each family's architecture, and what transformers assumes for an entry that the file leaves out.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": ("MistralForCausalLM", _QWEN_DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8}),
    "qwen2": ("Qwen2ForCausalLM", _QWEN_DEFAULTS),
    "qwen3": ("Qwen3ForCausalLM", _QWEN_DEFAULTS | {"head_dim": 128}),
}


class _Config(Struct, kw_only=True):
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
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: DType | None = None
    torch_dtype: DType | None = None
    sliding_window: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: Size | None = None
    quantization_config: dict[str, Any] | None = None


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


_REFUSED_ENTRIES = ("dual_chunk_attention_config", "rope_interleaved")
ENTRIES_READ = frozenset({*_Config.__struct_fields__, *_REFUSED_ENTRIES, "model_type", "architectures", "eos_token_id"})


def read_shape(entries: dict[str, Any]) -> ModelShape:
    family = _family(entries)
    config = convert(FAMILIES[family][1] | entries, _Config, "config.json")
    if config.hidden_act not in ("silu", "swish"):
        raise _unsupported(f"hidden_act {config.hidden_act!r}", "silu")
    for key in _REFUSED_ENTRIES:
        if entries.get(key):
            raise _unsupported(key)
    rope = _rope(config)
    window, windowed_layers = _window(family, config)
    attention_bias = config.attention_bias and family in ("llama", "qwen3")
    shape = ModelShape(
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=config.head_dim or config.hidden_size // config.num_attention_heads,
        intermediate=config.intermediate_size,
        vocab=config.vocab_size,
        max_positions=_max_positions(config, rope),
        rope=rope,
        dtype=config.dtype or config.torch_dtype or "float32",
        norm_eps=config.rms_norm_eps,
        tied=config.tie_word_embeddings,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=config.mlp_bias and family == "llama",
        qk_norm=family == "qwen3",
        window=window,
        windowed_layers=windowed_layers,
    )
    if shape.heads % shape.kv_heads:
        raise SetupError(f"config.json: num_key_value_heads {shape.kv_heads} does not divide {shape.heads} heads")
    if shape.head_dim % SIZE_UNIT or not shape.head_dim:
        raise _unsupported(f"head_dim {shape.head_dim}", f"multiples of {SIZE_UNIT}")
    if config.quantization_config:
        return msgspec.structs.replace(shape, quantization=_quantization(config.quantization_config, shape))
    return shape


def convert(entries: dict[str, Any], kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(entries, kind, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"{where}: {str(error).replace('$.', '')}") from None


def _unsupported(what: str, supported: str = "") -> SetupError:
    return SetupError(f"config.json: {what} is not supported" + (f" (supported: {supported})" if supported else ""))


def _family(entries: dict[str, Any]) -> str:
    family, architectures = str(entries.get("model_type")), entries.get("architectures")
    if family in FAMILIES and architectures in (None, [], [FAMILIES[family][0]]):
        return family
    named = ", ".join(map(str, architectures)) if isinstance(architectures, list) else architectures
    supported = ", ".join(architecture for architecture, _ in FAMILIES.values())
    raise _unsupported(f"the architecture {named!r} with model_type {family!r}", supported)


def _window(family: str, config: _Config) -> tuple[int, tuple[int, ...]]:
    layers = range(config.num_hidden_layers)
    if family == "llama" or not config.sliding_window or (family != "mistral" and not config.use_sliding_window):
        return 0, ()
    if config.layer_types is None:
        windowed = tuple(layers if family == "mistral" else layers[max(config.max_window_layers, 0) :])
    elif len(config.layer_types) < len(layers):
        raise SetupError(f"config.json: layer_types names {len(config.layer_types)} of {len(layers)} layers")
    else:
        windowed = tuple(layer for layer in layers if config.layer_types[layer] == "sliding_attention")
    return (config.sliding_window if windowed else 0), windowed


def _rope(config: _Config) -> Rope:
    """A `rope_scaling` block replaces the scaling in `rope_parameters`, and keeps its theta."""
    parameters = _without_nulls(config.rope_parameters or {})
    if any(isinstance(value, dict) for value in parameters.values()):
        raise _unsupported("rope_parameters for each type of layer")
    if config.rope_scaling:
        kept = {key: parameters[key] for key in parameters.keys() & {"rope_theta", "partial_rotary_factor"}}
        parameters = kept | _without_nulls(config.rope_scaling)
    outer = _without_nulls({"rope_theta": config.rope_theta, "partial_rotary_factor": config.partial_rotary_factor})
    given = convert(outer | parameters, _RopeConfig, "config.json's RoPE")
    if given.partial_rotary_factor != 1:
        raise _unsupported(f"partial_rotary_factor {given.partial_rotary_factor}")
    original = config.original_max_position_embeddings or given.original_max_position_embeddings
    return _scaled_rope(given, original or config.max_position_embeddings)


def _scaled_rope(given: _RopeConfig, original: int) -> Rope:
    scaling, theta, factor = (given.rope_type or given.type).lower(), given.rope_theta, given.factor
    if scaling == "default":
        if factor not in (None, 1):
            raise SetupError("config.json: RoPE scaling has a factor, and needs a rope_type to go with it")
        return Rope(theta)
    if scaling not in ("linear", "llama3", "yarn"):
        raise _unsupported(f"the RoPE type {scaling!r}", "linear, llama3, yarn")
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


def _max_positions(config: _Config, rope: Rope) -> int:
    stated = config.max_position_embeddings
    stretched = {"linear": stated, "yarn": rope.original_positions}.get(rope.scaling, 0) * rope.factor
    return min(max(stated, int(stretched)), 2**31 - 1)


def _quantization(entries: dict[str, Any], shape: ModelShape) -> Quantization:
    named = str(entries.get("quant_method")).lower()
    if named not in ("awq", "gptq"):
        raise _unsupported(f"quant_method {named!r}", "awq, gptq")
    given = convert(_without_nulls(entries), _QuantizationConfig, "config.json's quantization_config")
    layout = (given.checkpoint_format or given.format or (str(given.version) if named == "awq" else "gptq")).lower()
    whole_rows = given.group_size == -1
    widths = math.gcd(shape.hidden, shape.heads * shape.head_dim, shape.intermediate)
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
            raise _unsupported(f"{named} with {what}")
    return Quantization("awq" if named == "awq" else "gptq" if layout == "gptq" else "gptq_v2", group_size, whole_rows)


def _without_nulls(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value is not None}
