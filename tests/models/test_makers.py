"""Checkpoints that a format's own library wrote, against transformers with the weights as that library rounds them."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.models import in_process
from tests.support import reference
from tests.support.checkpoints import rewrite, write_checkpoint, write_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # The libraries warn of much.

IDS = list(range(50, 91))
SIZES = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "hidden_size": 256}
SIZES |= {"intermediate_size": 384, "moe_intermediate_size": 128}


def random_model(folder, family):
    write_checkpoint(folder, family, **SIZES)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    return model.eval().requires_grad_(False)


def logits_of(model):
    return model(torch.tensor([IDS]), use_cache=False).logits[0]


def assert_served(folder, method, expected, unrounded):
    assert (expected - unrounded).abs().max() > 0.05
    write_tokenizer(folder)
    for ranks in (1, 2, 3):
        deployment = in_process.deployment_of(folder, ranks)
        assert deployment.shape.quant_method == method
        torch.testing.assert_close(in_process.logits(deployment, IDS, [40, 41]), expected, atol=5e-4, rtol=0)


def calibrate(layer):
    """Sets a layer's scales from the range of its weights, which compressed-tensors leaves to its caller."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    how, (rows, columns) = layer.quantization_scheme.weights, layer.weight_scale.view(len(layer.weight_scale), -1).shape
    blocks = layer.weight.view(rows, layer.out_features // rows, columns, -1)
    if (overall := getattr(layer, "weight_global_scale", None)) is not None:
        overall.copy_(generate_gparam(layer.weight.min(), layer.weight.max()))
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), how, overall)
    layer.weight_scale.copy_((scales.half() if how.type == "int" else scales).view_as(layer.weight_scale))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.copy_(zeros.view_as(layer.weight_zero_point))


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16", "W4A16_ASYM", "NVFP4A16", "NVFP4"])
def test_compressed_tensors(tmp_path, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize

    model = random_model(tmp_path / "source", "qwen3")
    unrounded, dequantized = logits_of(model), copy.deepcopy(model)
    ignored = ["lm_head", "re:.*layers.1.*o_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignored))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            calibrate(layer)
            zeros, overall = (getattr(layer, f"weight_{part}", None) for part in ("zero_point", "global_scale"))
            rounded = fake_quantize(layer.weight, layer.weight_scale, zeros, layer.quantization_scheme.weights, overall)
            dequantized.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "saved")
    compressor.update_config(tmp_path / "saved")
    assert_served(tmp_path / "saved", "compressed-tensors", logits_of(dequantized), unrounded)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize("preset", ["FP8_DEFAULT", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4_DEFAULT"])
def test_modelopt(tmp_path, preset, family):
    import modelopt.torch.quantization as modelopt
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = random_model(tmp_path / "source", family)
    unrounded = logits_of(model)
    modelopt.quantize(model, getattr(modelopt, f"{preset}_CFG"), logits_of)
    export_hf_checkpoint(model, export_dir=tmp_path / "saved")
    saved = load_file(tmp_path / "saved/model.safetensors")

    def dequantize(originals):
        for name, original in originals.items():
            if (scales := saved.get(f"{name}_scale")) is None:
                continue
            if (overall := saved.get(f"{name}_scale_2")) is None:
                originals[name] = saved[name].float() * scales.view(-1, 1)
            else:
                packed = NVFP4QTensor(original.shape, torch.float32, saved[name])
                originals[name] = packed.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})
            assert (originals[name] - original).norm() < 0.15 * original.norm()

    dequantized = rewrite(write_checkpoint(tmp_path / "dequantized", family, **SIZES), dequantize)
    assert_served(tmp_path / "saved", "modelopt", reference.logits(dequantized, IDS), unrounded)
