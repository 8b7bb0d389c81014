"""Stragglers: whether the group leaves a device that is slow, or serves on with it.

    a rank is slow, and                                      then
    no spare or smaller group would be clearly faster        it is reported once, until it has recovered
    a spare would be                                         a move, once the spare has loaded its share
    a smaller group would be                                 a move, once the slowness has cost as much as the move will

A move is a verdict like any other: the group is fenced, and the device is set aside.

Invariants:
1. A group is fenced for a slow rank only if the next is expected to be WORTH_A_MOVE times as fast, and can serve
   requests as long.
2. A slow rank is reported once for as long as it stays slow.
"""

from collections.abc import Collection, Sequence
from logging import WARNING

from msgspec import Struct

from rankguard.supervisor import events as ev
from rankguard.supervisor.cluster import Device
from rankguard.supervisor.detection import Verdict

WORTH_A_MOVE = 1.25  # Less could be an error of the estimate.


class Stragglers(Struct, kw_only=True):
    reported: frozenset[Device] = frozenset()
    move: Verdict | None = None  # Decided, and yet to be made.
    is_preloading: bool = False

    def note_slow(
        self, slow: ev.RankSlow, epoch: int, device: Device, healthy: Sequence[Device], now: float
    ) -> list[ev.Action]:
        finding = slow.finding
        detail = f"it has taken {finding.slowdown:.1f} times as long as the other ranks, for {finding.seconds:.0f} s"
        since = now - finding.seconds
        if self.move:
            return []
        if slow.speedup < WORTH_A_MOVE:
            if device in self.reported:
                return []
            self.reported |= {device}
            why = "would be no faster" if slow.speedup else "could not serve in its place"
            return [
                ev.ReportSlow(
                    epoch, Verdict("slow", finding.rank, f"{detail}; serving on, as the other devices {why}", since)
                )
            ]
        if slow.has_spare or finding.lost_seconds >= slow.load_seconds:
            self.move, self.is_preloading = Verdict("slow", finding.rank, detail, since), slow.has_spare
        if not self.is_preloading:
            return []
        log = ev.Log(WARNING, f"rank {finding.rank} is slow, so a spare is loading its share: {detail}")
        return [log, ev.Preload([other for other in healthy if other != device])]

    def note_recovered(self, devices: Collection[Device]) -> None:
        self.reported = self.reported.difference(devices)

    def note_preloaded(self, spare_works: bool) -> None:
        """Without the spare, the next finding is weighed afresh."""
        self.move, self.is_preloading = self.move if spare_works else None, False

    def take_due_move(self) -> Verdict | None:
        if self.is_preloading:
            return None
        verdict, self.move = self.move, None
        return verdict

    def forget_placement(self) -> None:
        """A move names a rank, which another placement may have on another device."""
        self.move, self.is_preloading = None, False
