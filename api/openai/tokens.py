"""`POST /tokenize` and `POST /detokenize`."""

from typing import Any

from rankguard.api.errors import BadField
from rankguard.api.generation.backend import Model
from rankguard.api.generation.counting import tokens_of
from rankguard.api.limits import MAX_TOKENIZED
from rankguard.api.openai.chat import conversation_of
from rankguard.api.openai.schemas import DetokenizeRequest, TokenizeRequest


def tokenize(body: TokenizeRequest, model: Model, max_model_len: int) -> dict[str, Any]:
    vocabulary = model.vocabulary
    model.check_name(body.model)
    if (body.prompt is None) == (not body.messages):
        raise BadField("prompt", "give either prompt or messages")
    field = "messages" if body.prompt is None else "prompt"
    text = model.templates.render(conversation_of(body)) if body.prompt is None else body.prompt
    special = field == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    tokens = tokens_of(text, field, model, max_model_len, add_special_tokens=special)
    names = [vocabulary.tokenizer.id_to_token(token) for token in tokens] if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens, "token_strs": names}


def detokenize(body: DetokenizeRequest, model: Model, max_model_len: int) -> dict[str, Any]:
    model.check_name(body.model)
    if len(body.tokens) > max(max_model_len, MAX_TOKENIZED):
        raise BadField("tokens", f"has more than {max(max_model_len, MAX_TOKENIZED)} tokens")
    model.vocabulary.check(body.tokens, "tokens")
    return {"prompt": model.vocabulary.decode(body.tokens)}
