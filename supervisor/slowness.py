"""Measures how much longer each rank takes for its share of the work than the others take for theirs.

A rank times its own work between collectives. So nothing that it waits for counts against it: its peers, the front, a
network or a grammar. Neither does sampling, the first rank's log-probabilities, or time in which it had no core.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from rankguard.rpc.messages import Result
from rankguard.scheduler.scheduler import Plan, StepRule
from rankguard.spec.deployment import Deployment
from rankguard.supervisor.pace import Pace

# A device at half speed shows as a little less than 2, and a core that shares its caches with a neighbour as up to 1.5.
SLOW, RECOVERED = 1.7, 1.25
WINDOW_SECONDS = 1.0  # Also the most that an idle gap counts for.
LEAST_SLOW_SECONDS = 10.0
RECENT_WINDOWS = 11  # A finding gives their median.


class Finding(NamedTuple):
    rank: int
    slowdown: float
    seconds: float  # For how long it has been slow.
    lost_seconds: float  # How much of that time the others spent waiting for it.


class Slowness:
    """Judges windows of steps, for one placement. A rank must be slow in every window, for long enough."""

    def __init__(self, deployment: Deployment, threads: Sequence[int]) -> None:
        self.slowdowns = [1.0] * len(threads)  # In the last window.
        self._threads = threads
        self._paces = _paces(deployment)
        self._runs: dict[int, _Run] = {}  # By rank.
        self._window, self._stepped_at = _Window(len(threads)), -WINDOW_SECONDS
        self._typical = Plan(StepRule(0))

    def note_step(self, plan: Plan, results: Sequence[Result], now: float) -> bool:
        """Returns whether this step has closed a window."""
        window, idle = self._window, max(0, plan.started_at - self._stepped_at)
        window.seconds += now - plan.started_at + min(idle, WINDOW_SECONDS)
        window.steps, self._stepped_at = window.steps + 1, now
        window.tokens += plan.tokens
        window.logit_rows += plan.logit_rows
        window.attended += plan.attended
        for result in results:
            window.computed[result.rank] += result.computed_seconds
            window.starved[result.rank] += result.starved_seconds
        if window.seconds < WINDOW_SECONDS or len(results) == 1:
            return False
        self._close(window)
        self._window = _Window(len(results))
        return True

    def finding(self) -> Finding | None:
        """The slowest rank, of those that have been slow for long enough."""
        findings = (
            Finding(rank, median_low(run.recent), run.seconds, run.lost_seconds)
            for rank, run in self._runs.items()
            if run.certain_seconds >= LEAST_SLOW_SECONDS
        )
        return max(findings, key=lambda finding: finding.slowdown, default=None)

    def speedup(self, finding: Finding, deployment: Deployment) -> float:
        """How much faster the recent steps would run as `deployment`, on devices as fast as the other ranks'."""
        now = finding.slowdown * self._paces[finding.rank].operations(self._typical)
        return now / max(pace.operations(self._typical) for pace in _paces(deployment))

    def _close(self, window: "_Window") -> None:
        self._typical = typical = window.typical_step()
        work = [pace.operations(typical) / threads for pace, threads in zip(self._paces, self._threads, strict=True)]
        for rank, computed in enumerate(window.computed):
            # A step has fixed costs too, so a rank with less work than another is not expected to be quicker.
            expected = median_low(
                seconds * max(1, work[rank] / work[other])
                for other, seconds in enumerate(window.computed)
                if other != rank
            )
            own = max(0, computed - window.starved[rank])
            self.slowdowns[rank] = slowdown = own / expected if expected else 1.0
            if slowdown >= SLOW:
                self._runs.setdefault(rank, _Run()).extend(window.seconds, slowdown, own - expected)
            else:
                self._runs.pop(rank, None)


class _Window:
    def __init__(self, ranks: int) -> None:
        self.seconds = 0.0
        self.steps = self.tokens = self.logit_rows = self.attended = 0
        self.computed, self.starved = [0.0] * ranks, [0.0] * ranks

    def typical_step(self) -> Plan:
        tokens, rows, attended = (total // self.steps for total in (self.tokens, self.logit_rows, self.attended))
        return Plan(StepRule(0), tokens=tokens, logit_rows=rows, attended=attended)


class _Run:
    """The windows in a row in which one rank was slow."""

    def __init__(self) -> None:
        self.seconds = self.lost_seconds = self._first_seconds = 0.0
        self.certain_seconds = 0.0  # Without the first window and the last, which the slowdown may not have filled.
        self.recent: deque[float] = deque(maxlen=RECENT_WINDOWS)

    def extend(self, seconds: float, slowdown: float, lost_seconds: float) -> None:
        self._first_seconds = self._first_seconds or seconds
        self.certain_seconds = self.seconds - self._first_seconds
        self.seconds += seconds
        self.lost_seconds += lost_seconds
        self.recent.append(slowdown)


def _paces(deployment: Deployment) -> list[Pace]:
    return [Pace(deployment, shard) for shard in deployment.shards]
