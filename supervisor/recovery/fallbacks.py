"""What runs in place of an optional part that a starting group could not prove. `groups.py` remembers which failed.

The optional parts are each family of CUDA graphs, NVLS and the small all-reduce.
"""

from collections.abc import Mapping
from logging import INFO, WARNING

from msgspec.structs import replace

from rankguard.spec.kernel_choices import NVLS, SMALL_ALL_REDUCE, Fallback, KernelChoices, SmallAllReduce
from rankguard.supervisor.cluster import Placement
from rankguard.supervisor.detection import Verdict
from rankguard.supervisor.events import Log


def is_failed_proof(verdict: Verdict) -> bool:
    """Whether the part that the group was proving is to blame for the failure.

    A graph capture or torch's rendezvous may hang with the GIL held, which looks like a freeze, so a freeze counts
    against those parts. NCCL releases the GIL, so a freeze does not count against NVLS.
    """
    was_killed = verdict.cause == "exited" and not verdict.crashed
    is_outside_fault = verdict.is_from_outside if verdict.proving == NVLS else was_killed
    is_hardware_fault = verdict.cause in ("device_lost", "host_lost") or verdict.cuts
    return bool(verdict.proving) and not is_outside_fault and not is_hardware_fault


def without_parts(placement: Placement, reasons: Mapping[str, str]) -> Placement:
    kernels = placement.deployment.kernels
    for part, reason in reasons.items():
        if part == SMALL_ALL_REDUCE:
            kernels = replace(kernels, small_all_reduce=SmallAllReduce(reason=reason, has_failed=True))
        else:
            kernels = kernels.falling_back(_fallback(part, reason))
    return with_kernels(placement, kernels)


def with_kernels(placement: Placement, kernels: KernelChoices) -> Placement:
    return replace(placement, deployment=replace(placement.deployment, kernels=kernels))


def log_failed_part(part: str, reason: str) -> Log:
    if part == SMALL_ALL_REDUCE:  # This part is only a candidate, so doing without it deserves no warning.
        return Log(INFO, str(SmallAllReduce(reason=reason, has_failed=True)))
    return Log(WARNING, str(_fallback(part, reason)))


def _fallback(part: str, reason: str) -> Fallback:
    if part == NVLS:
        return Fallback(part, "nccl", f"a group could not connect with it ({reason})")
    return Fallback(part, "eager", reason)
