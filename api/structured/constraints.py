"""What a request demands of its answer's form, written as one llguidance grammar."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.http.bodies import parse_json
from rankguard.api.openai.schemas import ChatRequest, Function, GenerationRequest, StructuredOutputs
from rankguard.api.openai.tools import ToolUse
from rankguard.api.text.parsers import reasoning, tool_calls

# Room for a line break and deep indentation, but not for padding without end.
JSON_WHITESPACE = r"[\x20\x09]{1,2}|\x0D?\x0A[\x20\x09]{0,40}"
# Otherwise each mask spells out and tokenizes all the text that must follow, however long it is.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_ANY_TEXT = "/(?s:.*)/"
_ANY_OBJECT = {"type": "object"}


def grammar_for_completion(body: GenerationRequest) -> tuple[str, str] | None:
    """Returns the field that asks for a grammar, and the grammar."""
    demand = _read_demand(body)
    if demand is None:
        return None
    writer = _Writer(demand[0], {})
    return writer.finish(writer.content(demand[1]))


def grammar_for_chat(
    body: ChatRequest, start: reasoning.Start, tools: ToolUse | None, added_ids: Mapping[str, int]
) -> tuple[str, str] | None:
    demand = _read_demand(body)
    forced = tools is not None and tools.mode != "auto"
    strict = tools is not None and any(function.strict for function in tools.functions)
    if demand is None and not forced and not strict:
        return None
    writer = _Writer("tools" if forced or demand is None else demand[0], added_ids)
    if tools is None:
        assert demand is not None
        answer = writer.content(demand[1])
    elif tools.mode == "named":
        answer = writer.arguments(tools.functions[0])
    elif forced:
        answer = writer.calls(tools, body.parallel_tool_calls)
    elif demand is not None:
        answer = f"({writer.calls(tools, body.parallel_tool_calls)} | {writer.content(demand[1])})"
    else:
        answer = writer.text_or_calls(tools, body.parallel_tool_calls)
    return writer.finish(f"{writer.thought(start)} {answer}")


def _read_demand(body: GenerationRequest) -> tuple[str, StructuredOutputs] | None:
    """vLLM has three spellings of the same thing."""
    options = body.structured_outputs or StructuredOutputs()
    if options.disable_additional_properties:
        raise BadField("structured_outputs", "for disable_additional_properties, set additionalProperties to false")
    demands = {
        "guided_json": StructuredOutputs(json=body.guided_json),
        "guided_regex": StructuredOutputs(regex=body.guided_regex),
        "guided_choice": StructuredOutputs(choice=body.guided_choice),
        "guided_grammar": StructuredOutputs(grammar=body.guided_grammar),
        "structured_outputs": options,
    }
    format = body.response_format
    if format is not None and format.type == "json_object":
        demands["response_format"] = StructuredOutputs(json_object=True)
    elif format is not None and format.type == "json_schema":
        if format.json_schema is None or format.json_schema.schema is None:
            raise BadField("response_format", "json_schema needs json_schema.schema")
        demands["response_format"] = StructuredOutputs(json=format.json_schema.schema)
    given = [
        (field, msgspec.structs.replace(demand, disable_any_whitespace=options.disable_any_whitespace))
        for field, demand in demands.items()
        for part in (demand.json, demand.json_object or None, demand.regex, demand.choice, demand.grammar)
        if part is not None
    ]
    if len(given) > 1:
        raise BadField(given[0][0], f"only one constraint may be given, and {given[1][0]} has another")
    return given[0] if given else None


class _Writer:
    """Each method adds the rules that it needs, and returns an expression in Lark's syntax."""

    def __init__(self, field: str, added_ids: Mapping[str, int]) -> None:
        self._field = field
        self._added_ids = added_ids
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []

    def finish(self, start: str) -> tuple[str, str]:
        main = {"name": "main", "lark_grammar": "\n".join([_NO_FORCING, f"start: {start}", *self._rules])}
        source = msgspec.json.encode({"grammars": [main, *self._parts]})
        if len(source) > limits.MAX_GRAMMAR_BYTES:
            raise BadField(self._field, f"is larger than {limits.MAX_GRAMMAR_BYTES} bytes")
        return self._field, source.decode()

    def content(self, demand: StructuredOutputs) -> str:
        if demand.choice is not None:
            if not demand.choice:
                raise BadField(self._field, "needs at least one choice")
            return self._rule("CHOICE", " | ".join(map(_literal, demand.choice)))
        if demand.regex is not None:
            from llguidance import regex_to_lark

            return self._part(lark_grammar=f"start: /{regex_to_lark(demand.regex)}/" if demand.regex else "start:")
        if demand.grammar is not None:
            from llguidance import grammar_from

            try:
                return self._part(lark_grammar=grammar_from("grammar", self._bounded(demand.grammar)))
            except ValueError as error:
                raise BadField(self._field, str(error)) from None
        schema = parse_json(demand.json, self._field) if isinstance(demand.json, str) else demand.json
        return self._json(_ANY_OBJECT if demand.json is None else schema, compact=bool(demand.disable_any_whitespace))

    def arguments(self, function: Function) -> str:
        no_arguments = _ANY_OBJECT | {"additionalProperties": False}
        return self._json((function.parameters or no_arguments) | _ANY_OBJECT)

    def calls(self, tools: ToolUse, parallel: bool) -> str:
        call = self._call(tools)
        if tools.style == "hermes":
            call, separator = f"{self._marker(tool_calls.OPEN)} {call}", r'"\n"'
        else:
            separator = '"; "'
        tag = f"{self._marker(tool_calls.PYTHON_TAG)}?" if tools.style != "hermes" else ""
        return rf'"\n\n"? {tag} {call}' + (f" ({separator} {call})*" if parallel else "")

    def text_or_calls(self, tools: ToolUse, parallel: bool) -> str:
        if tools.style != "hermes":
            call_like = rf'/\s*/ ("{{" | {_literal(tool_calls.PYTHON_TAG)}) {_ANY_TEXT}'
            return f"({self.calls(tools, parallel)} | {self._rule('TEXT', f'{_ANY_TEXT} & ~({call_like})')})"
        calls = f"({self._text_until(tool_calls.OPEN)} {self._call(tools)}){'*' if parallel else '?'}"
        return f"{calls} {self._text_without(tool_calls.OPEN)}"

    def thought(self, start: reasoning.Start) -> str:
        if start == "past":
            return ""
        opening, rest = self._marker(reasoning.OPEN), self._text_until(reasoning.CLOSE)
        if start == "undecided":
            return f"({opening} {rest})?"
        return f"{opening}? {rest}" if reasoning.OPEN in self._added_ids else rest

    def _call(self, tools: ToolUse) -> str:
        """One call, from behind its opening tag."""
        key = "arguments" if tools.style == "hermes" else "parameters"
        options = []
        for function in tools.functions:
            head = f'{{"name": {_literal(function.name)}, "{key}": '
            held_to_schema = tools.mode != "auto" or function.strict
            arguments = self.arguments(function) if held_to_schema else self._json(_ANY_OBJECT)
            options.append(f'{_literal(head)} {arguments} "}}"')
        call = self._rule("call", " | ".join(options))
        return rf'"\n" {call} "\n" {self._marker(tool_calls.CLOSE)}' if tools.style == "hermes" else call

    def _marker(self, text: str) -> str:
        """A marker is a token of its own in the models that were trained on it, and plain text in the others."""
        return f"<[{self._added_ids[text]}]>" if text in self._added_ids else _literal(text)

    def _text_without(self, marker: str) -> str:
        return self._rule("TEXT", f"{_ANY_TEXT} & ~({_ANY_TEXT} {_literal(marker)} {_ANY_TEXT})")

    def _text_until(self, marker: str) -> str:
        if marker in self._added_ids:
            return f"{self._text_without(marker)} {self._marker(marker)}"
        return self._rule("until", f"{_ANY_TEXT} {_literal(marker)}", "[lazy]")

    def _json(self, schema: object, *, compact: bool = False) -> str:
        if not isinstance(schema, dict):
            raise BadField(self._field, "the schema must be a JSON object")
        options = {"whitespace_flexible": False} if compact else {"whitespace_pattern": JSON_WHITESPACE}
        return self._part(json_schema=schema | {"x-guidance": options})

    def _bounded(self, text: str) -> str:
        if len(text) > limits.MAX_GRAMMAR_BYTES:
            raise BadField(self._field, f"is larger than {limits.MAX_GRAMMAR_BYTES} bytes")
        return text

    def _rule(self, kind: str, expression: str, attributes: str = "") -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        return name

    def _part(self, **grammar: object) -> str:
        """A grammar of its own, so that what a client wrote cannot reach into ours."""
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name, **grammar})
        return f"@{name}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
