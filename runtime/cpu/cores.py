"""The host's cores, shared among its ranks."""

import os

from rankguard.spec.cgroups import cpu_quota


def allowed_cores() -> list[int]:
    """The affinity mask, cut to the cgroup's quota: threads beyond that would only be throttled."""
    cores = sorted(os.sched_getaffinity(0))
    quota = cpu_quota()
    return cores if quota >= len(cores) else cores[: max(1, round(quota))]


def cores_of(local_rank: int, local_ranks: int) -> list[int]:
    """Shares differ by at most one core. Ranks that outnumber the cores get one each, in turn."""
    cores = allowed_cores()
    if local_ranks >= len(cores):
        return [cores[local_rank % len(cores)]]
    return cores[len(cores) * local_rank // local_ranks : len(cores) * (local_rank + 1) // local_ranks]
