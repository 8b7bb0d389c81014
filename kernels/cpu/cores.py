"""Which cores this process may use, and each rank's share of them."""

import math
import os
from pathlib import Path


def allowed_cores() -> list[int]:
    """The affinity mask, cut to the cgroup's quota: threads beyond that would only be throttled."""
    cores = sorted(os.sched_getaffinity(0))
    quota = cgroup_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    return cores if quota >= len(cores) else cores[: max(1, round(quota))]


def cores_of(local_rank: int, local_ranks: int) -> list[int]:
    """Shares differ by at most one core. Ranks that outnumber the cores get one each, in turn."""
    cores = allowed_cores()
    if local_ranks >= len(cores):
        return [cores[local_rank % len(cores)]]
    return cores[len(cores) * local_rank // local_ranks : len(cores) * (local_rank + 1) // local_ranks]


def cgroup_quota(membership: Path, root: Path) -> float:
    """In cores: the tightest limit on this process's cgroup or any above it, in version 1 or 2."""
    quota = math.inf
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / controllers / level
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_text(folder / name) for name in names).split()
            if len(numbers) == 2 and numbers[0].isdigit():
                quota = min(quota, int(numbers[0]) / int(numbers[1]))
    return quota


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
