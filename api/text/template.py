"""Chat templates, rendered as transformers renders them. They come with the model, so they run in a sandbox."""

import hashlib
import io
import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.query import Call, Conversation, TemplateOptions, Turn
from rankguard.api.text.parsers import kimi_k2
from rankguard.api.text.tokenizer import read_object, special_tokens
from rankguard.api.values import parse_json
from rankguard.api.work import stop_if_abandoned
from rankguard.spec.errors import SetupError

_CUT = "RANKGUARD_FINAL_MESSAGE_ENDS_HERE"


class ChatTemplates:
    """A model has none, one, or several by name."""

    def __init__(self, sources: dict[str, str], variables: dict[str, str]) -> None:
        self._sources = sources
        self._variables = variables
        self._wants_parts: dict[str, bool] = {}
        environment = _environment()
        try:
            self._templates = {name: environment.from_string(source) for name, source in sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template is not valid Jinja, in line {error.lineno}: {error.message}") from None

    def render(self, conversation: Conversation) -> str:
        chat = conversation.options
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise BadField("messages", "this model has no chat template; give the server one with --chat-template")
        if not conversation.turns:
            raise BadField("messages", "must hold at least one message")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise BadField("continue_final_message", "cannot be true together with add_generation_prompt")
        knows_developer = any(quoted in self._sources[name] for quoted in ("'developer'", '"developer"'))
        messages = [_plain_message(turn, knows_developer) for turn in conversation.turns]
        if "[TOOL_CALLS]" in self._sources[name]:
            _shorten_call_ids(messages)
        if kimi_k2.SEPARATOR in self._sources[name]:
            _number_call_ids(messages)
        if chat.continue_final_message:
            messages[-1]["content"] += _CUT + " "
        if self._needs_parts(name):
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        variables = self._variables_for(chat, messages)
        try:
            text = _joined(self._templates[name].generate(variables))
            text.encode()  # A template can make half of a surrogate pair, which no tokenizer takes.
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadField("messages", f"the chat template refused them: {error}") from None
        return _cut_after_final_message(text) if chat.continue_final_message else text

    def _needs_parts(self, name: str) -> bool:
        """The templates of some multimodal models print nothing for a message whose content is a plain string."""

        def prints(content: object) -> bool:
            variables = self._variables_for(TemplateOptions(), [{"role": "user", "content": content}])
            with suppress(Exception):
                return _CUT in _joined(self._templates[name].generate(variables))
            return False

        if name not in self._wants_parts:
            self._wants_parts[name] = not prints(_CUT) and prints(_as_parts(_CUT))
        return self._wants_parts[name]

    def _variables_for(self, chat: TemplateOptions, messages: list[dict[str, Any]]) -> dict[str, Any]:
        own = {
            "messages": messages,
            "tools": chat.tools or None,
            "documents": chat.documents,
            "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message,
        }
        for key in (*own, "continue_final_message", "chat_template"):
            if key in chat.chat_template_kwargs:
                raise BadField("chat_template_kwargs", f"cannot set `{key}`")
        effort: dict[str, Any] = {}
        if chat.reasoning_effort is not None:
            effort = {"reasoning_effort": chat.reasoning_effort, "enable_thinking": chat.reasoning_effort != "none"}
        return self._variables | effort | chat.chat_template_kwargs | own


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def read_templates(folder: Path, config: dict[str, Any], override: str | None) -> ChatTemplates:
    """`override` is --chat-template: a file's name, or the template itself."""
    files = {path.stem: path for path in (folder / "additional_chat_templates").glob("*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    inline = config.get("chat_template") or read_object(folder / "chat_template.json").get("chat_template") or []
    if override is not None and ("{{" in override or "{%" in override):
        sources = {"default": override}
    elif override is not None:
        sources = {"default": _read(Path(override).expanduser())}
    elif files:
        sources = {name: _read(path) for name, path in files.items()}
    elif isinstance(inline, str):
        sources = {"default": inline}
    else:
        try:
            sources = {entry.name: entry.template for entry in msgspec.convert(inline, list[_NamedTemplate])}
        except msgspec.ValidationError as error:
            raise SetupError(f"the model has a wrong chat_template: {error}") from None
    return ChatTemplates(sources, special_tokens(config))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read the chat template {path}: {error}") from None


def _plain_message(turn: Turn, knows_developer: bool) -> dict[str, Any]:
    fields = {
        "role": "system" if turn.role == "developer" and not knows_developer else turn.role,
        "content": turn.text,
        "name": turn.name,
        "tool_calls": [_plain_call(call) for call in turn.calls] or None,
        "tool_call_id": turn.call_id,
        **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning),
    }
    return {key: value for key, value in fields.items() if value is not None}


def _plain_call(call: Call) -> dict[str, Any]:
    """Templates want arguments as an object. Ones that the model left unfinished stay as text."""
    arguments = call.arguments
    if isinstance(arguments, str) and arguments.strip():
        with suppress(BadField):
            arguments = parse_json(arguments, "messages")
    named = {"id": call.id} if call.id is not None else {}
    return named | {"type": "function", "function": {"name": call.name, "arguments": arguments or {}}}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _shorten_call_ids(messages: list[dict[str, Any]]) -> None:
    """Mistral's templates refuse an id that is not nine letters and digits."""
    for message in messages:
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", ()))]:
            if key in holder and not re.fullmatch("[A-Za-z0-9]{9}", holder[key]):
                holder[key] = hashlib.sha256(holder[key].encode()).hexdigest()[:9]


def _number_call_ids(messages: list[dict[str, Any]]) -> None:
    """Kimi names the function only in a call's id, and copies the form of the ids that it sees."""
    numbers, renamed = count(), {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            renamed[call.get("id")] = call["id"] = f"functions.{call['function']['name']}:{next(numbers)}"
        if "tool_call_id" in message:
            message["tool_call_id"] = renamed.get(message["tool_call_id"], message["tool_call_id"])


def _joined(pieces: Iterable[str]) -> str:
    """A template's time and output can grow much faster than its input."""
    text, deadline = io.StringIO(), time.thread_time() + limits.RENDER_SECONDS
    for number, piece in enumerate(pieces, 1):
        if text.tell() + len(piece) > limits.MAX_RENDERED_CHARACTERS:
            raise OverflowError(f"they make more than {limits.MAX_RENDERED_CHARACTERS} characters")
        text.write(piece)
        if number % 16 == 0:
            stop_if_abandoned()
            if time.thread_time() > deadline:
                raise OverflowError(f"they take more than {limits.RENDER_SECONDS} s")
    return text.getvalue()


def _cut_after_final_message(text: str) -> str:
    before, cut, after = text.rpartition(_CUT)
    if not cut:
        raise BadField("continue_final_message", "the chat template leaves the final message out")
    # A template that trimmed the space behind the cut would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only lets them through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _environment() -> jinja2.Environment:
    def to_json(
        value: object, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
    ) -> str:
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        return encoder.encode(value) if indent is None else _joined(encoder.iterencode(value))

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=lambda format: datetime.now().strftime(format))
    return environment
