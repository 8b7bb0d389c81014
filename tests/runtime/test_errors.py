import pytest

from rankguard.runtime.device import CommunicatorError
from rankguard.runtime.process.errors import classify


@pytest.mark.parametrize(
    "words",
    [
        "an illegal memory access was encountered",
        "misaligned address",
        "unspecified launch failure",
        "an illegal instruction was encountered",
        "uncorrectable ECC error encountered",
        "uncorrectable NVLink error detected during the execution",
    ],
)
@pytest.mark.parametrize("kind", [RuntimeError, CommunicatorError])
def test_a_cards_fault_makes_the_cache_suspect(kind, words):
    assert classify(kind(f"CUDA error: {words}")) == "illegal_access"


def test_a_librarys_own_words_count_only_if_the_card_has_faulted():
    error = RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`")
    assert (classify(error), classify(error, device_has_faulted=True)) == ("error", "illegal_access")
