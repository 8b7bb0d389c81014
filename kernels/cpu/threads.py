"""The Python side of a rank's threads: programs of phases, and the team that runs them."""

import ctypes
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.library import Library, library

# Longer than the gaps within a step and between two steps, which a sleep and a wake-up would both lengthen.
SPIN_NS = 300_000


def workspace(*shape: int) -> NDArray[np.float32]:
    """Aligned to a cache line, and backed by memory only where it is used."""
    return torch.empty(shape, dtype=torch.float32).numpy()


@dataclass(frozen=True)
class Phase:
    """`units` tasks for each count in the field `repeats` of a record, all done by the kernel `function`."""

    function: str
    argument: Any
    rows: Any
    repeats: tuple[Any, str]
    units: int = 1
    uneven: bool = False
    code: Library | None = None  # Where the function is, if not with the other kernels.


class Program:
    """Phases that one call runs in order. It keeps alive the records that they point to."""

    def __init__(self, *phases: Phase) -> None:
        self.phases = phases
        self._records = (structs.Phase * len(phases))(*map(_record, phases))
        self.address, self.length = ctypes.addressof(self._records), len(phases)


class Team:
    """The calling thread and its helpers, which stay in compiled code, without the GIL, until the team is dropped."""

    def __init__(self, threads: int, step: Any, scratch_size: int) -> None:
        self._record = structs.Team(step=ctypes.addressof(step), threads=threads, spin_ns=SPIN_NS)
        self._address = ctypes.addressof(self._record)
        self._scratch = workspace(scratch_size)
        self._scratch_address = structs.address_of(self._scratch)
        self._run = library().function("run_phases", 5)
        for _ in range(threads - 1):
            arguments = self._record, workspace(scratch_size)
            threading.Thread(target=_help, args=arguments, name="kernels", daemon=True).start()
        weakref.finalize(self, _dismiss, library().function("dismiss_team", 1), self._record)

    def run(self, program: Program, delta: int = 0) -> None:
        self._run(self._address, program.address, program.length, delta, self._scratch_address)


def _record(phase: Phase) -> Any:
    return structs.Phase(
        function=(phase.code or library()).address(phase.function),
        argument=ctypes.addressof(phase.argument),
        rows=ctypes.addressof(phase.rows),
        repeats=structs.field_address(*phase.repeats),
        units=phase.units,
        uneven=phase.uneven,
    )


def _help(team: Any, scratch: NDArray[np.float32]) -> None:
    library().function("help_team", 2)(ctypes.addressof(team), structs.address_of(scratch))


def _dismiss(dismiss: Callable[[int], None], team: Any) -> None:
    dismiss(ctypes.addressof(team))
