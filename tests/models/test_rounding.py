"""--quantization int8 and fp8, against transformers on weights that the test has rounded itself."""

import pytest
import torch

from rankguard.spec.errors import SetupError
from tests.models import in_process
from tests.models.test_families import IDS, SMALL, STOPS, assert_matches, interpreter  # noqa: F401
from tests.support.checkpoints import rewrite, write_checkpoint

MODELS = {
    "tied": {"tie_word_embeddings": True, "attention_bias": True, "vocab_size": 517, **SMALL},
    "odd MLP": {"intermediate_size": 203},
    "linear and experts": {"family": "qwen3_5_moe_text", "dtype": "bfloat16", **SMALL},
    "latent": {"family": "deepseek_v3"},
}


def rounded(weight, kind):
    scales = (weight.float().abs().amax(1, keepdim=True) / (127 if kind == "int8" else 448)).clamp(min=1e-20)
    codes = weight.float() / scales
    return (codes.round() if kind == "int8" else codes.to(torch.float8_e4m3fn).float()) * scales


def with_dequantized_copy(folder, name, kind, has_rounded_head):
    def round_matrices(tensors):
        heads = ("lm_head.weight" if "lm_head.weight" in tensors else "embed_tokens.weight",) * has_rounded_head
        for key, weight in tensors.items():
            is_matrix = key.endswith(("_proj.weight", "_qkv.weight", "_z.weight", "_mqa.weight")) and "kv_b" not in key
            is_rounded = key.endswith(heads) or (is_matrix and not any(size % 16 for size in weight.shape))
            tensors[key] = rounded(weight, kind) if is_rounded else weight.float()

    model, dequantized = (write_checkpoint(folder / each, **MODELS[name]) for each in ("model", "dequantized"))
    return model, rewrite(dequantized, round_matrices)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("name", MODELS)
def test_cpu_kernels(tmp_path, name, kind):
    model, dequantized = with_dequantized_copy(tmp_path, name, kind, has_rounded_head=kind == "int8")
    for ranks in (1, 3):
        assert_matches(
            in_process.logits(in_process.deployment_of(model, ranks, quantization=kind), IDS, STOPS), dequantized
        )
    with pytest.raises(AssertionError, match="not close"):
        assert_matches(in_process.logits(in_process.deployment_of(model, 1), IDS, STOPS), dequantized)


@pytest.mark.slow
def test_triton_kernels(tmp_path, interpreter):  # noqa: F811
    model, dequantized = with_dequantized_copy(tmp_path, "linear and experts", "int8", has_rounded_head=False)
    deployment = in_process.deployment_of(model, 1, in_process.CARD, quantization="int8", kv_cache_memory_bytes=2**22)
    assert_matches(interpreter.submit(in_process.logits, deployment, IDS, STOPS, "triton").result(), dequantized)


def test_a_checkpoint_that_is_quantized_is_not_rounded_again(tmp_path):
    with pytest.raises(SetupError, match="--quantization is int8, but the checkpoint is awq"):
        in_process.deployment_of(write_checkpoint(tmp_path, quantization="awq"), 1, quantization="int8")
