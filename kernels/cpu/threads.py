"""The Python side of a rank's threads: programs of phases, and the team that runs them."""

import ctypes
import mmap
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.library import library

# How long an idle thread spins. This outlasts the gaps within and between steps, which sleeping would lengthen.
SPIN_NS = 300_000
THREAD_NAME = "kernels"


def workspace(size: int) -> structs.Floats:
    """A float32 buffer, aligned to a cache line, whose pages take memory only once they are used."""
    return torch.empty(size, dtype=torch.float32).numpy()


@dataclass(frozen=True)
class Phase:
    """One kernel's tasks in a program. Their number is `units` times a record's field, which `repeats` names."""

    function: str
    argument: Any
    rows: Any
    repeats: tuple[Any, str]
    units: int = 1
    uneven: bool = False

    def record(self) -> structs.Phase:
        function, (owner, field) = library().address(self.function), self.repeats
        repeats = ctypes.addressof(owner) + getattr(type(owner), field).offset
        argument, rows = ctypes.addressof(self.argument), ctypes.addressof(self.rows)
        return structs.Phase(function, argument, rows, repeats, self.units, self.uneven)


class Program:
    """Phases that one call runs in order. The program keeps alive the records that they point to."""

    def __init__(self, *phases: Phase) -> None:
        self.phases = phases
        self._records = (structs.Phase * len(phases))(*map(Phase.record, phases))
        self.address = ctypes.addressof(self._records)


class Team:
    """The calling thread and its helpers, which stay in compiled code, without the GIL, until the team is dropped."""

    def __init__(self, threads: int, step: Any, scratch_size: int) -> None:
        self._record = structs.Team(step=ctypes.addressof(step), threads=threads, spin_ns=SPIN_NS)
        self._address = ctypes.addressof(self._record)
        self._scratch = workspace(scratch_size)
        self._scratch_address = structs.address_of(self._scratch)
        self._run = library().function("run_phases", 5)
        for _ in range(threads - 1):
            # The scratch is not a tensor, because a thread that frees one while Python exits aborts the process.
            arguments = "help_team", self._record, mmap.mmap(-1, self._scratch.nbytes, mmap.MAP_PRIVATE)
            threading.Thread(target=_call, args=arguments, name=THREAD_NAME, daemon=True).start()
        weakref.finalize(self, _call, "dismiss_team", self._record)

    def run(self, program: Program, start: int = 0, stop: int | None = None) -> None:
        stop = len(program.phases) if stop is None else stop
        self._run(self._address, program.address, start, stop, self._scratch_address)


def _call(name: str, *memory: Any) -> None:
    """Calls a C function with the addresses of `memory`, which this frame keeps alive until it returns."""
    library().function(name, len(memory))(*map(structs.address_of, memory))
