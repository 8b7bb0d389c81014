"""The memory that CPU ranks have on this host."""

import platform

import psutil

from rankguard.spec.cgroups import memory_limits
from rankguard.spec.deployment import DeviceReport


def host_report() -> DeviceReport:
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    # The tightest limit counts, among this cgroup and its parents, MemoryHigh included.
    for limit, used in memory_limits():
        total, free = min(total, limit), min(free, max(0, limit - used))
    return DeviceReport(kind="cpu", name=f"this {platform.machine()} host", total_bytes=total, free_bytes=free)
