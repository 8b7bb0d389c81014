"""Tokenizing for the routes that generate nothing."""

from rankguard.api.errors import BadField
from rankguard.api.generation.backend import Model
from rankguard.api.limits import MAX_TOKENIZED
from rankguard.api.text.tokenizer import check_length


def tokens_of(
    text: str, field: str, model: Model, max_model_len: int, *, add_special_tokens: bool = False
) -> list[int]:
    """Tokenizes beyond `max_model_len`, since clients count tokens to learn how much to cut."""
    check_length(text, field, max_model_len)
    tokens = model.vocabulary.encode(text, max(max_model_len, MAX_TOKENIZED), add_special_tokens=add_special_tokens)
    if tokens is None:
        raise BadField(field, f"has more than {max(max_model_len, MAX_TOKENIZED)} tokens")
    return tokens
