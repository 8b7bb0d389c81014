"""A conversation as the messages that one chat template takes. What it needs is learned by trying it out."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count, groupby, pairwise
from typing import Any

from msgspec import structs

from rankguard.api.errors import BadField
from rankguard.api.query import Call, Turn
from rankguard.api.text.parsers import kimi_k2
from rankguard.api.text.parsers.calls import CallParser, dumps
from rankguard.api.values import parse_json

Message = dict[str, Any]
_MARK = "RANKGUARD_IS_THIS_PRINTED"


@dataclass(frozen=True)
class MessageForm:
    """With the defaults, a template gets what transformers would give it."""

    calls: type[CallParser]
    has_developer: bool = False
    short_ids: bool = False  # Mistral's refuse an id that is not nine letters and digits.
    named_ids: bool = False  # Kimi names the function only in a call's id, and copies the ids that it sees.
    parts: bool = False  # Those of some multimodal models print nothing for a plain string.
    text_arguments: bool = False  # DeepSeek's join them to a string.
    only_objects: bool = False  # Qwen3-Coder's go through the arguments' keys, so they fail on a text.
    one_call: bool = False  # Llama 3's refuse a turn with two.
    calls_in_content: bool = False  # Granite 3's print only a turn's content.
    results_from_user: bool = False  # Gemma's know no role for a tool.
    hides_tools: bool = False
    whole_tools: bool = False  # Some fail on a tool that has no parameters.

    def tools(self, tools: list[Message]) -> list[Message]:
        return [_whole(tool) for tool in tools] if self.whole_tools else tools

    def messages(self, turns: list[Turn]) -> list[Message]:
        if self.short_ids:
            turns = [_with_short_ids(turn) for turn in turns]
        if self.named_ids:
            turns = list(_with_named_ids(turns))
        if self.one_call:
            turns = list(_one_call_a_turn(turns))
        if self.results_from_user:
            turns = list(_results_from_user(turns))
        return [self._message(turn) for turn in turns]

    def _message(self, turn: Turn) -> Message:
        text, calls = turn.text, turn.calls
        if calls and self.calls_in_content:
            written = self.calls.write([(call.name, _as_object(call)) for call in calls])
            text, calls = f"{text}\n{written}" if text else written, []
        fields = {
            "role": "system" if turn.role == "developer" and not self.has_developer else turn.role,
            "content": [{"type": "text", "text": text}] if self.parts else text,
            "name": turn.name,
            "tool_calls": [self._call(call) for call in calls] or None,
            "tool_call_id": turn.call_id,
            **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning),
        }
        return {key: value for key, value in fields.items() if value is not None}

    def _call(self, call: Call) -> Message:
        arguments = (_as_text if self.text_arguments else _as_object if self.only_objects else _parsed)(call)
        named = {"id": call.id} if call.id is not None else {}
        return named | {"type": "function", "function": {"name": call.name, "arguments": arguments}}


def find_form(
    source: str, calls: type[CallParser], render: Callable[[list[Message], list[Message]], str]
) -> MessageForm:
    """`render` takes messages and tools. A form departs from transformers' only where that is seen to help."""

    def printed(form: MessageForm, turns: list[Turn], tools: list[Message]) -> str:
        with suppress(Exception):  # A template is a program, and may raise anything.
            return render(form.messages(turns), form.tools(tools))
        return ""

    form = MessageForm(
        calls,
        has_developer="'developer'" in source or '"developer"' in source,
        short_ids="[TOOL_CALLS]" in source,
        named_ids=kimi_k2.SEPARATOR in source,
    )
    ask = [Turn("user", _MARK)]
    form = next((each for each in (form, replace(form, parts=True)) if _MARK in printed(each, ask, [])), form)

    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
    tools = [{"type": "function", "function": {"name": "look_up", "description": "Finds.", "parameters": schema}}]
    form = replace(form, hides_tools=printed(form, ask, tools) == printed(form, ask, []) != "")
    bare = [{"type": "function", "function": {"name": "look_up"}}]
    form = next((each for each in (form, replace(form, whole_tools=True)) if printed(each, ask, bare)), form)

    marks = [f"{_MARK}_{number}" for number in range(4)]
    two_calls = [Call("look_up", {"key": mark}, f"call_{mark[-1]}") for mark in marks[:2]]
    results = [Turn("tool", mark, call_id=call.id) for mark, call in zip(marks[2:], two_calls, strict=True)]
    loop = [*ask, Turn("assistant", "", calls=two_calls), *results]
    candidates = (
        form,
        replace(form, text_arguments=True),
        replace(form, one_call=True),
        replace(form, calls_in_content=True),
        replace(form, calls_in_content=True, results_from_user=True),
    )
    form = next((each for each in candidates if all(mark in printed(each, loop, tools) for mark in marks)), form)
    cut_short = [*ask, Turn("assistant", "", calls=[Call("look_up", f'{{"key": "{marks[0]}', "id")])]
    objects = replace(form, only_objects=True)
    return next((each for each in (form, objects) if marks[0] in printed(each, cut_short, tools)), form)


def _whole(tool: Message) -> Message:
    if not isinstance(given := tool.get("function"), dict):
        return tool
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": given | {key: value for key, value in defaults.items() if not given.get(key)}}


def _parsed(call: Call) -> object:
    """Arguments that the model left unfinished stay as text."""
    if not isinstance(call.arguments, str):
        return call.arguments or {}
    with suppress(BadField):
        return parse_json(call.arguments.strip() or "{}", "messages") or {}
    return call.arguments


def _as_object(call: Call) -> dict[str, Any]:
    return arguments if isinstance(arguments := _parsed(call), dict) else {"unparsed": call.arguments}


def _as_text(call: Call) -> str:
    """As the model wrote them, where the client kept that."""
    if isinstance(call.arguments, str) and call.arguments.strip():
        return call.arguments
    return dumps(_parsed(call))


def _with_short_ids(turn: Turn) -> Turn:
    def short(id: str | None) -> str:
        return id if id and re.fullmatch("[A-Za-z0-9]{9}", id) else hashlib.sha256((id or "").encode()).hexdigest()[:9]

    calls = [structs.replace(call, id=short(call.id)) for call in turn.calls]
    return structs.replace(turn, calls=calls, call_id=short(turn.call_id) if turn.role == "tool" else turn.call_id)


def _with_named_ids(turns: list[Turn]) -> Iterator[Turn]:
    numbers = count()
    renamed: dict[str | None, str | None] = {}
    for turn in turns:
        calls = [structs.replace(call, id=f"functions.{call.name}:{next(numbers)}") for call in turn.calls]
        renamed |= {old.id: new.id for old, new in zip(turn.calls, calls, strict=True)}
        yield structs.replace(turn, calls=calls, call_id=turn.call_id and renamed.get(turn.call_id, turn.call_id))


def _one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Such a template prints no ids, so each result must follow its own call."""
    starts = [place for place, turn in enumerate(turns) if turn.role != "tool" or not place]
    for start, stop in pairwise([*starts, len(turns)]):
        turn, results = turns[start], turns[start + 1 : stop]
        if len(turn.calls) < 2:
            yield from turns[start:stop]
            continue
        by_id = defaultdict(list)
        for result in results:
            by_id[result.call_id].append(result)
        for number, call in enumerate(turn.calls):
            yield Turn("assistant", "", calls=[call]) if number else structs.replace(turn, calls=[call])
            yield from by_id.pop(call.id, ())
        yield from chain.from_iterable(by_id.values())


def _results_from_user(turns: list[Turn]) -> Iterator[Turn]:
    """Such a template wants the roles to alternate, so results share a turn with each other and with a user's words."""
    for is_input, group in groupby(turns, lambda turn: turn.role in ("tool", "user")):
        run = list(group)
        if is_input and any(turn.role == "tool" for turn in run):
            texts = (
                f"<tool_response>\n{each.text}\n</tool_response>" if each.role == "tool" else each.text for each in run
            )
            run = [Turn("user", "\n".join(texts))]
        yield from run
