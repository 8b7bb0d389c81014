"""How large a step may be, and how long it may stand still. Both adapt to what steps have been doing."""

from collections.abc import Sequence
from dataclasses import dataclass

from rankguard.rpc.messages import Segment
from rankguard.spec.model_shape import ModelShape

ROWS_PER_WEIGHT_READ = 8  # Reading a matrix costs about as much as multiplying this many rows by it.
SLOWEST_SECONDS_PER_OPERATION = 5e-10  # Assumed until a step has been timed.
TOLERATED_SLOWDOWN = 10
MEMORY = 0.9
MOST_PATIENCE = 16

REGROWTH = 1.25
FIRST_REGROWTH_SECONDS, LONGEST_REGROWTH_SECONDS = 10.0, 600.0


@dataclass(frozen=True, slots=True)
class Work:
    """Multiply-adds in a step, and in its longest stretch between two ticks."""

    total: float
    longest_tick: float


def measure_work(shape: ModelShape, segments: Sequence[Segment], tokens: int, logit_rows: int) -> Work:
    width = shape.heads * shape.head_dim
    matrices = shape.hidden * (2 * width + 2 * shape.kv_heads * shape.head_dim + 3 * shape.intermediate)
    attended = sum((segment.stop - segment.start + 1) * segment.stop for segment in segments)
    layer = (tokens + ROWS_PER_WEIGHT_READ) * matrices + 2 * width * attended
    head = (logit_rows + ROWS_PER_WEIGHT_READ) * shape.vocab * shape.hidden
    return Work(shape.layers * layer + head, max(layer, head))


class StallDeadline:
    def __init__(self, least_seconds: float) -> None:
        self._least_seconds = least_seconds
        self._seconds = self._operations = 0.0
        self._patience = 1

    def seconds_for(self, work: Work) -> float:
        rate = self._seconds / self._operations if self._operations else SLOWEST_SECONDS_PER_OPERATION
        return self._patience * max(self._least_seconds, TOLERATED_SLOWDOWN * rate * work.longest_tick)

    def note_step(self, work: Work, seconds: float) -> None:
        self._seconds = MEMORY * self._seconds + seconds
        self._operations = MEMORY * self._operations + work.total

    def lengthen(self) -> None:
        """The same step stalled again. It may just be slow, and a false alarm is a fault too."""
        self._patience = min(2 * self._patience, MOST_PATIENCE)

    def relax(self) -> None:
        self._patience = 1


class StepBudget:
    """Halves after running out of memory, and grows back, more slowly each time that proves too much."""

    def __init__(self, most_tokens: int) -> None:
        self.tokens = self._most_tokens = most_tokens
        self._changed_at = 0.0
        self._wait = FIRST_REGROWTH_SECONDS
        self._regrowing = False

    def shrink(self, failed_tokens: int, now: float) -> None:
        if self._regrowing:
            self._wait = min(2 * self._wait, LONGEST_REGROWTH_SECONDS)
        self.tokens = max(1, min(self.tokens, failed_tokens // 2))
        self._changed_at, self._regrowing = now, False

    def note_step(self, now: float) -> None:
        if self.tokens < self._most_tokens and now - self._changed_at >= self._wait:
            self.tokens = min(self._most_tokens, int(self.tokens * REGROWTH) + 1)
            self._changed_at, self._regrowing = now, self.tokens < self._most_tokens
            if not self._regrowing:
                self._wait = FIRST_REGROWTH_SECONDS


def back_off(failures: int, *, first: float, longest: float, growth: float = 2) -> float:
    """Seconds to wait after this many failures in a row."""
    return float(min(longest, first * growth ** min(failures - 1, 30))) if failures else 0.0
