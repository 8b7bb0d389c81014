"""How long a rank was ready to compute and had no core. This tells a busy host from a slow device."""

import os
import threading
import time
from contextlib import suppress

import psutil

from rankguard.kernels.cpu.threads import THREAD_NAME

OTHERS_SECONDS = 0.25  # The rest costs too much to read in every step.


class Starvation:
    """Made and used by the thread that runs the steps. A kernel that keeps no scheduler statistics gives 0."""

    def __init__(self) -> None:
        helpers = [thread.native_id for thread in threading.enumerate() if thread.name == THREAD_NAME]
        self._own, self._helpers = _open([threading.get_native_id()]), _open(helpers)
        self._cores = os.sched_getaffinity(0)
        self._began = 0.0
        self._others, self._others_at = self._read_others(), time.monotonic()

    def begin(self) -> None:
        self._began = _run_delay(self._own)

    def end(self) -> float:
        """Returns this thread's seconds since `begin`, and now and then what the other sources have added."""
        seconds = _run_delay(self._own) - self._began
        if (since := (now := time.monotonic()) - self._others_at) >= OTHERS_SECONDS:
            before, self._others, self._others_at = self._others, self._read_others(), now
            seconds += min(self._others - before, since)
        return seconds

    def _read_others(self) -> float:
        """The helper threads' waits, and the time that a hypervisor gave our cores to other machines."""
        stolen = sum(times.steal for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self._cores)
        return _run_delay(self._helpers) + float(stolen) / len(self._cores)


def _open(thread_ids: list[int | None]) -> list[int]:
    descriptors = []
    for thread_id in thread_ids:
        with suppress(FileNotFoundError):
            descriptors.append(os.open(f"/proc/self/task/{thread_id}/schedstat", os.O_RDONLY))
    return descriptors


def _run_delay(descriptors: list[int]) -> float:
    """The second field of schedstat is the nanoseconds that the thread has waited on a run queue."""
    return sum(int(os.pread(descriptor, 128, 0).split()[1]) for descriptor in descriptors) / 1e9
