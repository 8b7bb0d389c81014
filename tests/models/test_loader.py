import os
import shutil

import pytest
import torch

from rankguard.kernels.reference_backend import ReferencePacking
from rankguard.runtime.weights.checksums import Checksums
from rankguard.runtime.weights.loader import load_weights
from rankguard.spec.errors import SetupError
from rankguard.spec.memory.footprint import footprint
from tests.models.in_process import HostDevice, backend, deployment_of, load, logits
from tests.support import reference
from tests.support.checkpoints import rewrite, write_checkpoint

IDS = list(range(5, 45))
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def test_a_filled_region_is_mapped_without_the_checkpoint(tmp_path):
    deployment = deployment_of(write_checkpoint(tmp_path / "model", "qwen3"), 2)
    device, shares = HostDevice(ReferencePacking("float32")), []
    first, region = load_weights(deployment, 1, device, None, shares.append)
    shutil.rmtree(tmp_path / "model")
    second, _ = load_weights(deployment, 1, device, region.descriptor, shares.append)
    os.close(region.descriptor)
    assert shares == sorted(shares) and shares[0] < 0.5 and shares[-1] == 1
    old, new = first.sublayers[2].block.params, second.sublayers[2].block.params
    assert new.rope.data_ptr() != old.rope.data_ptr()
    assert torch.equal(new.rope, old.rope) and torch.equal(new.key_norm, old.key_norm)
    assert all(torch.equal(part, first.head.parts[name]) and part.any() for name, part in second.head.parts.items())


@pytest.mark.parametrize(
    ("change", "held_once"),
    [
        (lambda tensors: None, True),
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}), True),
        (lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}), True),
        (lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0)}), False),
    ],
    ids=["no head", "the same head", "only the head", "another head"],
)
def test_tied_embeddings(tmp_path, change, held_once):
    rewrite(write_checkpoint(tmp_path, tie_word_embeddings=True), change)
    deployment = deployment_of(tmp_path, 2)
    weights, _ = load(deployment, 0, ReferencePacking("float32"))
    assert (weights.head is weights.embedding) == held_once
    torch.testing.assert_close(logits(deployment, IDS, [40]), reference.logits(tmp_path, IDS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("quantization", [None, "awq", "fp8 block", "fp8 tensor", "modelopt nvfp4"])
def test_dummy_weights_are_one_model_at_any_size_and_follow_the_seed(tmp_path, quantization):
    sizes = {"head_dim": 16, "hidden_size": 144, "intermediate_size": 192, "group_size": 48}
    write_checkpoint(tmp_path, "glm4_moe", quantization=quantization, **sizes)
    (tmp_path / "model.safetensors").unlink()
    one, two, three, reseeded = (
        logits(deployment_of(tmp_path, ranks, load_format="dummy", seed=seed), IDS, [40])
        for ranks, seed in ((1, 0), (2, 0), (3, 0), (1, 1))
    )
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)
    torch.testing.assert_close(three, one, atol=1e-4, rtol=0)
    assert len(set(one.argmax(1).tolist())) > 3
    assert not torch.allclose(reseeded, one, atol=0.1)


@pytest.mark.parametrize("kernels", ["cpu", "triton"])
@pytest.mark.parametrize(
    "how",
    [
        {"tie_word_embeddings": True},
        {"family": "qwen2", "quantization": "gptq"},
        {"family": "gemma3_text"},
        *(
            {"family": "glm4_moe", "n_routed_experts": 32, "quantization": method, "unquantized": ["o_proj"]}
            for method in ("fp8 block", "fp8 tensor", "modelopt nvfp4")
        ),
    ],
)
def test_the_plan_knows_the_size_of_the_region(tmp_path, how, kernels):
    deployment = deployment_of(write_checkpoint(tmp_path, hidden_size=288, head_dim=32, **how), 2, dtype="float16")
    for rank in range(2):
        _, region = load(deployment, rank, backend(kernels, "float16")[0])
        assert footprint(deployment, rank).weight_bytes == pytest.approx(len(region.data), rel=0.02)


def test_groups_that_are_out_of_order_are_refused(tmp_path):
    name = "model.layers.1.mlp.down_proj.g_idx"
    rewrite(write_checkpoint(tmp_path, quantization="gptq"), lambda all: all.update({name: all[name].flip(0)}))
    with pytest.raises(SetupError, match=f"{name} is out of order"):
        load(deployment_of(tmp_path, 1), 0, ReferencePacking("float32"))


def test_a_shard_that_is_cut_after_the_start_is_named(tmp_path):
    deployment = deployment_of(write_checkpoint(tmp_path), 1)
    os.truncate(tmp_path / "model.safetensors", 100_000)
    with pytest.raises(SetupError, match=r"model\.safetensors is truncated"):
        load(deployment, 0, ReferencePacking("float32"))


@pytest.mark.parametrize("how", ["renamed", "overwritten", "renamed and put back"])
def test_a_file_that_changes_under_a_rank_is_refused(tmp_path, how):
    file, other = (write_checkpoint(tmp_path / str(seed), seed=seed) / "model.safetensors" for seed in (0, 1))
    deployment, shares = deployment_of(file.parent, 1), []

    def change(share):
        if not shares and how == "overwritten":
            with file.open("r+b") as target:
                target.write(other.read_bytes())
        elif not shares:
            (tmp_path / "old").hardlink_to(file)
            other.replace(file)
        elif share == 1 and how == "renamed and put back":
            (tmp_path / "old").replace(file)
        shares.append(share)

    with pytest.raises(SetupError, match=f"{file} changed while the model was loading"):
        load_weights(deployment, 0, HostDevice(ReferencePacking("float32")), None, change)


def test_ranks_have_the_same_version_only_if_they_read_the_same_file(tmp_path):
    def version(rank):
        return Checksums(load(deployment, rank, ReferencePacking("float32"))[1].data).files_version

    file, other = (write_checkpoint(tmp_path / str(seed), seed=seed) / "model.safetensors" for seed in (0, 1))
    deployment = deployment_of(file.parent, 2)
    assert (first := version(0)) == version(1)
    other.replace(file)
    assert version(1) != first


def test_a_single_file_that_appears_beside_the_shards_is_refused(tmp_path):
    deployment = deployment_of(write_checkpoint(tmp_path, shard_size="1MB"), 1)
    other = write_checkpoint(tmp_path / "other", seed=1) / "model.safetensors"
    with pytest.raises(SetupError, match=r"model\.safetensors changed while"):
        load_weights(
            deployment, 0, HostDevice(ReferencePacking("float32")), None, lambda _: shutil.copy(other, tmp_path)
        )
