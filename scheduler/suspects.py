"""Finds a request that kills every group, without failing one that was only nearby."""

from collections import deque
from collections.abc import Mapping

from rankguard.scheduler.request import Request

LONE_DEATHS_TO_CONVICT = 2


class Suspects:
    """A first death is retried as it was. If it repeats, the requests are tried in turns: the newest, then halves.

    A request is cleared only when it gets past the position at which a group died, since after a replay its earlier
    steps succeed again. One that dies alone is convicted when it does so again after a clean probe.
    """

    def __init__(self) -> None:
        self._died_at: dict[Request, int] = {}
        self._trials: deque[list[Request]] = deque()
        self._lone_deaths = 0
        self.probe_next = False

    @property
    def any(self) -> bool:
        return bool(self._died_at) or self.probe_next

    @property
    def on_trial(self) -> list[Request] | None:
        """The only requests that the next step may hold, or None for all."""
        return self._trials[0] if self._trials else None

    @property
    def is_last_chance(self) -> bool:
        return self._lone_deaths > 0

    def repeats(self, positions: Mapping[Request, int]) -> bool:
        return not self._died_at.keys().isdisjoint(positions)

    def note_death(self, positions: Mapping[Request, int]) -> Request | None:
        """Takes the position that each request was being computed up to. Returns a request that is now convicted."""
        if self.probe_next:
            self._lone_deaths = 0  # Groups die without any request, so the deaths so far prove nothing.
        if not positions:
            return None
        repeated = self.repeats(positions)
        self._died_at.update(positions)
        if not self._trials:
            if repeated:
                *others, newest = sorted(positions, key=lambda request: request.times.arrived)
                self._trials.extend(trial for trial in ([newest], others) if trial)
            return None
        trial = self._trials[0]
        if len(trial) > 1:
            self._trials.popleft()
            self._trials.extendleft([trial[: len(trial) // 2], trial[len(trial) // 2 :]])
            return None
        self._lone_deaths += 1
        if self._lone_deaths < LONE_DEATHS_TO_CONVICT:
            self.probe_next = True
            return None
        self._died_at.clear()
        self._trials.clear()
        self._lone_deaths = 0
        return trial[0]

    def note_probe_passed(self) -> None:
        self.probe_next = False

    def clear_survivors(self) -> None:
        self._died_at = {
            request: position
            for request, position in self._died_at.items()
            if not request.finished and request.computed < position
        }
        while self._trials:
            self._trials[0] = [request for request in self._trials[0] if request in self._died_at]
            if self._trials[0]:
                return
            self._trials.popleft()
            self._lone_deaths = 0
