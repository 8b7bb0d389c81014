"""`POST /v1/chat/completions`."""

from collections import defaultdict
from typing import Any

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.generation.backend import Model
from rankguard.api.generation.choice import Choice, Prompt
from rankguard.api.generation.sampling import answer_length, read_sampling
from rankguard.api.http.answers import Job
from rankguard.api.http.bodies import parse_body
from rankguard.api.openai.logprobs import LogprobWriter
from rankguard.api.openai.schemas import ChatRequest, Tool
from rankguard.api.openai.tools import ToolUse, read_tool_use
from rankguard.api.structured.constraints import grammar_for_chat
from rankguard.api.text.parsers import reasoning
from rankguard.api.text.parsers.reasoning import ReasoningParser
from rankguard.api.text.parsers.tool_calls import CallPiece
from rankguard.api.text.template import text_of


def prepare_chat(data: bytes, model: Model, limit: int) -> Job:
    body, vocabulary = parse_body(data, ChatRequest), model.vocabulary
    model.check_name(body.model)
    if body.echo:
        raise BadField("echo", "is supported by /v1/completions only")
    if body.max_tokens == 0:
        raise BadField("max_tokens", "must be at least 1")
    if body.top_logprobs and not body.logprobs:
        raise BadField("top_logprobs", "needs logprobs to be true")
    sampling = read_sampling(body, model, body.top_logprobs if body.logprobs else None, "top_logprobs")
    tools = read_tool_use(body, model.settings)

    text = model.templates.render(body)
    tokens = vocabulary.encode_prompt(text, "messages", limit, add_special_tokens=body.add_special_tokens)
    vocabulary.check(tokens, "messages")
    prompt = Prompt(tokens, answer_length(body, model, len(tokens), limit, model.defaults.max_new_tokens, "messages"))
    if len(tokens) * body.n > limits.MAX_PROMPT_TOKENS:
        raise BadField("n", f"the prompts of all choices have more than {limits.MAX_PROMPT_TOKENS} tokens")

    continued = text_of(body.messages[-1]) if body.continue_final_message else ""
    start = reasoning.start_after(text, model.settings.reasoning_parser, continued)
    pieces = vocabulary.pieces
    if body.skip_special_tokens:
        pieces = vocabulary.plain_pieces if tools is None and start == "past" else vocabulary.marked_pieces
    format = ChatFormat(body, start, tools, LogprobWriter(vocabulary, body.return_tokens_as_token_ids))
    return Job(body, [prompt], sampling, pieces, format, grammar_for_chat(body, start, tools, vocabulary.added_ids))


class DeltaParser:
    """Sorts one choice's text into reasoning, content and tool calls."""

    def __init__(self, body: ChatRequest, start: reasoning.Start, tools: ToolUse | None) -> None:
        self._body = body
        self._reasoning = ReasoningParser(start)
        self._calls = tools.new_parser() if tools else None

    @property
    def called(self) -> bool:
        return self._calls is not None and self._calls.count > 0

    def feed(self, text: str, last: bool) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        thought, content = self._reasoning.feed(text, last)
        if thought and self._body.include_reasoning:
            delta["reasoning"] = delta["reasoning_content"] = thought  # Clients know it by either name.
        if self._calls is not None:
            parsed = self._calls.feed(content, last)
            content = parsed.content
            if calls := [_call(piece) for piece in parsed.calls if self._body.parallel_tool_calls or piece.index == 0]:
                delta["tool_calls"] = calls
        if content:
            delta["content"] = content
        return delta


class ChatFormat:
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatRequest, start: reasoning.Start, tools: ToolUse | None, writer: LogprobWriter) -> None:
        self._body = body
        self._writer = writer
        self._parsed = tools is not None or start != "past"
        self._parsers: dict[int, DeltaParser] = defaultdict(lambda: DeltaParser(body, start, tools))

    def extras(self, prompts: list[Prompt]) -> dict[str, Any]:
        return {"prompt_token_ids": prompts[0].tokens} if self._body.return_token_ids else {}

    def whole(self, choice: Choice) -> dict[str, Any]:
        whole = self.chunk(choice, 0, len(choice.tokens), True)
        assert whole is not None
        message = whole["message"] = whole.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        message.setdefault("content", None if "tool_calls" in message or "reasoning" in message else "")
        return whole

    def chunk(self, choice: Choice, start: int, stop: int, last: bool) -> dict[str, Any] | None:
        body, text = self._body, "".join(choice.texts[start:stop])
        if last:
            text += choice.held_text()
        delta = self._parsers[choice.index].feed(text, last) if self._parsed else {"content": text}
        if start == 0:
            delta = {"role": "assistant"} | delta
        chunk: dict[str, Any] = {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}
        if last:
            called = self._parsed and self._parsers[choice.index].called and choice.finish_reason == "stop"
            called = called and not isinstance(body.tool_choice, Tool)  # A named call ends with `stop`, as at OpenAI.
            chunk.update(finish_reason="tool_calls" if called else choice.finish_reason, stop_reason=choice.stop_reason)
        if body.logprobs:
            chunk["logprobs"] = self._writer.for_chat(choice.tokens[start:stop], choice.logprobs[start:stop])
        if body.return_token_ids:
            chunk["token_ids"] = choice.tokens[start:stop]
        return chunk if delta or last or body.logprobs or body.return_token_ids else None


def _call(piece: CallPiece) -> dict[str, Any]:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"index": piece.index, "id": piece.id, "type": "function", "function": function}
