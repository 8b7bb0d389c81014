"""`POST /v1/completions`."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, cast

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.generation.backend import Model
from rankguard.api.generation.choice import Choice, Prompt
from rankguard.api.generation.sampling import answer_length, read_sampling
from rankguard.api.http.answers import Job
from rankguard.api.http.bodies import parse_body
from rankguard.api.openai.logprobs import LogprobWriter
from rankguard.api.openai.schemas import CompletionRequest
from rankguard.api.structured.constraints import grammar_for_completion
from rankguard.api.text.detokenize import Detokenizer
from rankguard.spec.sampling import Logprobs

DEFAULT_MAX_TOKENS = 16


def prepare_completion(data: bytes, model: Model, limit: int) -> Job:
    body = parse_body(data, CompletionRequest)
    model.check_name(body.model)
    sampling = read_sampling(body, model, body.logprobs, "logprobs")
    if body.max_tokens == 0 and not body.echo:
        raise BadField("max_tokens", "must be at least 1, unless echo is true")
    prompts, total = [], 0
    for given in _split_prompts(body):
        prompts.append(_read_prompt(given, body, model, limit))
        total += len(prompts[-1].tokens) * body.n
        if total > limits.MAX_PROMPT_TOKENS:
            raise BadField("prompt", f"the prompts of all choices have more than {limits.MAX_PROMPT_TOKENS} tokens")
    pieces = model.vocabulary.plain_pieces if body.skip_special_tokens else model.vocabulary.pieces
    format = CompletionFormat(body, pieces, LogprobWriter(model.vocabulary, body.return_tokens_as_token_ids))
    return Job(body, prompts, sampling, pieces, format, grammar_for_completion(body))


def _split_prompts(body: CompletionRequest) -> list[str | list[int]]:
    if isinstance(body.prompt, str):
        return [body.prompt]
    kinds = set(map(type, body.prompt))
    if kinds <= {int}:
        return [cast(list[int], body.prompt)]
    if int in kinds:
        raise BadField("prompt", "mixes token ids with other things")
    if len(body.prompt) * body.n > limits.MAX_CHOICES:
        raise BadField("prompt", f"the number of prompts times n must be at most {limits.MAX_CHOICES}")
    return cast(list[str | list[int]], body.prompt)


def _read_prompt(given: str | list[int], body: CompletionRequest, model: Model, limit: int) -> Prompt:
    vocabulary, special = model.vocabulary, body.add_special_tokens
    tokens = (
        vocabulary.encode_prompt(given, "prompt", limit, add_special_tokens=special)
        if isinstance(given, str)
        else given
    )
    vocabulary.check(tokens, "prompt")
    max_tokens = answer_length(body, model, len(tokens), limit, DEFAULT_MAX_TOKENS, "prompt")
    if not body.echo:
        return Prompt(tokens, max_tokens)
    scored = body.logprobs is not None
    if isinstance(given, str):
        return Prompt(
            tokens, max_tokens, given, vocabulary.offsets(given, add_special_tokens=special) if scored else None
        )
    detokenizer = Detokenizer(vocabulary.pieces)
    texts = [detokenizer.step(token) for token in tokens]
    offsets = list(accumulate(map(len, texts[:-1]), initial=0)) if scored else None
    return Prompt(tokens, max_tokens, "".join(texts) + detokenizer.flush(), offsets)


class CompletionFormat:
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, pieces: Mapping[int, str | bytes], writer: LogprobWriter) -> None:
        self._body = body
        self._pieces = pieces
        self._writer = writer
        self._positions: dict[int, tuple[Detokenizer, int]] = {}  # How far each choice's text offsets have come.

    def extras(self, prompts: list[Prompt]) -> dict[str, Any]:
        return {}

    def whole(self, choice: Choice) -> dict[str, Any]:
        return self.chunk(choice, 0, len(choice.tokens), True)

    def chunk(self, choice: Choice, start: int, stop: int, last: bool) -> dict[str, Any]:
        text = "".join(choice.texts[start:stop])
        if start == 0 and choice.prompt.echo:
            text = choice.prompt.echo + text
        chunk: dict[str, Any] = {"index": choice.index, "text": text, "logprobs": None, "finish_reason": None}
        if last:
            chunk.update(text=text + choice.held_text(), finish_reason=choice.finish_reason)
            chunk["stop_reason"] = choice.stop_reason
        if self._body.logprobs is not None:
            chunk["logprobs"] = self._logprobs(choice, start, stop)
        if self._body.return_token_ids:
            chunk["token_ids"] = choice.tokens[start:stop]
            if start == 0:
                chunk["prompt_token_ids"] = choice.prompt.tokens
        return chunk

    def _logprobs(self, choice: Choice, start: int, stop: int) -> dict[str, Any]:
        prompt, tokens = choice.prompt, choice.tokens[start:stop]
        scores: list[Logprobs | None] = list(choice.logprobs[start:stop])
        detokenizer, position = self._positions.get(choice.index) or (Detokenizer(self._pieces), len(prompt.echo or ""))
        *offsets, position = accumulate((len(detokenizer.step(token)) for token in tokens), initial=position)
        self._positions[choice.index] = detokenizer, position
        if start == 0 and prompt.offsets is not None:
            known = len(choice.prompt_logprobs) + 1  # Short of the whole prompt only if the request was aborted.
            tokens = prompt.tokens[:known] + tokens
            scores = [None, *choice.prompt_logprobs, *scores]
            offsets = prompt.offsets[:known] + offsets
        return self._writer.for_completion(tokens, scores, offsets)
