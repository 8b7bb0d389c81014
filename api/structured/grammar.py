"""Holding an answer to a grammar, with llguidance. It is imported at first use, so other requests never pay for it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.structured.trial import SAFE_CHARACTERS, compiles_safely
from rankguard.api.text.tokenizer import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class GrammarSource(NamedTuple):
    field: str  # That asked for it.
    text: str


class Grammar:
    """One choice's place in its grammar."""

    def __init__(self, matcher: "LLMatcher", field: str, first_mask: bytes, end_mask: bytes) -> None:
        self.failure: BadField | None = None
        self._matcher = matcher
        self._field = field
        self._mask: bytes | None = first_mask
        self._end_mask = end_mask

    def allowed(self) -> bytes:
        if self._mask is None:
            self._mask = self._next_mask()
        return self._mask[: len(self._end_mask)]  # llguidance pads its masks, and a step's must all have one length.

    def accept(self, token: int) -> None:
        self._mask = None
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)

    def _next_mask(self) -> bytes:
        """This runs between steps, so a grammar that is slow to follow is ended before it slows everyone."""
        started = time.thread_time()
        mask = self._end_mask if self.failure or self._matcher.is_stopped() else self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self.failure = BadField(self._field, f"could not be followed: {self._matcher.get_error()}")
        elif time.thread_time() - started > limits.MASK_SECONDS:
            self.failure = BadField(self._field, f"took more than {limits.MASK_SECONDS} s for one token")
        return self._end_mask if self.failure else mask


class GrammarCompiler:
    def __init__(self, vocabulary: Vocabulary, end_token_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._end_token_ids = sorted(end_token_ids)
        self._end_mask = sum(1 << token for token in end_token_ids).to_bytes(-(-vocabulary.size // 8), "little")
        self._threads = ThreadPoolExecutor(2, "grammar")  # Its own, so that slow grammars hold up no tokenizing.
        self._lock = Lock()
        self._tokenizer: LLTokenizer | None = None

    async def compile(self, field: str, source: str, copies: int) -> list[Grammar]:
        if not self._end_token_ids:
            raise BadField(field, "needs a model that has an end token")
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._compile, field, source, copies)

    def _compile(self, field: str, source: str, copies: int) -> list[Grammar]:
        from llguidance import LLMatcher, LLParserLimits

        if len(source) > SAFE_CHARACTERS and not compiles_safely(source):
            raise BadField(field, "cannot be compiled: it is too deep or too complex")
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = _TokenTable(self._vocabulary, self._end_token_ids).indexed()
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
        first_mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise BadField(field, f"cannot be compiled: {matcher.get_error()}")
        return [Grammar(matcher.deep_copy(), field, first_mask, self._end_mask) for _ in range(copies)]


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
        time.sleep(0.005)  # Both calls hold the GIL, so the event loop gets a turn between them.
        return plain.with_slices(LLTokenizer.general_slices())

    def __call__(self, text: bytes) -> list[int]:
        """llguidance asks for this, but tokenizes only text that it forces, and our grammars force none."""
        return list(self._tokenizer.encode(text.decode(errors="replace"), add_special_tokens=False).ids)
