"""Holding an answer to a grammar, with llguidance. It is imported at first use, so other requests never pay for it."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import TYPE_CHECKING

from rankguard.api.errors import BadField
from rankguard.api.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_LEAD = "\x02"  # Takes the space that some tokenizers put before a text, and merges with nothing.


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
            self._mask = self._end_mask if self._matcher.is_stopped() else self._matcher.compute_bitmask()
            if self._matcher.is_error():
                self.failure = BadField(self._field, f"could not be followed: {self._matcher.get_error()}")
                self._mask = self._end_mask
        return self._mask[: len(self._end_mask)]  # llguidance pads its masks, and a step's must all have one length.

    def accept(self, token: int) -> None:
        self._mask = None
        if not self._matcher.is_stopped():
            self._matcher.consume_token(token)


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
        self._vocabulary = vocabulary
        self._end_token_ids = end_token_ids
        self.eos_token_id = end_token_ids[0]
        pieces = map(vocabulary.pieces.look_up, range(vocabulary.size))
        self.tokens = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
        self._special = {token for token in (*vocabulary.control_ids, *end_token_ids) if token < vocabulary.size}
        self.special_token_ids = sorted(self._special)
        self._token_of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        self._lead_tokens = len(self._encode(_LEAD))

    def indexed(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        plain = LLTokenizer(TokenizerWrapper(self), eos_token=self._end_token_ids, slices=[])
        time.sleep(0.005)  # Both calls hold the GIL, so the event loop gets a turn between them.
        return plain.with_slices(LLTokenizer.general_slices())

    def __call__(self, text: bytes) -> list[int]:
        """Tokenizes what a grammar forces, as the middle of a text and with no special token."""
        tokens = self._encode(_LEAD + text.decode(errors="replace"))[self._lead_tokens :]
        usable = self._special.isdisjoint(tokens) and max(tokens, default=0) < len(self.tokens)
        if usable and b"".join(self.tokens[token] for token in tokens) == text:
            return tokens
        return [self._token_of_byte[byte] for byte in text if byte in self._token_of_byte]

    def _encode(self, text: str) -> list[int]:
        return list(self._vocabulary.tokenizer.encode(text, add_special_tokens=False).ids)
