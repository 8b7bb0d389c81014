"""Writing a grammar in llguidance's form of Lark."""

import json
from collections.abc import Mapping

import msgspec

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.query import ANY_OBJECT, Function
from rankguard.api.text.json_schema import Schema, drop_key_counts, make_enforceable, unlisted_keys
from rankguard.api.work import stop_if_abandoned

# Allows a line break and deep indentation, but not endless padding.
JSON_WHITESPACE = r"[\x20\x09]{1,2}|\x0D?\x0A[\x20\x09]{0,40}"
# With forcing, each mask would spell out and tokenize all the text that must follow, however long that is.
_NO_FORCING = '%llguidance {"no_forcing": true}'
ANY_TEXT = "/(?s:.*)/"
_MAX_STEPS = 2**19  # Steps through all schemas' references and alternatives, which nested unions multiply.


class Rules:
    """Each method adds the rules that it needs, and returns an expression in Lark's syntax. Errors name `field`."""

    def __init__(self, field: str, added_ids: Mapping[str, int], choices: int = 1) -> None:
        self.field = field
        self.added_ids = added_ids
        self._choices = choices
        self._rules: list[str] = []
        self._parts: list[msgspec.Raw] = []
        self._size = 0  # The bytes so far. A schema's references can make a grammar far larger than the request.
        self._steps = 0

    def finish(self, start: str) -> str:
        main = {"name": "main", "lark_grammar": "\n".join([_NO_FORCING, f"start: {start}", *self._rules])}
        return self.bounded(msgspec.json.encode({"grammars": [main, *self._parts]}).decode())

    def arguments(self, function: Function) -> str:
        return self.json(schema_of(function))

    def marker(self, text: str) -> str:
        """A marker is a token of its own in the models that were trained on it, and plain text in the others."""
        return f"<[{self.added_ids[text]}]>" if text in self.added_ids else literal(text)

    def text_without(self, *markers: str, text: str = ANY_TEXT) -> str:
        return self.rule("TEXT", f"({text}) & ~({ANY_TEXT} ({' | '.join(map(literal, markers))}) {ANY_TEXT})")

    def text_until(self, marker: str, text: str = ANY_TEXT) -> str:
        return self.text_ending(self.text_without(marker, text=text) if marker in self.added_ids else text, marker)

    def text_ending(self, text: str, marker: str) -> str:
        """Matches `text` and then the marker. `text` must be unable to contain the marker."""
        if marker in self.added_ids:
            return f"{self.rule('TEXT', text)} {self.marker(marker)}"
        return self.rule("until", f"({text}) {literal(marker)}", "[lazy]")

    def json(self, schema: object, *, compact: bool = False) -> str:
        """What a grammar cannot enforce is left out. The finished value is validated against the whole schema."""
        if not isinstance(schema, dict):
            raise BadField(self.field, "the schema must be a JSON object")
        options: Schema = {"whitespace_flexible": False} if compact else {"whitespace_pattern": JSON_WHITESPACE}
        options |= {"coerce_one_of": True, "lenient": True}
        schema = self.enforceable(schema)
        drop_key_counts(schema)
        for keys in unlisted_keys(schema):
            self.part(must_have_a_key=keys | {"x-guidance": options})
        return self.part(json_schema=schema | {"x-guidance": options})

    def enforceable(self, schema: Schema) -> Schema:
        self._check_size(len(text := msgspec.json.encode(schema)))
        try:
            return make_enforceable(msgspec.json.decode(text), self._choices)
        except ValueError as error:
            raise BadField(self.field, str(error)) from None

    def bounded(self, text: str) -> str:
        self._check_size(len(text.encode()))
        return text

    def count_steps(self, steps: int) -> None:
        stop_if_abandoned()
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise BadField(self.field, "has too many alternatives, or a `$ref` that is its own alternative")

    def rule(self, kind: str, expression: str, attributes: str = "") -> str:
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {expression}")
        self._grow(len(expression))
        return name

    def part(self, **grammar: object) -> str:
        """Adds a separate grammar, so that a client's rules cannot refer to ours."""
        name = f"part_{len(self._parts)}"
        self._parts.append(msgspec.Raw(msgspec.json.encode({"name": name, **grammar})))
        self._grow(len(self._parts[-1]))
        return f"@{name}"

    def _grow(self, size: int) -> None:
        self._size += size
        self._check_size(self._size)

    def _check_size(self, size: int) -> None:
        if size > limits.MAX_GRAMMAR_BYTES:
            raise BadField(self.field, f"is larger than {limits.MAX_GRAMMAR_BYTES} bytes")


def schema_of(function: Function) -> Schema:
    """Returns the arguments' schema. A function that lists no parameters takes none, unless it says otherwise."""
    schema = function.parameters or {"properties": {}}
    is_empty = schema.get("properties") == {} and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return ({"additionalProperties": False} if is_empty and not schema.get("required") else {}) | schema | ANY_OBJECT


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
