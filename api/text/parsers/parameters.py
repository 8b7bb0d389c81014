"""A function's schema, for formats that write a string bare and any other value as JSON. Only it tells 7 from "7"."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice

import msgspec

from rankguard.api.errors import BadField
from rankguard.api.query import Function, ToolUse
from rankguard.api.text.json_schema import Schema, field, target
from rankguard.api.text.lark import ANY_TEXT, Rules, literal, schema_of
from rankguard.api.text.parsers.calls import dumps, is_held_to_schema
from rankguard.api.work import stop_if_abandoned

_MOST_STEPS = 256  # Through one parameter's references and alternatives, which may run in a circle.
_LONGEST_COUNTED = 4096  # Each counted character takes some 20 of the 250,000 states that llguidance's lexer may have.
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
    def __init__(self, schema: Schema, loose: bool = True) -> None:
        self._root = schema
        self._loose = loose
        whole = next(iter(self._alternatives(schema)), {})
        self._required = dict.fromkeys(key for key in field(whole, "required", list) if isinstance(key, str))
        listed = field(whole, "properties", dict)
        self._properties = listed | {key: {} for key in self._required if key not in listed}
        self._is_open = not self._properties and whole.get("additionalProperties") is not False

    def types_of(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        types = [_types(each) for each in self._alternatives(self._properties.get(key))]
        return set().union(*types) if all(types) else set()

    def grammar(self, rules: Rules, argument: Callable[[str | None, str], str], ends: tuple[str, ...]) -> str:
        """`argument` writes one from its key, if fixed, and its value with the first of `ends`. They come in order."""
        if self._is_open:
            return f"({argument(None, self._value(rules, {}, ends))})*"
        return " ".join(
            f"({argument(key, self._value(rules, schema, ends))}){'' if key in self._required else '?'}"
            for key, schema in self._properties.items()
            if key in self._required or not _allows_nothing(schema)
        )

    def _value(self, rules: Rules, schema: object, ends: tuple[str, ...]) -> str:
        stop_if_abandoned()
        texts, others = [], []
        for each in self._alternatives(schema):
            types = _types(each)
            if not types or "string" in types:
                texts.append(_strings(rules, each, ends))
            if types - {"string"}:
                others.append(each | {"type": sorted(_declared(each) - {"string"} or types - {"string"})})
        options = [rules.text_ending(text, ends[0])] if (text := " | ".join(filter(None, texts))) else []
        if others:
            options.append(
                f"{rules.json(self._on_its_own({'anyOf': others}), loose=self._loose)} {rules.marker(ends[0])}"
            )
        if not options:
            raise BadField(rules.field, "a parameter's schema allows no value, or has a `$ref` that leads nowhere")
        return f"({' | '.join(options)})"

    def _alternatives(self, schema: object) -> list[Schema]:
        return [
            each for each in islice(self._walk(schema), _MOST_STEPS) if each is not None and not _allows_nothing(each)
        ]

    def _walk(self, schema: object) -> Iterator[Schema | None]:
        """None for each step that is not yet an alternative."""
        waiting = [schema]
        while waiting:
            if not isinstance(each := waiting.pop(), dict):
                yield {} if each is True else None
            elif isinstance(reference := each.get("$ref"), str):
                waiting.append(target(self._root, reference))
                yield None
            elif choices := field(each, "anyOf", list) or field(each, "oneOf", list):
                waiting += reversed(choices[:_MOST_STEPS])
                yield None
            elif len(parts := field(each, "allOf", list)) == 1 and "type" not in each:
                waiting += parts
                yield None
            else:
                yield each

    def _on_its_own(self, schema: Schema) -> Schema:
        """A part of the schema, with what its references lead to."""
        if b'"$ref"' not in msgspec.json.encode(schema):
            return schema
        return {**_rebased(schema), "$defs": {"root": self._rebased_root}}

    @cached_property
    def _rebased_root(self) -> Schema:
        return _rebased(self._root)


def parameters_of(rules: Rules, function: Function, tools: ToolUse) -> Parameters:
    """As far as a grammar holds the model to them."""
    loose = not function.strict
    return Parameters(
        rules.enforceable(schema_of(function), loose) if is_held_to_schema(function, tools) else {}, loose
    )


def bare(value: object) -> str:
    return value if isinstance(value, str) else dumps(value)


def as_json(text: str, types: set[str]) -> str:
    """What is not JSON, or may be a string and is of no other type allowed, is a string."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        kind = _TYPES[type(json.loads(word, parse_constant=int))]  # Which refuses NaN, as JSON does.
    except (ValueError, RecursionError):
        return dumps(text)
    is_string = kind == "string" or ("string" in types and kind not in types)
    return dumps(text) if is_string else word


def _allows_nothing(schema: object) -> bool:
    return schema is False or (isinstance(schema, dict) and schema.get("enum") == [])


def _constants(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else list(field(schema, "enum", list))


def _declared(schema: Schema) -> set[str]:
    names = field(schema, "type", list) or [schema.get("type")]
    return {name.lower() for name in names if isinstance(name, str)}


def _types(schema: Schema) -> set[str]:
    declared = {"number" if name == "integer" else name for name in _declared(schema)}
    parts = [schema, *(each for each in field(schema, "allOf", list) if isinstance(each, dict))]
    implied = {"object" for each in parts if "properties" in each}
    return {_TYPES[type(value)] for value in _constants(schema)} or declared or implied


def _patterns(schema: Schema) -> list[str]:
    parts = (each for each in [schema, *field(schema, "allOf", list)] if isinstance(each, dict))
    return [pattern for each in parts if (pattern := field(each, "pattern", str))]


def _strings(rules: Rules, schema: Schema, ends: tuple[str, ...]) -> str:
    """A terminal for the strings that a schema allows, and that hold none of `ends`."""
    from llguidance import regex_to_lark

    if constants := _constants(schema):
        texts = (value for value in constants if isinstance(value, str) and not any(end in value for end in ends))
        return " | ".join(map(literal, texts))
    least, most, patterns = field(schema, "minLength", int), schema.get("maxLength"), _patterns(schema)
    most = most if isinstance(most, int) and most <= _LONGEST_COUNTED else None
    if not (least or patterns or most is not None):
        return rules.text_without(*ends)
    # Nothing uses this part. But it is refused if no string fits, where the terminal would fail in mid-answer.
    lengths: Schema = {key: schema[key] for key in ("minLength", "maxLength") if key in schema}
    rules.json(lengths | {"type": "string", "allOf": [{"pattern": each} for each in patterns] or [{}]})
    tags = {end[end.index("<") + 1 :].partition("\n")[0] for end in ends}
    text = f"/(?s:.{{{least},{'' if most is None else most}}})/ & /[^<]*(<{_not_beginning(tags)})*/"
    for pattern in patterns:
        inner, is_last = re.subn(r"(?<!\\)\$\Z", "", pattern.removeprefix("^"))
        before, after = "" if pattern.startswith("^") else ANY_TEXT, "" if is_last else ANY_TEXT
        text += f" & ({before} /({regex_to_lark(inner, 'dw')})/ {after})"
    return text


def _not_beginning(words: set[str]) -> str:
    """A pattern for a text without `<` that begins with none of `words`.

    It spells this out because llguidance runs out of fuel on a complement beside a limit of length.
    """
    rests = {first: {word[1:] for word in words if word[0] == first} for first in sorted({word[0] for word in words})}
    going_on = (f"|\\x{ord(first):02x}{_not_beginning(rest)}" for first, rest in rests.items() if "" not in rest)
    others = "".join(f"\\x{ord(first):02x}" for first in rests)
    return f"([^<{others}][^<]*{''.join(going_on)})?"


def _rebased(schema: Schema) -> Schema:
    return msgspec.json.decode(msgspec.json.encode(schema).replace(b'"$ref":"#', b'"$ref":"#/$defs/root'), type=Schema)
