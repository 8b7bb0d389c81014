"""`truncate_prompt_tokens`: a prompt cut to its last tokens, or to its first."""

from rankguard.api.errors import BadField
from rankguard.api.generation.backend import Model
from rankguard.api.generation.counting import tokens_of
from rankguard.api.query import Query


def _tokens_to_keep(asked: int, query: Query, max_model_len: int) -> int:
    """-1 asks for as many as leave room for the answer."""
    if asked == -1:
        return max(1, max_model_len - (max(1, query.min_tokens) if query.max_tokens is None else query.max_tokens))
    if not 1 <= asked <= max_model_len:
        raise BadField(
            "truncate_prompt_tokens", f"must be -1, or from 1 to the context's length, which is {max_model_len}"
        )
    return asked


def truncated(
    given: str | list[int], query: Query, model: Model, max_model_len: int, field: str, kept_earlier: int | None
) -> str | list[int]:
    """Returns a short enough prompt unchanged. Tokens that the tokenizer adds, such as BOS, are kept."""
    if query.truncate_prompt_tokens is None:
        return given
    most = kept_earlier or _tokens_to_keep(query.truncate_prompt_tokens, query, max_model_len)
    special = isinstance(given, str) and query.add_special_tokens
    tokens = (
        tokens_of(given, field, model, max_model_len, add_special_tokens=special) if isinstance(given, str) else given
    )
    if len(tokens) <= most:
        return given
    # A 1 for each token that the tokenizer adds around a text, and a 0 for the text.
    added = model.vocabulary.tokenizer.encode("a").special_tokens_mask if special else []
    if 0 not in added or sum(added) > most:
        added = [0]
    head = most - added[::-1].index(0) if query.truncation_side == "right" else added.index(0)
    return tokens[:head] + tokens[len(tokens) - (most - head) :]
