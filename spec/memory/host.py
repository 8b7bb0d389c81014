"""The memory that CPU ranks have on this host."""

import platform
from pathlib import Path

import psutil

from rankguard.spec.deployment import DeviceReport

# A container sees its own limit at the root of the hierarchy: that of cgroup v2, then that of v1.
_LIMIT_FILES = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def host_report() -> DeviceReport:
    memory = psutil.virtual_memory()
    texts = [file.read_text().strip() for file in _LIMIT_FILES if file.exists()]
    total = min([memory.total, *(int(text) for text in texts if text.isdigit())])
    name = f"this {platform.machine()} host"
    return DeviceReport(kind="cpu", name=name, total_bytes=total, free_bytes=min(total, memory.available))
