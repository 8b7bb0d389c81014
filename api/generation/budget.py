"""Closing a model's reasoning once it has used its budget of tokens."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from tokenizers.pre_tokenizers import ByteLevel

from rankguard.api.errors import BadField
from rankguard.api.generation.backend import Model
from rankguard.api.generation.params import ThinkingBudget
from rankguard.api.structured.grammar import Grammar
from rankguard.api.text.detokenize import Detokenizer
from rankguard.api.text.tokenizer import Vocabulary
from rankguard.scheduler.request import Request
from rankguard.spec.speculation import MOST_DRAFTS

# A step is planned before the previous one commits, so masks are asked for this many tokens ahead of the budget.
_MASK_LEAD_TOKENS = 3 * (MOST_DRAFTS + 1)


class BudgetedGrammar:
    """Wraps a choice's grammar, if there is one. Once the budget is spent, only the closing marker is allowed.

    The state depends only on the committed tokens, so a failover or a move changes nothing.
    """

    def __init__(self, budget: ThinkingBudget, model: Model, request: Request, grammar: Grammar | None) -> None:
        assert model.formats.reasoning
        self._reasoning = model.formats.reasoning(budget.start)
        self._marker = self._reasoning.MARKERS[1]
        self._vocabulary = model.vocabulary
        self._detokenizer = Detokenizer(model.vocabulary.marked_pieces)
        self._request = request
        self._grammar = grammar
        self._left = budget.tokens
        self._tail = ""  # The newest text, which may be the start of the marker.
        self._ask_for_masks()

    @property
    def failure(self) -> BadField | None:
        return self._grammar.failure if self._grammar else None

    def accept(self, token: int) -> None:
        if self._grammar:
            self._grammar.accept(token)
        if self._may_reason:
            self._left -= self._reasoning.is_inside
            self._reasoning.feed(text := self._detokenizer.step(token), False)
            self._tail = (self._tail + text)[-len(self._marker) :]
            self._ask_for_masks()

    def allowed(self) -> bytes:
        mask = self._grammar.allowed() if self._grammar else self._any_token()
        if self._left > 0 or not self._reasoning.is_inside:
            return mask
        # A character that is half written is finished first.
        wanted = _continuation_bytes(self._vocabulary) if self._detokenizer.is_mid_character else self._closing_token()
        narrowed = int.from_bytes(mask, "little") & wanted
        return narrowed.to_bytes(len(mask), "little") if narrowed else mask

    def allowed_after(self, drafts: Sequence[int]) -> list[bytes]:
        """Drops the drafts that would reach the budget."""
        if self._may_reason:
            drafts = drafts[: max(0, self._left - 1)]
        return self._grammar.allowed_after(drafts) if self._grammar else [self._any_token()] * len(drafts)

    @property
    def _may_reason(self) -> bool:
        return self._reasoning.is_inside or self._reasoning.may_open

    def _ask_for_masks(self) -> None:
        """A request needs no mask far from its budget or past its reasoning, and then costs no more than any other."""
        self._request.constrained = self._grammar is not None or (self._may_reason and self._left <= _MASK_LEAD_TOKENS)

    def _any_token(self) -> bytes:
        return b"\xff" * -(-self._vocabulary.size // 8)

    def _closing_token(self) -> int:
        """Returns a bitmask of the marker's own token, or else of the longest token that continues the marker."""
        marker, vocabulary = self._marker, self._vocabulary
        if marker in vocabulary.added_ids:
            return 1 << vocabulary.added_ids[marker]
        rest = marker[max(length for length in range(len(marker)) if self._tail.endswith(marker[:length])) :]
        spelled = _known(vocabulary, (rest[:length] for length in range(len(rest), 0, -1)))
        return sum(1 << token for token in spelled[:1])


@lru_cache(maxsize=1)
def _continuation_bytes(vocabulary: Vocabulary) -> int:
    """Returns a bitmask of the tokens that are UTF-8 continuation bytes."""
    tokens = _known(vocabulary, [*ByteLevel.alphabet(), *(f"<0x{byte:02X}>" for byte in range(256))])
    return sum(1 << token for token in tokens if b"\x80" <= vocabulary.bytes_of(token) < b"\xc0")


def _known(vocabulary: Vocabulary, names: Iterable[str]) -> list[int]:
    return [token for name in names if (token := vocabulary.tokenizer.token_to_id(name)) is not None]
