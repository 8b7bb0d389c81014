"""Log-probabilities in the two forms that OpenAI has for them, and in vLLM's for a prompt."""

from itertools import count
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from rankguard.api.events import Tokens
from rankguard.api.text.tokenizer import Vocabulary
from rankguard.spec.sampling import Logprobs


class LogprobWriter:
    def __init__(self, vocabulary: Vocabulary, as_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._as_ids = as_ids

    def for_completion(self, runs: list[Tokens]) -> dict[str, Any]:
        scored = [pair for run in runs for pair in zip(run.ids, run.logprobs, strict=True)]
        return {
            "text_offset": [offset for run in runs for offset in run.offsets],
            "tokens": [self._name(token) for token, _ in scored],
            "token_logprobs": [score and score.chosen for _, score in scored],
            "top_logprobs": [score and self._alternatives(token, score) for token, score in scored],
        }

    def for_chat(self, tokens: Tokens) -> dict[str, Any]:
        return {
            "content": [
                self._entry(token, score.chosen)
                | {"top_logprobs": list(map(self._entry, score.top_ids, score.top_values))}
                for token, score in zip(tokens.ids, filter(None, tokens.logprobs), strict=True)
            ]
        }

    def for_prompt(self, tokens: Tokens) -> Raw:
        """Encodes each position at once, since its objects take ten times the memory. The first token has no score."""
        scored = zip(tokens.ids, tokens.logprobs, strict=True)
        return Raw(b"[%b]" % b",".join(encode(score and self._ranked(token, score)) for token, score in scored))

    def _ranked(self, token: int, score: Logprobs) -> dict[int, dict[str, Any]]:
        """The prompt's own token comes first, where clients look for it."""
        found = {token: (score.chosen, score.rank)}
        found |= zip(score.top_ids, zip(score.top_values, count(1)), strict=False)
        return {
            id: {"logprob": value, "rank": rank, "decoded_token": self._text(id)} for id, (value, rank) in found.items()
        }

    def _alternatives(self, token: int, score: Logprobs) -> dict[str, float]:
        """Returns the top tokens and the chosen one. Of two tokens with the same text, the likelier is kept."""
        named: dict[str, float] = {}
        for alternative, value in zip([*score.top_ids, token], [*score.top_values, score.chosen], strict=True):
            named.setdefault(self._name(alternative), value)
        return named

    def _entry(self, token: int, value: float) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": value, "bytes": list(self._vocabulary.bytes_of(token))}

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._text(token)

    def _text(self, token: int) -> str:
        piece = self._vocabulary.pieces[token]
        return piece if isinstance(piece, str) else "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
