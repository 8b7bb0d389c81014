"""The size of steps: a token budget that shrinks when a rank runs out of memory, and then grows back.

    when                                         the budget
    a step runs out of memory                    falls to half of that step
    a step commits, `growth_seconds` later       grows by a quarter, since the shortage may be over
    a step runs out of memory after such growth  also waits twice as long to grow, since each try costs a failover
    the request that ran out of memory ends      returns at once to what it was

Invariants:
1. The budget is at least one token, and at most --max-num-batched-tokens.
2. The budget shrinks only when a step runs out of memory.
3. Commits grow the budget by a quarter at a time, at least FIRST_GROWTH_SECONDS after it last grew or was halved.
"""

from msgspec import Struct

GROWTH, FIRST_GROWTH_SECONDS, LONGEST_GROWTH_SECONDS = 1.25, 10.0, 600.0


class StepSize(Struct, kw_only=True):
    max_tokens: int
    tokens: int  # The budget.
    resized_at: float = 0.0
    growth_seconds: float = FIRST_GROWTH_SECONDS
    is_growing: bool = False  # The budget has grown since it was halved, and is not yet whole.

    @property
    def is_at_rest(self) -> bool:
        return self.tokens == self.max_tokens and not self.is_growing and self.growth_seconds == FIRST_GROWTH_SECONDS

    def note_out_of_memory(self, step_tokens: int, now: float) -> None:
        if step_tokens <= 1:
            return
        if self.is_growing:
            self.growth_seconds = min(2 * self.growth_seconds, LONGEST_GROWTH_SECONDS)
        self.tokens, self.resized_at, self.is_growing = min(self.tokens, step_tokens // 2), now, False

    def note_commit(self, now: float) -> None:
        if self.tokens == self.max_tokens:
            self.growth_seconds, self.is_growing = FIRST_GROWTH_SECONDS, False
        elif now - self.resized_at >= self.growth_seconds:
            self.tokens = min(self.max_tokens, int(self.tokens * GROWTH) + 1)
            self.resized_at, self.is_growing = now, True

    def restore(self, tokens: int) -> None:
        """The request that ran out of memory has ended, so restore the budget from before it."""
        self.tokens = max(self.tokens, tokens)
