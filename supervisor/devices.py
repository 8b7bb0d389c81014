"""Which devices are in use, which are set aside, and when each of those is worth another try. No I/O."""

from collections import defaultdict, deque
from dataclasses import dataclass

from rankguard.supervisor.cluster import Slot
from rankguard.supervisor.pace import back_off

FAULTS_IN_A_ROW = 2  # With no request in the step, and no commit between them.
FAULTS_IN_WINDOW, WINDOW_SECONDS = 5, 600.0


@dataclass
class Absence:
    reason: str
    since: float  # Unix time.
    probe_at: float
    failed_probes: int = 0


class DevicePool:
    def __init__(self, slots: list[Slot], full_size: int) -> None:
        self.slots = slots
        self.full_size = full_size
        self.aside: dict[Slot, Absence] = {}
        self._faults: defaultdict[Slot, deque[float]] = defaultdict(lambda: deque(maxlen=FAULTS_IN_WINDOW))
        self._faults_in_a_row: dict[Slot, int] = {}
        self._returned_at: dict[Slot, float] = {}
        self._relapses: dict[Slot, int] = {}

    def sound(self) -> list[Slot]:
        return [slot for slot in self.slots if slot not in self.aside]

    def note_commit(self) -> None:
        self._faults_in_a_row.clear()

    def note_fault(self, slot: Slot, now: float, *, unprovoked: bool) -> bool:
        """Counts an error or a corrupt result, and says whether the device keeps giving them."""
        faults = self._faults[slot]
        faults.append(now)
        self._faults_in_a_row[slot] = self._faults_in_a_row.get(slot, 0) + unprovoked
        frequent = len(faults) == FAULTS_IN_WINDOW and now - faults[0] < WINDOW_SECONDS
        return frequent or self._faults_in_a_row[slot] >= FAULTS_IN_A_ROW

    def note_other_fault(self) -> None:
        """Errors that come mixed with kills and freezes point at the context, and not at one device."""
        self._faults.clear()

    def pardon(self, slot: Slot) -> None:
        """Its last fault has turned out to be a request's."""
        if self._faults[slot]:
            self._faults[slot].pop()

    def set_aside(self, slot: Slot, reason: str, now: float, unix_time: float) -> None:
        """A device that fails again soon after its return stays away four times as long, so the server cannot flap."""
        if slot in self.aside:
            return
        relapsed = slot in self._returned_at and now - self._returned_at[slot] < WINDOW_SECONDS
        self._relapses[slot] = self._relapses[slot] + 1 if relapsed else 0
        wait = back_off(self._relapses[slot] + 1, first=2, longest=WINDOW_SECONDS, growth=4)
        self.aside[slot] = Absence(reason, unix_time, now + wait)
        self._faults.pop(slot, None)
        self._faults_in_a_row.pop(slot, None)

    def due(self, now: float) -> list[Slot]:
        return [slot for slot, absence in self.aside.items() if absence.probe_at <= now]

    def note_probe(self, slot: Slot, now: float, *, sound: bool) -> None:
        if sound:
            del self.aside[slot]
            self._returned_at[slot] = now
        else:
            absence = self.aside[slot]
            absence.failed_probes += 1
            absence.probe_at = now + back_off(absence.failed_probes, first=1, longest=15, growth=1.5)
