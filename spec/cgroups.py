"""The limits of this process's cgroup and of those above it, in version 1 or 2."""

import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quota() -> float:
    """The tightest CPU quota, in cores."""
    quota = math.inf
    for folder in _folders("cpu"):
        numbers = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(numbers) == 2 and numbers[0].isdigit():
            quota = min(quota, int(numbers[0]) / int(numbers[1]))
    return quota


def memory_limits() -> Iterator[tuple[int, int]]:
    """Each limit of this cgroup and of its parents, with the bytes that count against it and cannot be reclaimed.

    `memory.high` (systemd's MemoryHigh) counts as a limit, since a process crawls once it is past that.
    """
    for folder in _folders("memory"):
        words = _words(folder, "memory.stat")
        usage = dict(zip(words[::2], words[1::2], strict=True))
        # Version 1 has a `shmem` too, which leaves out the groups below.
        names = ("total_rss", "total_shmem") if "total_rss" in usage else ("anon", "shmem")
        used = sum(int(usage.get(name, 0)) for name in names)
        limits = _words(folder, "memory.max", "memory.high", "memory.limit_in_bytes")
        yield from ((int(limit), used) for limit in limits if limit.isdigit())


def _folders(controller: str) -> Iterator[Path]:
    """This cgroup and its parents, up to the root, where a container sees its own group whatever the host calls it."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (ROOT / controllers / level for level in (relative, *relative.parents))


def _words(folder: Path, *files: str) -> list[str]:
    return [word for file in files for word in _text(folder / file).split()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
