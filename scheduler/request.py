"""One answer in the making. All of it lives in the front, so no rank's death touches it."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from rankguard.spec.sampling import Logprobs, Sampling

FinishReason = Literal["stop", "length", "abort", "error"]


class RequestError(Exception):
    """Why an accepted request has no answer, or why one is not accepted."""

    def __init__(self, status: int, message: str, *, retry: bool) -> None:
        super().__init__(message)
        self.status = status
        self.retry = retry


class Listener(Protocol):
    """Hears committed results, on the event loop and in the step's path. Its methods neither block nor raise."""

    def on_prompt_logprobs(self, logprobs: list[Logprobs]) -> None:
        """The next prompt tokens' scores, each given once, starting with the second token's."""

    def on_token(self, token: int, logprobs: Logprobs | None) -> bool:
        """Hears every token, a stop token too. True ends the request with the reason `stop`."""

    def on_finish(self, reason: FinishReason, error: RequestError | None) -> None:
        """Called exactly once, last, and in the same turn of the event loop as the token that ends the request."""


class Constraint(Protocol):
    """A grammar's state. It sees committed tokens only, so a roll-back leaves it right."""

    def allowed(self) -> bytes:
        """At least one bit for each token of the model's vocabulary. It does not raise."""

    def accept(self, token: int) -> None: ...


@dataclass(slots=True)
class Times:
    """Monotonic times for the metrics. 0 is "not yet"."""

    arrived: float = 0.0
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]  # The prompt. Committed tokens are appended to it.
    max_tokens: int  # May be 0.
    sampling: Sampling
    listener: Listener
    constraint: Constraint | None = None
    score_prompt: bool = False  # Needs `sampling.logprobs`.
    cache_salt: str = ""

    prompt_length: int = field(init=False)
    cached_tokens: int = field(default=0, init=False)  # Prompt tokens that the prefix cache supplied.
    times: Times = field(default_factory=Times, init=False)

    # Committed state.
    finished: bool = field(default=False, init=False)
    was_admitted: bool = field(default=False, init=False)
    computed: int = field(default=0, init=False)  # Tokens whose keys and values are in the cache.
    scored: int = field(default=0, init=False)  # Prompt log-probabilities that the listener has heard.
    row: int = field(default=-1, init=False)
    blocks: list[int] = field(default_factory=list, init=False)
    block_keys: list[bytes] = field(default_factory=list, init=False)

    # What the steps in flight add to it. A roll-back forgets this.
    planned: int = field(default=0, init=False)
    steps_in_flight: int = field(default=0, init=False)
    samples_in_flight: int = field(default=0, init=False)
    blocks_sent: int = field(default=0, init=False)  # 0 until the group has been told of the request.

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def needs_scores(self) -> bool:
        return self.score_prompt and self.scored < self.prompt_length - 1

    @property
    def unplanned(self) -> int:
        """Tokens that a step could compute now. The last token of an answer is never computed."""
        known = len(self.tokens) + self.samples_in_flight
        return 0 if 0 < self.max_tokens <= known - self.prompt_length else known - self.planned

    def forget_plans(self) -> None:
        self.planned = self.computed
        self.steps_in_flight = self.samples_in_flight = self.blocks_sent = 0
