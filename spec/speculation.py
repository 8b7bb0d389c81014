"""What --speculative-config asks for."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from rankguard.spec.errors import SetupError

MOST_DRAFTS = 16
Length = Annotated[int, Meta(ge=1, le=64)]


class Speculation(Struct, frozen=True, kw_only=True):
    """vLLM's other keys only tune its own drafting, and are ignored."""

    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MOST_DRAFTS)] = 5
    prompt_lookup_min: Length | None = None
    prompt_lookup_max: Length | None = None

    @property
    def ngrams(self) -> range:
        """How many of a request's last tokens are looked for in its text."""
        shortest = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return range(shortest, (self.prompt_lookup_max or max(shortest, 4)) + 1)


def method_of(entries: dict[str, Any]) -> str:
    """vLLM also takes `ngram` in the place of a draft model's name."""
    return str(entries.get("method") or entries.get("model") or "ngram").strip().strip("[]").lower()


def read_speculation(entries: dict[str, Any]) -> Speculation | None:
    if not entries or method_of(entries) not in ("ngram", "ngram_gpu"):
        return None
    try:
        speculation = msgspec.convert(entries, Speculation, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"--speculative-config: {str(error).replace('$.', '')}") from None
    if not speculation.ngrams:
        raise SetupError("--speculative-config: prompt_lookup_min is above prompt_lookup_max")
    return speculation
