"""One answer to one prompt. It hears the engine's tokens, makes text of them, and finds stop strings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rankguard.api.openai.schemas import GenerationRequest
from rankguard.api.structured.grammar import Grammar
from rankguard.api.text.detokenize import Detokenizer, Scanner
from rankguard.scheduler.request import FinishReason, Output, Request, RequestError
from rankguard.spec.sampling import Logprobs, Sampling


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    max_tokens: int
    echo: str | None = None  # Its text, if the answer starts with it.
    offsets: list[int] | None = None  # Where each token starts in that text, if its log-probability is wanted.

    @property
    def scored(self) -> bool:
        return self.offsets is not None


class Choice:
    def __init__(
        self,
        request_id: str,
        index: int,
        body: GenerationRequest,
        pieces: Mapping[int, str | bytes],
        prompt: Prompt,
        sampling: Sampling,
        grammar: Grammar | None,
        tell: Callable[["Choice"], None],
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.request = Request(
            request_id,
            list(prompt.tokens),
            prompt.max_tokens,
            sampling,
            may_shorten=body.max_tokens is None and body.max_completion_tokens is None,
            constrained=grammar is not None,
            score_prompt=prompt.scored,
            cache_salt=body.cache_salt,
        )

        # One entry for each token. A text is what that token let out, and may be empty.
        self.tokens: list[int] = []
        self.texts: list[str] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.sent = 0

        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None
        self.error: RequestError | None = None

        self._body = body
        self._tell = tell
        self._grammar = grammar
        self._stop_token_ids = sampling.stop_token_ids
        self._detokenizer = Detokenizer(pieces)
        stops = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop) if stop]
        self._stops = Scanner(stops) if stops else None

    def consume(self, output: Output) -> bool:
        self.prompt_logprobs += output.prompt_logprobs
        stopped = output.token is not None and self._take(output.token, output.logprobs)
        if stopped or output.finish_reason:
            self.finish_reason = "stop" if stopped else output.finish_reason
            self.error = output.error or (self._grammar.failure if self._grammar else None)
        if self.finish_reason or output.token is not None:
            self._tell(self)
        return stopped

    def allowed_tokens(self) -> bytes:
        assert self._grammar
        return self._grammar.allowed()

    def _take(self, token: int, logprobs: Logprobs | None) -> bool:
        self.tokens.append(token)
        if self._grammar:
            self._grammar.accept(token)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        if token in self._stop_token_ids:
            self.texts.append(self._stop_token_text(token))
            return True
        text = self._detokenizer.step(token)
        if self._stops is not None:
            text, found, _ = self._stops.feed(text, armed=len(self.tokens) > self._body.min_tokens)
            if found is not None:
                self.texts.append(text + found if self._body.include_stop_str_in_output else text)
                self.stop_reason = found
                return True
        self.texts.append(text)
        return False

    def held_text(self) -> str:
        """What a finished answer still owes: the start of a stop string that never came, or of a character."""
        if isinstance(self.stop_reason, str):
            return ""
        return (self._stops.flush() if self._stops else "") + self._detokenizer.flush()

    def _stop_token_text(self, token: int) -> str:
        if token in self._body.stop_token_ids:
            self.stop_reason = token
        if not self._body.include_stop_str_in_output:
            return ""
        return (self._stops.flush() if self._stops else "") + self._detokenizer.step(token)
