"""What an answer consists of, in the one form that every dialect is translated from."""

from typing import Protocol

from msgspec import Struct

from rankguard.api.query import Origin
from rankguard.scheduler.request import FinishReason, RequestError
from rankguard.spec.sampling import Logprobs


class Text(Struct, gc=False):
    text: str


class Reasoning(Struct, gc=False):
    text: str


class CallStart(Struct, gc=False):
    index: int  # Among its choice's calls.
    name: str
    id: str = ""


class Arguments(Struct, gc=False):
    """More of the newest call's JSON."""

    index: int
    text: str


class Tokens(Struct, gc=False):
    """The last two lists are empty unless log-probabilities were asked for."""

    ids: list[int]
    logprobs: list[Logprobs | None]  # A prompt's first token has none.
    offsets: list[int]  # Where each token starts in the text.


class Start(Struct, gc=False):
    prompt: list[int]
    echoed: Tokens | None  # The prompt, if it is echoed with log-probabilities.
    scored: Tokens | None = None  # The prompt, for `prompt_logprobs`. It has no offsets.


class Usage(Struct, gc=False):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # Among those of the completion.


class Finish(Struct, gc=False):
    reason: FinishReason
    stop: str | int | None  # The client's stop string or token that ended it.
    called: bool  # It holds a tool call.


Event = Start | Text | Reasoning | CallStart | Arguments | Tokens | Usage | Finish


class StreamProgress(Struct):
    """What a gateway knows of a stream that it may have to end."""

    origin: Origin
    model: str
    events: int = 0
    first_event: bytes = b""  # Empty if it was very long.


class Writer(Protocol):
    """How a dialect writes one request's answer. A choice's events begin with Start, and end with Finish.

    Its state follows from the calls of `chunk` alone: repeating them is how another replica takes a stream over.
    """

    def whole(self, choices: list[list[Event]], usage: Usage) -> object:
        """The JSON body of an answer that is not streamed."""

    def chunk(self, index: int, events: list[Event]) -> bytes:
        """What a stream says for a choice's next events. It may be nothing."""

    def text_template(self) -> bytes | None:
        """The first choice's chunk for a lone Text, with %b for it as JSON. None if such a chunk changes the state."""

    def keep_alive(self) -> bytes:
        """The same bytes each time. They may come between any two chunks, and before the first."""

    def ending(self, outcome: Usage | RequestError) -> bytes: ...
