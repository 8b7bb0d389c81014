"""A clock for deadlines that stands still while the front itself does not run."""

import time
from collections.abc import Callable

WATCH_SECONDS = 0.05
# The most that one gap counts for. This plus the time between two heartbeats is well below any default deadline.
LONGEST_GAP_SECONDS = 0.125


def until_next_watch(now: float) -> float:
    """All watches fall on one beat, so that an idle front wakes once for them all."""
    return (round(now / WATCH_SECONDS) + 1) * WATCH_SECONDS - now


class RunClock:
    """Deadlines are checked every WATCH_SECONDS, so a longer gap between two readings means that the front paused."""

    def __init__(self, wall: Callable[[], float] = time.monotonic) -> None:
        self.wall = wall  # Wall time never stands still, so use it for how long a client waited.
        self._read_at = wall()
        self._seconds = 0.0

    def now(self) -> float:
        wall = self.wall()
        self._seconds += min(wall - self._read_at, LONGEST_GAP_SECONDS)
        self._read_at = wall
        return self._seconds
