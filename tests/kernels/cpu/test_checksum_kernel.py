import pytest
import torch

from rankguard.kernels import reference
from rankguard.kernels.cpu.backend import CpuBackend
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.kernels.cpu.structs import CHECKSUM_WORDS
from rankguard.runtime.self_check import make_deployment, nan_cache, random_decoder


@pytest.mark.parametrize("width", [4, 1000, CHECKSUM_WORDS, 2 * CHECKSUM_WORDS + 8])
def test_checksums_equal_the_references(width):
    deployment = make_deployment()
    backend = CpuBackend(
        deployment, 0, random_decoder(deployment, 0, CpuPacking("float32")), nan_cache(deployment, 0), 2
    )
    words = torch.randint(-(2**63), 2**63 - 1, (12, 1, width), generator=torch.Generator().manual_seed(width))
    indices = torch.tensor([11, 0, 3, 3, 5, 6, 7, 8, 9, 1], dtype=torch.int32)
    assert torch.equal(backend.checksum(words, indices), reference.checksum(words, indices))
