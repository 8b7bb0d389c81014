"""What all of a gateway's requests share: the counts that operators see, and the limit on memory."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from rankguard.api import limits
from rankguard.gateway.fleet import Fleet
from rankguard.gateway.history import History
from rankguard.scheduler.request import RequestError

logger = logging.getLogger("rankguard")

MAX_HELD_BYTES = 2**30  # The total of all bodies and records.
# Large bodies may fill only this share, so that ordinary requests still get in.
LARGE_BODY_BYTES, LARGE_BODIES_SHARE = 2**20, 7 / 8


class HeldRequest(Protocol):
    id: str
    held_bytes: int

    @property
    def stalled_seconds(self) -> float: ...

    def end(self, error: RequestError) -> None: ...


@dataclass
class Traffic:
    fleet: Fleet
    recovery_timeout: float
    requests: set[HeldRequest] = field(default_factory=set)
    history: History = field(default_factory=History)
    obstacles: Counter[str] = field(default_factory=Counter)  # How many requests wait for each reason.
    held_bytes: int = 0
    waiting: int = 0
    moved: int = 0
    failed: int = 0
    is_draining: bool = False

    def make_room(self, size: int) -> bool:
        """Makes room for a new body, if ending requests whose clients have stopped reading is enough.

        The largest go first.
        """
        most = MAX_HELD_BYTES * (LARGE_BODIES_SHARE if size > LARGE_BODY_BYTES else 1)
        if not self.requests or self.held_bytes + size <= most:
            return True
        stalled = [each for each in self.requests if each.stalled_seconds >= limits.SLOW_CLIENT_SECONDS]
        if self.held_bytes - sum(each.held_bytes for each in stalled) + size > most:
            return False
        stalled.sort(key=lambda each: each.held_bytes)
        while self.held_bytes + size > most:
            problem = "the client stopped reading, and the gateway needed the memory"
            stalled.pop().end(RequestError(503, problem, retry=True))
        return True

    def change_obstacle(self, old: str, new: str) -> None:
        """Moves one waiting request from the obstacle `old` to `new`. Either may be empty."""
        if new and not self.obstacles[new]:
            logger.warning("requests wait for a replica to come back, since no other can finish them: %s", new)
        self.obstacles += Counter({new: 1} if new else {})
        self.obstacles -= Counter({old: 1})


def shutting_down() -> RequestError:
    return RequestError(503, "the gateway is shutting down", retry=True)
