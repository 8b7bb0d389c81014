"""`GET /tokenizer_info`."""

from typing import Any

from rankguard.api.generation.backend import Model


def tokenizer_info(model: Model) -> dict[str, Any]:
    """As in vLLM: the tokenizer's config, with each token as its text, and with no paths."""
    config = model.tokenizer_config
    info = {key: _as_texts(value) for key, value in config.items() if not key.endswith(("_file", "name_or_path"))}
    # lm-eval assumes that a server without `eos_token` has no tokenizer.
    end = min(model.end_token_ids, default=None)
    info["eos_token"] = info.get("eos_token") or (None if end is None else model.vocabulary.tokenizer.id_to_token(end))
    info["chat_template"] = model.templates.sources.get("default")
    return {"tokenizer_class": "PreTrainedTokenizerFast"} | info


def _as_texts(value: object) -> object:
    if isinstance(value, dict):
        return value["content"] if "content" in value else {key: _as_texts(each) for key, each in value.items()}
    return list(map(_as_texts, value)) if isinstance(value, list) else value
