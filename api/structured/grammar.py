"""Constrains an answer to a grammar with llguidance, which is imported only at its first use."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from threading import Lock, local
from typing import TYPE_CHECKING, NamedTuple

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.structured.precompile import PrecompileInterrupted, safe_grammar
from rankguard.api.text.tokenizer import Vocabulary
from rankguard.api.work import Workers, stop_if_abandoned
from rankguard.supervisor.interface import Unavailable

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

DRAFT_MASK_SECONDS = 0.02  # The time allowed for the masks of one choice's drafts in one step.
QUICK_MASK_SECONDS = 0.002

_thread = local()


class GrammarSource(NamedTuple):
    field: str  # The request's field that asked for the grammar, for errors.
    text: str


@dataclass
class _Compiled:
    """What the choices of one request share. If one of them cannot go on, the request has failed."""

    field: str
    start: "LLMatcher"
    first_mask: bytes
    first_mask_seconds: float
    end_mask: bytes
    failure: BadField | None = None
    seconds: float = 0.0  # The time spent on masks beyond each token's allowance.
    is_slow: bool = False  # The grammar is too slow to compute masks for drafts.


class Grammar:
    """One choice's position in its grammar. The shared matcher is copied only when a second mask is needed.

    Computing a mask blocks, so it must run in a thread.
    """

    def __init__(self, compiled: _Compiled) -> None:
        self._shared = compiled
        self._matcher: LLMatcher | None = None
        self._mask = compiled.first_mask
        self._mask_seconds = compiled.first_mask_seconds
        self._accepted: list[int] = []  # The tokens accepted since `_mask` was computed.

    @property
    def failure(self) -> BadField | None:
        return self._shared.failure

    def allowed(self) -> bytes:
        shared = self._shared
        if self._accepted and not shared.failure:
            self._follow()
        return shared.end_mask if shared.failure else self._mask

    def allowed_after(self, drafts: Sequence[int]) -> list[bytes]:
        """Returns the mask after each draft, up to the first that is not allowed.

        A slow grammar stops taking drafts.
        """
        shared, started, masks = self._shared, time.thread_time(), [self.allowed()]
        if shared.failure or shared.is_slow:
            return []
        matcher, seconds = (self._matcher or shared.start).deep_copy(), self._mask_seconds
        for draft in drafts:
            if matcher.is_stopped() or not masks[-1][draft // 8] >> draft % 8 & 1:
                break
            _consume(matcher, draft, is_quick=seconds < QUICK_MASK_SECONDS)
            mask, seconds = _timed_mask(matcher, shared.end_mask)
            shared.is_slow = time.thread_time() - started > DRAFT_MASK_SECONDS
            if matcher.is_error() or shared.is_slow:
                break
            masks.append(mask)
        return masks[1:]

    def accept(self, token: int) -> None:
        self._accepted.append(token)

    def _follow(self) -> None:
        shared = self._shared
        matcher = self._matcher = self._matcher or shared.start.deep_copy()
        tokens, self._accepted = self._accepted, []
        for place, token in enumerate(tokens, 1):
            # The last mask has already tried this token, so consuming it costs no more than that mask did.
            seconds = _consume(matcher, token, is_quick=place == 1 and self._mask_seconds < QUICK_MASK_SECONDS)
            if place == len(tokens):
                self._mask, self._mask_seconds = _timed_mask(matcher, shared.end_mask)
                seconds += self._mask_seconds
            shared.seconds += max(0, seconds - limits.MASK_SECONDS_PER_TOKEN)
            if matcher.is_error():
                shared.failure = BadField(shared.field, f"could not be followed: {_error_of(matcher)}")
            elif shared.seconds > limits.MASK_SECONDS:
                shared.failure = BadField(shared.field, f"took more than {limits.MASK_SECONDS} s to follow")
            if shared.failure:
                return


def _timed_mask(matcher: "LLMatcher", end_mask: bytes) -> tuple[bytes, float]:
    """Returns the mask and its CPU time. llguidance's padding is cut, since a step's masks must have one length."""
    started = time.thread_time()
    mask = end_mask if matcher.is_stopped() else matcher.compute_bitmask()[: len(end_mask)]
    return mask, time.thread_time() - started


def _consume(matcher: "LLMatcher", token: int, *, is_quick: bool) -> float:
    """Consumes a token, and returns the seconds that this took in another thread.

    llguidance releases the GIL only for a batch, so a token that may be slow is paired with a filler.
    """
    if matcher.is_stopped():
        return 0.0
    if is_quick:
        matcher.consume_token(token)
        return 0.0
    if not hasattr(_thread, "executor"):
        from llguidance import LLExecutor, LLMatcher, LLTokenizer

        _thread.executor, _thread.filler = LLExecutor(1), LLMatcher(LLTokenizer("byte"), "start:", log_level=0)
    started = time.monotonic()
    _thread.executor.consume_token_par([(matcher, token), (_thread.filler, 0)])
    return time.monotonic() - started


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, end_token_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._end_token_ids = sorted(end_token_ids)
        self._end_mask = sum(1 << token for token in end_token_ids).to_bytes(-(-vocabulary.size // 8), "little")
        # Grammars have their own threads, so that they never delay tokenizing.
        self._workers = Workers("grammar", 2, large_above=2**14)
        self._lock = Lock()
        self._tokenizer: LLTokenizer | None = None

    async def compile(self, field: str, source: str, copies: int) -> list[Grammar]:
        if not self._end_token_ids:
            raise BadField(field, "needs a model that has an end token")
        compiled = await self._workers.run(lambda: self._compile(field, source), len(source))
        return [Grammar(compiled) for _ in range(copies)]

    def index(self) -> "LLTokenizer":
        """The first call holds the GIL for 2 µs a token, so a server calls this at startup, before it has streams."""
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _TokenTable(self._vocabulary, self._end_token_ids).indexed()
            return self._tokenizer

    def _compile(self, field: str, source: str) -> _Compiled:
        from llguidance import LLMatcher, LLParserLimits

        try:
            source = safe_grammar(source)
        except ValueError as error:
            raise BadField(field, str(error)) from None
        except PrecompileInterrupted:
            raise Unavailable("the process that tries a grammar keeps being killed or stopped") from None
        tokenizer = self.index()
        stop_if_abandoned()
        # llguidance's default limits fail on an object with 500 optional properties, or a pattern that counts 100
        # words.
        bounds = LLParserLimits(
            max_items_in_row=2**15, step_max_items=2**21, step_lexer_fuel=2**21, verbose_errors=False
        )
        matcher = LLMatcher(tokenizer, source, log_level=0, limits=bounds)
        first_mask, seconds = _timed_mask(matcher, self._end_mask)
        if matcher.is_error():
            raise BadField(field, f"cannot be compiled: {_error_of(matcher)}")
        return _Compiled(field, matcher, first_mask, seconds, self._end_mask)


def _error_of(matcher: "LLMatcher") -> str:
    return matcher.get_error().removesuffix("\n<non-verbose/>")


class _TokenTable:
    """A vocabulary as llguidance's TokenizerWrapper reads it.

    llguidance could read tokenizer.json itself, but it holds the GIL all the while, and that pauses every stream.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, end_token_ids: list[int]) -> None:
        self._tokenizer = vocabulary.tokenizer
        self._end_token_ids = end_token_ids
        self.eos_token_id = end_token_ids[0]
        pieces = map(vocabulary.pieces.look_up, range(vocabulary.size))
        self.tokens = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
        self.special_token_ids = [id for id in vocabulary.control_ids.union(end_token_ids) if id < vocabulary.size]

    def indexed(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        plain = LLTokenizer(TokenizerWrapper(self), eos_token=self._end_token_ids, slices=[])
        time.sleep(0.005)  # Both calls hold the GIL, so let the event loop run between them.
        return plain.with_slices(LLTokenizer.general_slices())

    def __call__(self, text: bytes) -> list[int]:
        """llguidance requires this method, but calls it only for forced text, which our grammars never have."""
        return list(self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False).ids)
