"""The slots that hold the states of linear attention.

A step reads one slot and writes a fresh one, and only its commit lets go of the first. So a step that is cut off harms
nothing, and a snapshot costs no copy: it is a slot that a step filled at the end of a block, and that stays.
"""

from rankguard.rpc.messages import Segment
from rankguard.scheduler.pool import Pool, prefix_key
from rankguard.scheduler.request import Request
from rankguard.spec.deployment import BLOCK_TOKENS, SCRATCH_STATE

PROMPT_ENDING = 16  # Tokens that open the answer, which a template may write otherwise in the next turn.
WORTH_A_STEP = 64  # A prompt is cut for a snapshot only if that would save so many tokens.
SNAPSHOT_SPACING = 256  # While there is room, one snapshot stays in each such stretch of a request.


class StatePool(Pool):
    """It has STATES_PER_REQUEST slots for each row, so `take` never runs out."""

    def longest_snapshot(self, request: Request, blocks: int) -> int:
        """How many of a prefix's blocks a request can skip."""
        return next((count for count in range(blocks, 0, -1) if prefix_key(request, count - 1) in self._place_of), 0)

    def admit(self, request: Request) -> None:
        """Pins the snapshot that it starts from. At position 0 no slot is read, so any will do."""
        if request.computed:
            request.states = [self._place_of[_key_at(request, request.computed)]]
            self.share(request.states)
        else:
            request.states = [self.take()]

    def choose_landmarks(self, request: Request, known_blocks: int) -> None:
        """Others will likely start where its prompt ends, and where it leaves a prefix that was seen before."""
        ending, last = (request.prompt_length - PROMPT_ENDING) // BLOCK_TOKENS, request.computed
        for position in sorted((known_blocks * BLOCK_TOKENS, ending * BLOCK_TOKENS)):
            if position >= last + WORTH_A_STEP:
                request.landmarks.append(last := position)

    def plan(self, request: Request, segment: Segment) -> None:
        segment.reads_state, segment.writes_state = request.states[-1], self.take()
        request.states.append(segment.writes_state)

    def commit(self, request: Request) -> None:
        self.release([request.states.pop(0)])

    def publish(self, request: Request) -> None:
        """Makes its committed state a snapshot, which supersedes its last one unless that was a landmark."""
        position, before = request.computed, request.last_snapshot
        if not self._offer(_key_at(request, position), request.states[0]):
            return
        request.last_snapshot = 0 if position in request.landmarks else position
        if before and (slot := self._place_of.get(_key_at(request, before), SCRATCH_STATE)) in self._idle:
            if before // SNAPSHOT_SPACING == position // SNAPSHOT_SPACING:
                del self._idle[slot], self._place_of[self._key_of.pop(slot)]
                self._blank.append(slot)
            else:
                self._idle.move_to_end(slot, last=False)

    def roll_back(self, request: Request) -> None:
        self.release(request.states[1:])
        del request.states[1:]

    def leave(self, request: Request) -> None:
        self.release(request.states)
        request.states, request.landmarks, request.last_snapshot = [], [], 0


def _key_at(request: Request, position: int) -> bytes:
    return prefix_key(request, position // BLOCK_TOKENS - 1)
