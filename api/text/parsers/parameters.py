"""A function's schema, for formats that write a string bare and any other value as JSON. Only it tells 7 from "7"."""

import json
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice

import msgspec

from rankguard.api.errors import BadField
from rankguard.api.query import Function, ToolUse
from rankguard.api.text.json_schema import Schema, field, has_references, target
from rankguard.api.text.lark import ANY_TEXT, Rules, literal, schema_of
from rankguard.api.text.parsers.calls import dumps, is_held_to_schema
from rankguard.api.work import stop_if_abandoned

_MOST_STEPS = 256  # Through one parameter's references and alternatives, which may run in a circle.
_LONGEST_COUNTED = 4096  # Each counted character takes some 20 of the 250,000 states that llguidance's lexer may have.
_ABOUT_ALL_KEYS = ("patternProperties", "propertyNames", "minProperties", "maxProperties")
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
        parts = _parts(next(iter(self._alternatives(schema)), {}))
        required = (key for each in parts for key in field(each, "required", list))
        self._required = dict.fromkeys(key for key in required if isinstance(key, str))
        listed: Schema = {}
        for key, value in (item for each in parts for item in field(each, "properties", dict).items()):
            listed[key] = {"allOf": [listed[key], value]} if key in listed else value
        others = parts[0].get("additionalProperties")
        self._others = others if isinstance(others, dict | bool) else {}
        self._properties = listed | {key: self._others for key in self._required if key not in listed}
        self._unenforced = [keyword for each in parts for keyword in _ABOUT_ALL_KEYS if keyword in each]

    def types_of(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        types = [_types(each) for each in self._alternatives(self._properties.get(key, self._others))]
        return set().union(*types) if all(types) else set()

    def grammar(self, rules: Rules, argument: Callable[[str | None, str], str], ends: tuple[str, ...]) -> str:
        """`argument` writes one from its key, if fixed, and its value with the first of `ends`. They come in order."""
        if self._unenforced and not self._loose:
            raise BadField(rules.field, f"`{self._unenforced[0]}` cannot be enforced on a call in this model's format")
        if not self._properties and not _allows_nothing(self._others):
            return f"({argument(None, self._value(rules, self._others, ends))})*"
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
                if "allOf" in each:  # Nothing uses this part. It is refused if nothing fits, or if it is too large.
                    rules.json(self._on_its_own(each), loose=self._loose)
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
            elif parts:
                yield from self._flatten(each)
            else:
                yield each

    def _flatten(self, schema: Schema) -> Iterator[Schema | None]:
        """Ends with the schema, whose `allOf` then holds no other, and no reference."""
        waiting: list[object] = [schema]
        parts, seen = [], set()
        while waiting:
            yield None
            if (each := waiting.pop()) is True or id(each) in seen:
                continue
            if not isinstance(each, dict):
                return
            seen.add(id(each))
            parts.append({key: value for key, value in each.items() if key not in ("allOf", "$ref")})
            waiting += reversed(field(each, "allOf", list)[:_MOST_STEPS])
            waiting += [target(self._root, each["$ref"])] if field(each, "$ref", str) else []
        yield parts[0] | {"allOf": parts[1:] or [{}]}

    def _on_its_own(self, schema: Schema) -> Schema:
        """A part of the schema, with what its references lead to."""
        if not has_references(schema):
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


def _parts(schema: Schema) -> list[Schema]:
    return [schema, *field(schema, "allOf", list)]


def _constants(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else list(field(schema, "enum", list))


def _declared(schema: Schema) -> set[str]:
    names = field(schema, "type", list) or [schema.get("type")]
    return {name.lower() for name in names if isinstance(name, str)}


def _types(schema: Schema) -> set[str]:
    """Where its parts agree on none, `null`, so that llguidance gets it and refuses it."""
    said = [
        {_TYPES[type(value)] for value in _constants(each)}
        or {"number" if name == "integer" else name for name in _declared(each)}
        for each in _parts(schema)
    ]
    if not any(said):
        return {"object" for each in _parts(schema) if "properties" in each}
    return set.intersection(*filter(None, said)) or {"null"}


def _strings(rules: Rules, schema: Schema, ends: tuple[str, ...]) -> str:
    """A terminal for the strings that a schema allows, and that hold none of `ends`."""
    from llguidance import regex_to_lark

    parts = _parts(schema)
    if choices := [[text for text in each if isinstance(text, str)] for each in map(_constants, parts) if each]:
        common = set(choices[0]).intersection(*choices)
        return " | ".join(
            literal(text) for text in choices[0] if text in common and not any(end in text for end in ends)
        )
    patterns = [pattern for each in parts if (pattern := field(each, "pattern", str))]
    least = max(field(each, "minLength", int) for each in parts)
    limits = [limit for each in parts if isinstance(limit := each.get("maxLength"), int)]
    most = min((limit for limit in limits if limit <= _LONGEST_COUNTED), default=None)
    if not (least or patterns or most is not None):
        return rules.text_without(*ends)
    # Nothing uses this part. But it is refused if no string fits, where the terminal would fail in mid-answer.
    lengths: Schema = {"minLength": least} | ({"maxLength": min(limits)} if limits else {})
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
