import json
import os

import pytest
from safetensors.torch import load_file, save_file

from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.errors import SetupError
from rankguard.spec.model_shape import AttentionSpec, MlpSpec
from rankguard.spec.settings.schema import Settings
from rankguard.spec.weight_formats import Awq
from tests.support.checkpoints import quantization_config, write_checkpoint
from tests.support.shapes import QWEN_32B_AWQ, QWEN_72B, write_config

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
FIFTH_SPELLING = {key: value for key, value in QWEN_72B.items() if key not in ("rope_theta", "torch_dtype")} | {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "dtype": "bfloat16",
}
AWQ, GPTQ = quantization_config("awq", 128), quantization_config("gptq", 128)


def opened(folder, config=None, **settings):
    if config is not None:
        write_config(folder, config)
    return open_checkpoint(Settings(model=str(folder), **settings), weights=config is None)


def refusal(folder, config=None, **settings):
    with pytest.raises(SetupError) as caught:
        opened(folder, config, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_real_shape(tmp_path):
    shape = opened(tmp_path, QWEN_32B_AWQ).shape
    assert (shape.layers, shape.heads, shape.kv_heads, shape.head_dim, shape.dtype) == (64, 40, 8, 128, "float16")
    assert (shape.layer_pattern, shape.max_positions) == (((AttentionSpec(qkv_bias=True), MlpSpec()),), 32768)
    assert shape.weight_format == Awq(128)


@pytest.mark.parametrize("config", [QWEN_72B, FIFTH_SPELLING], ids=["4", "5"])
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_yarn_in_either_spelling_keeps_theta(tmp_path, config, key):
    rope = opened(tmp_path, config, hf_overrides={key: YARN | {"factor": "4"}}).shape.rope
    assert (rope.theta, rope.scaling, rope.factor) == (1e6, "yarn", 4)
    edited = opened(tmp_path, config | {"rope_scaling": YARN}).shape
    assert (edited.rope, edited.max_positions) == (rope, 131072)
    assert opened(tmp_path, config | {"rope_scaling": YARN}, hf_overrides={key: None}).shape.max_positions == 32768


@pytest.mark.parametrize("config", [QWEN_72B, FIFTH_SPELLING], ids=["4", "5"])
def test_an_override_wins_in_either_spelling(tmp_path, config):
    for overrides in (
        {"rope_theta": 5, "torch_dtype": "float16"},
        {"rope_parameters": {"rope_theta": 5}, "dtype": "float16"},
    ):
        shape = opened(tmp_path, config, hf_overrides=overrides).shape
        assert (shape.rope.theta, shape.dtype) == (5, "float16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel' with model_type 'gpt2'"),
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "Qwen2ForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu' is not supported"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 7}, "num_key_value_heads 7 does not divide"),
        ({"head_dim": 100}, "head_dim 100 is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 is not supported"),
        ({"layer_types": ["linear_attention"]}, "linear_attention"),
        ({"dual_chunk_attention_config": {"chunk_size": 1}}, "dual_chunk_attention_config is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ({"rope_scaling": {"type": "yarn"}}, "needs a factor"),
        ({"rope_scaling": {"factor": 2}}, "needs a rope_type"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "needs a low_freq_factor"),
        ({"rope_parameters": {"full_attention": {}}}, "for each type of layer"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quant_method 'fp8' is not supported"),
        ({"quantization_config": GPTQ | {"bits": 8}}, "gptq with bits 8"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, "gptq with desc_act"),
        ({"quantization_config": GPTQ | {"checkpoint_format": "marlin"}}, "'marlin'"),
        ({"quantization_config": GPTQ | {"lm_head": True}}, "quantized lm_head"),
        ({"quantization_config": AWQ | {"version": "GEMV"}}, "awq with the format 'gemv'"),
        ({"quantization_config": AWQ | {"group_size": 256}}, "group_size 256"),
        ({"quantization_config": AWQ | {"modules_to_not_convert": ["mlp"]}}, "modules_to_not_convert"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, change, message):
    assert message in refusal(tmp_path, QWEN_72B | change)


def test_settings_that_contradict_the_checkpoint(tmp_path):
    assert "did you mean rope_scaling?" in refusal(tmp_path, QWEN_72B, hf_overrides={"rope-scaling": YARN})
    assert "the checkpoint is awq" in refusal(tmp_path, QWEN_32B_AWQ, quantization="gptq")
    assert "'num_beams'" in refusal(tmp_path, QWEN_72B, override_generation_config={"num_beams": 2})


def test_generation_defaults_and_end_tokens(tmp_path):
    generation = {"eos_token_id": [7, 9], "repetition_penalty": 1.05, "top_k": 20, "top_p": None, "do_sample": True}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation), encoding="utf-8-sig")
    config = QWEN_72B | {"eos_token_id": 5}
    checkpoint = opened(tmp_path, config)
    assert (checkpoint.generation, checkpoint.end_token_ids) == ({"repetition_penalty": 1.05, "top_k": 20}, {5, 7, 9})
    plain = opened(tmp_path, config, generation_config="vllm", override_generation_config={"temperature": 0.5})
    assert (plain.generation, plain.end_token_ids) == ({"temperature": 0.5}, {5, 7, 9})


def test_a_folder_that_is_no_checkpoint(tmp_path):
    assert "config.json: No such file" in refusal(tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "config.json is not valid JSON" in refusal(tmp_path)
    assert "is a file" in refusal(tmp_path / "config.json")
    write_config(tmp_path, QWEN_72B)
    assert "model.safetensors is missing" in refusal(tmp_path)
    assert opened(tmp_path, load_format="dummy").shape.layers == 80


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, -1])
def test_a_truncated_shard_is_named(tmp_path, kept_bytes):
    shard = sorted(write_checkpoint(tmp_path, shard_size="400KB").glob("*.safetensors"))[2]
    os.truncate(shard, kept_bytes % shard.stat().st_size)
    assert f"{shard} is truncated" in refusal(tmp_path)
    shard.unlink()
    assert f"{shard} is missing" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("quantization", "name", "change", "message"),
    [
        (None, "lm_head.weight", None, "lacks the tensor lm_head.weight, and tie_word_embeddings is false"),
        (None, "model.layers.1.self_attn.k_proj.bias", None, "lacks the tensor model.layers.1.self_attn.k_proj.bias"),
        (
            None,
            "model.layers.0.mlp.up_proj.weight",
            lambda tensor: tensor.T,
            "[144, 256], but config.json implies [256, 144]",
        ),
        (None, "model.norm.weight", lambda tensor: tensor.char(), "has the type I8"),
        (
            "awq",
            "model.layers.0.mlp.up_proj.qzeros",
            lambda tensor: tensor[1:],
            "[8, 32], but config.json implies [9, 32]",
        ),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, quantization, name, change, message):
    file = write_checkpoint(tmp_path, "qwen2", quantization=quantization) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    original = tensors.pop(name)
    save_file(tensors | ({name: change(original).contiguous()} if change else {}), file)
    problem = refusal(tmp_path)
    assert message in problem and name in problem
