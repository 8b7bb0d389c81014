"""The CPU sampler against its reference."""

import pytest
import torch

from rankguard.kernels import reference
from rankguard.kernels.cpu.backend import CpuBackend
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.kernels.ops import SamplingBatch
from tests.kernels.harness import assert_samples_like_reference, make_deployment, nan_cache, random_decoder


def make_sampler(vocab):
    deployment = make_deployment(vocab=vocab, hidden=16, layers=1)
    decoder = random_decoder(deployment, 0, CpuPacking("float32"))
    return CpuBackend(deployment, 0, decoder, nan_cache(deployment, 0), threads=2)


@pytest.mark.parametrize(("vocab", "repeats"), [(1, 1), (7, 10), (64, 10), (203, 20), (49152, 1)])
def test_samples_equal_the_references(vocab, repeats):
    assert_samples_like_reference(make_sampler(vocab), vocab, repeats)


@pytest.mark.parametrize("vocab", [1, 64, 203, 5003])
def test_masks_ban_what_the_reference_bans(vocab):
    generator = torch.Generator().manual_seed(vocab)
    words = torch.tensor([0, -1, 1, -(2**31), 0x5A5A00FF], dtype=torch.int32)
    masks = words[torch.randint(len(words), (4, 1 + -(-vocab // 32)), generator=generator)]
    masks[:, 0], masks[0, 1:] = torch.tensor([4, 0, 2, 1]), 0
    expected = torch.randn(6, vocab, generator=generator)
    make_sampler(vocab).mask(logits := expected.clone(), masks)
    reference.mask_logits(expected, masks)
    assert torch.equal(logits, expected) and logits[4].isinf().all()


@pytest.mark.parametrize(
    "sampling_params", [(0, 0, 1, 0), (1, 0, 1, 0), (1, 3, 1, 0), (1, 0, 0.5, 0), (1e30, 4, 0.9, 0.5)]
)
def test_odd_values_are_read_as_the_reference_reads_them(sampling_params):
    values = torch.tensor([torch.nan, -torch.inf, 0.0, -0.0, 1e-42, -1.0, -1e30, 2.0, torch.inf])
    generator = torch.Generator().manual_seed(0)
    logits = torch.cat([values[torch.randint(kinds, (20, 45), generator=generator)] for kinds in range(1, 10)])
    sampling = SamplingBatch(
        torch.tensor([sampling_params] * len(logits)).float(), torch.arange(2 * len(logits)).view(-1, 2)
    )
    assert make_sampler(45).sample(logits, sampling).tolist() == reference.sample(logits, sampling).tolist()
