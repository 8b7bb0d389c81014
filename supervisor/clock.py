"""A clock for deadlines that stands still while the front itself does not run."""

import time
from collections.abc import Callable

WATCH_SECONDS = 0.05
LONGEST_BEAT_SECONDS = 0.125  # Well below the shortest default deadline, less the gap between two heartbeats.


class RunClock:
    """Whoever watches a deadline reads it every WATCH_SECONDS, so a longer gap means that the front was paused."""

    def __init__(self, wall: Callable[[], float] = time.monotonic) -> None:
        self.wall = wall  # It never stands still, so it is the one that tells how long a client waited.
        self._read_at = wall()
        self._seconds = 0.0

    def now(self) -> float:
        wall = self.wall()
        self._seconds += min(wall - self._read_at, LONGEST_BEAT_SECONDS)
        self._read_at = wall
        return self._seconds
