"""The newest moves and losses, for `/status`. Those of one fault share an entry, so they crowd out no others."""

import time
from collections import deque
from itertools import count

from rankguard.gateway.status import Loss, Move
from rankguard.supervisor.telemetry.status import KEPT_ENTRIES, KEPT_IDS

SAME_FAULT_SECONDS = 5
MAX_REASON_CHARACTERS = 500


class History:
    def __init__(self) -> None:
        self.started = time.time()
        self.moves: deque[Move] = deque(maxlen=KEPT_ENTRIES)
        self.losses: deque[Loss] = deque(maxlen=KEPT_ENTRIES)
        self._ids = count(1)

    def note_move(self, source: str, target: str, cause: str) -> Move:
        now, key = time.time(), (source, target, cause[:MAX_REASON_CHARACTERS])
        recent = (each for each in self.moves if now - each.time < SAME_FAULT_SECONDS)
        if not (move := next((each for each in recent if (each.source, each.target, each.cause) == key), None)):
            self.moves.append(move := Move(next(self._ids), now, *key))
        move.requests += 1
        return move

    def note_loss(self, request_id: str, status: int, reason: str, *, was_accepted: bool) -> None:
        now, key = time.time(), (status, reason[:MAX_REASON_CHARACTERS], was_accepted)
        recent = (each for each in self.losses if now - each.until < SAME_FAULT_SECONDS)
        if not (loss := next((each for each in recent if (each.status, each.reason, each.was_accepted) == key), None)):
            self.losses.append(loss := Loss(next(self._ids), now, now, *key))
        loss.until, loss.requests = now, loss.requests + 1
        if len(loss.request_ids) < KEPT_IDS:
            loss.request_ids.append(request_id)


class RequestHistory:
    """Records one request's moves, how long its client waited for each, and its loss."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._replica: str | None = None
        self._cause: str | None = None
        self._waiting_since = 0.0
        self._open: list[Move] = []  # The moves since the client last got a token.

    def leave(self, cause: str) -> None:
        """Records why the request left its replica.

        A later failed try at another replica does not replace that cause.
        """
        self._cause = self._cause or cause

    def arrive(self, replica: str) -> None:
        """Records that a replica has accepted the request. Without a `leave` before it, the move was a hand-over."""
        if self._replica is None:
            self._waiting_since = time.monotonic()
        else:
            self._open.append(self._history.note_move(self._replica, replica, self._cause or "the replica was leaving"))
        self._replica, self._cause = replica, None

    def advance(self) -> None:
        """Records that the answer has advanced or ended, which ends the pause of each open move."""
        now = time.monotonic()
        while self._open:
            move = self._open.pop()
            move.pause_seconds = max(move.pause_seconds or 0.0, round(now - self._waiting_since, 4))
        self._waiting_since = now

    def lose(self, request_id: str, status: int, reason: str) -> None:
        self._history.note_loss(request_id, status, reason, was_accepted=self._replica is not None)

    def note_replica_error(self, request_id: str, status: int, message: str) -> None:
        """A bad request is not a loss.

        Only messages about load are kept, since the others may quote a client's text.
        """
        if status in (429, 503):
            self.lose(request_id, status, message)
        elif status >= 500 or self._replica is not None:
            self.lose(request_id, status, "a replica ended it with an error")
