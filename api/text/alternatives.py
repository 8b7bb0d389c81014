"""A schema as a list of alternatives, each with no reference and no union of its own."""

from collections.abc import Iterator

from rankguard.api.text.json_schema import Schema, field, target

TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# The keywords that a grammar or a parser reads from an alternative.
_KEYWORDS = (
    "type", "enum", "const", "format", "pattern", "minLength", "maxLength", "multipleOf", "minimum", "maximum",
    "exclusiveMinimum", "exclusiveMaximum", "items", "prefixItems", "additionalItems", "minItems", "maxItems",
    "properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties",
)  # fmt: skip

_Chain = tuple[object, "_Chain"] | None  # A linked list, so that the branches of a union can share its tail.


def walk(schema: object, root: Schema) -> Iterator[Schema | None]:
    """Yields each alternative, which is one schema, or an `allOf` of the schemas that apply together.

    Also yields None for each small step. The caller must bound the steps, since references may form a cycle.
    """
    # Each branch has the schemas still to be read, and those already read.
    branches: list[tuple[_Chain, _Chain]] = [((schema, None), None)]
    while branches:
        yield None
        waiting, read = branches.pop()
        if waiting is None:
            parts = []
            while read:
                part, read = read
                parts.append(part)
                yield None
            yield _joined(parts[::-1])
            continue
        each, waiting = waiting
        if isinstance(each, tuple):  # A tuple holds a union's members.
            for member in reversed(each[0]):
                branches.append(((member, waiting), read))
                yield None
        elif each is True:
            branches.append((waiting, read))
        elif isinstance(each, dict) and not allows_nothing(each):
            inner = [target(root, each["$ref"])] if field(each, "$ref", str) else []
            unions = [(each[key],) for key in ("anyOf", "oneOf") if field(each, key, list)]
            for group in (unions, field(each, "allOf", list), inner):
                for part in reversed(group):
                    waiting = part, waiting
                    yield None
            branches.append((waiting, (each, read)))


def _joined(schemas: list[object]) -> Schema:
    own = ({key: each[key] for key in _KEYWORDS if key in each} for each in schemas if isinstance(each, dict))
    parts = list(filter(None, own))
    return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else {}


def parts_of(alternative: Schema) -> list[Schema]:
    return [alternative, *field(alternative, "allOf", list)]


def allows_nothing(schema: object) -> bool:
    return schema is False or (isinstance(schema, dict) and schema.get("enum") == [])


def constants_of(schema: Schema) -> list[object]:
    return [schema["const"]] if "const" in schema else list(field(schema, "enum", list))


def declared_types(schema: Schema) -> set[str]:
    names = field(schema, "type", list) or [schema.get("type")]
    return {name.lower() for name in names if isinstance(name, str)}


def types_of(alternative: Schema) -> set[str]:
    """Returns the allowed types, or an empty set if the schema does not say.

    If its parts contradict each other, returns `null`, so that llguidance gets the schema and refuses it.
    """
    said = [
        {TYPES[type(value)] for value in constants_of(each)}
        or {"number" if name == "integer" else name for name in declared_types(each)}
        for each in parts_of(alternative)
    ]
    if not any(said):
        return {"object" for each in parts_of(alternative) if "properties" in each}
    return set.intersection(*filter(None, said)) or {"null"}


def value_schemas(alternative: Schema, key: str | None) -> list[object]:
    """Returns every schema that an object's value under `key` must fit. The key need not be listed."""
    schemas = []
    for part in parts_of(alternative):
        if key in (listed := field(part, "properties", dict)):
            schemas.append(listed[key])
        # A client's pattern may be slow, so it is never run in this process.
        elif patterns := field(part, "patternProperties", dict):
            schemas.append({"anyOf": [*patterns.values(), part.get("additionalProperties", False)]})
        elif isinstance(others := part.get("additionalProperties"), dict | bool):
            schemas.append(others)
    return schemas
