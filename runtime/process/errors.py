"""What a rank's exception means, and one line that says it."""

import errno

from rankguard.rpc.messages import RankErrorKind
from rankguard.runtime.device import CommunicatorError, DeviceError
from rankguard.runtime.known_answer import WrongArithmeticError
from rankguard.runtime.weights.checksums import DamagedWeightsError
from rankguard.spec.errors import SetupError
from rankguard.spec.layout_version import OutdatedError

SUMMARY_CHARACTERS = 400
# CUDA's messages for faults of a kernel or a card that may have corrupted memory.
_MAY_CORRUPT_MEMORY = (
    "illegal memory access",
    "misaligned address",
    "illegal instruction",
    "unspecified launch failure",
    "uncorrectable",
    "hardware stack error",
    "invalid program counter",
)


def classify(error: Exception, *, device_has_faulted: bool = False) -> RankErrorKind:
    """cuBLAS and NCCL report a card's fault in their own words, so the caller also asks the device."""
    text = str(error).lower()
    if isinstance(error, SetupError):
        return "outdated" if isinstance(error, OutdatedError) else "setup"
    if isinstance(error, DamagedWeightsError):
        return "damaged_weights"
    if isinstance(error, WrongArithmeticError):
        return "wrong_arithmetic"
    if isinstance(error, DeviceError):
        return "device"
    if device_has_faulted or any(words in text for words in _MAY_CORRUPT_MEMORY):
        return "illegal_access"
    if isinstance(error, CommunicatorError):
        return "communicator"
    # torch's host allocator and the CUDA libraries raise plain RuntimeErrors.
    wording = any(words in text for words in ("out of memory", "can't allocate memory", "alloc_failed"))
    if wording or isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return "out_of_memory"
    return "error"


def summarize(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    is_ours = isinstance(error, SetupError | DeviceError | DamagedWeightsError | WrongArithmeticError)
    return line if is_ours else f"{type(error).__name__}: {line}"[:SUMMARY_CHARACTERS]
