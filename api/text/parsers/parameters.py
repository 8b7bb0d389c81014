"""A function's schema, for formats that write a string bare and any other value as JSON. Only it tells 7 from "7"."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from rankguard.api.errors import BadField
from rankguard.api.query import Function, ToolUse
from rankguard.api.text.lark import ANY_TEXT, Rules, literal
from rankguard.api.text.parsers.calls import dumps, is_held_to_schema
from rankguard.api.work import stop_if_abandoned

Schema = dict[str, Any]
_MOST_STEPS = 256  # Through one parameter's references and alternatives, which may run in a circle.
_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Chat templates print these, so models do.


class Parameters:
    def __init__(self, schema: Schema) -> None:
        self._root = schema
        whole = next(iter(self._alternatives(schema)), {})
        self._properties = _field(whole, "properties", dict)
        self._required = {key for key in _field(whole, "required", list) if isinstance(key, str)}
        self._is_open = not self._properties and whole.get("additionalProperties") is not False

    def types_of(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        types = [_types(each) for each in self._alternatives(self._properties.get(key))]
        return set().union(*types) if all(types) else set()

    def grammar(self, rules: Rules, argument: Callable[[str | None, str], str], ends: tuple[str, ...]) -> str:
        """`argument` writes one from its key, if fixed, and its value with the first of `ends`. They come in order."""
        if self._is_open:
            return f"({argument(None, _text(rules, ANY_TEXT, ends))})*"
        return " ".join(
            f"({argument(key, self._value(rules, schema, ends))}){'' if key in self._required else '?'}"
            for key, schema in self._properties.items()
        )

    def _value(self, rules: Rules, schema: object, ends: tuple[str, ...]) -> str:
        stop_if_abandoned()
        texts, others = [], []
        for each in self._alternatives(schema):
            types = _types(each)
            if not types or "string" in types:
                texts.append(_strings(each))
            if types - {"string"}:
                others.append(each | {"type": sorted(_declared(each) - {"string"} or types - {"string"})})
        options = [_text(rules, " | ".join(texts), ends)] if texts else []
        if others:
            options.append(f"{rules.json(self._on_its_own({'anyOf': others}))} {rules.marker(ends[0])}")
        if not options:
            raise BadField(rules.field, "a parameter's schema allows no value, or has a `$ref` that leads nowhere")
        return f"({' | '.join(options)})"

    def _alternatives(self, schema: object) -> list[Schema]:
        return [each for each in islice(self._walk(schema), _MOST_STEPS) if each is not None]

    def _walk(self, schema: object) -> Iterator[Schema | None]:
        """None for each step that is not yet an alternative."""
        waiting = [schema]
        while waiting:
            if not isinstance(each := waiting.pop(), dict):
                yield {} if each is True else None
            elif isinstance(reference := each.get("$ref"), str):
                waiting.append(self._target(reference))
                yield None
            elif choices := _field(each, "anyOf", list) or _field(each, "oneOf", list):
                waiting += reversed(choices[:_MOST_STEPS])
                yield None
            elif len(parts := _field(each, "allOf", list)) == 1:
                waiting += parts
                yield None
            else:
                yield each

    def _target(self, reference: str) -> object:
        found: Any = self._root
        for key in reference.split("/")[1:]:
            found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def _on_its_own(self, schema: Schema) -> Schema:
        """A part of the schema, with what its references lead to."""
        if b'"$ref"' not in msgspec.json.encode(schema):
            return schema
        return {**_rebased(schema), "$defs": {"root": self._rebased_root}}

    @cached_property
    def _rebased_root(self) -> Schema:
        return _rebased(self._root)


def parameters_of(function: Function, tools: ToolUse) -> Parameters:
    """As far as a grammar holds the model to them."""
    held = is_held_to_schema(function, tools)
    return Parameters(function.parameters or {"additionalProperties": False} if held else {})


def bare(value: object) -> str:
    return value if isinstance(value, str) else dumps(value)


def as_json(text: str, types: set[str]) -> str:
    """What is not JSON, or may be a string and is of no other type allowed, is a string."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPES[type(msgspec.json.decode(word))]
    except (msgspec.DecodeError, RecursionError):
        return dumps(text)
    is_string = kind == "string" or ("string" in types and kind not in types)
    return dumps(text) if is_string else word


def _field(schema: Schema, key: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(key), kind) else kind()


def _constants(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else list(_field(schema, "enum", list))


def _declared(schema: Schema) -> set[str]:
    names = _field(schema, "type", list) or [schema.get("type")]
    return {name.lower() for name in names if isinstance(name, str)}


def _types(schema: Schema) -> set[str]:
    declared = {"number" if name == "integer" else name for name in _declared(schema)}
    implied = {"object"} if "properties" in schema else set()
    return {_TYPES[type(value)] for value in _constants(schema)} or declared or implied


def _strings(schema: Schema) -> str:
    """A terminal for the strings that a schema allows."""
    from llguidance import regex_to_lark

    if constants := _constants(schema):
        return " | ".join(literal(value) for value in constants if isinstance(value, str))
    least, most = _field(schema, "minLength", int), schema.get("maxLength")
    text = f"/(?s:.{{{least},{most if isinstance(most, int) else ''}}})/"
    if pattern := _field(schema, "pattern", str):
        inner, is_last = re.subn(r"(?<!\\)\$\Z", "", pattern.removeprefix("^"))
        before, after = "" if pattern.startswith("^") else ANY_TEXT, "" if is_last else ANY_TEXT
        text += f" & ({before} /({regex_to_lark(inner, 'dw')})/ {after})"
    return text


def _text(rules: Rules, text: str, ends: tuple[str, ...]) -> str:
    return rules.text_until(ends[0], rules.text_without(*ends, text=text))


def _rebased(schema: Schema) -> Schema:
    return msgspec.json.decode(msgspec.json.encode(schema).replace(b'"$ref":"#', b'"$ref":"#/$defs/root'), type=Schema)
