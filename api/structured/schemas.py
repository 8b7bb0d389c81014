"""The JSON schemas that a query's answer must fit, and the errors for a value or a schema that is wrong."""

from typing import NamedTuple

from msgspec import Struct

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.query import Query
from rankguard.api.structured.validator import TooCostly, first_problem
from rankguard.api.text.lark import schema_of
from rankguard.api.text.parsers.calls import is_held_to_schema
from rankguard.api.text.standard_schema import standard_schema
from rankguard.api.values import parse_json


class Schemas(Struct, frozen=True):
    """Each schema is JSON text in draft 2020-12."""

    field: str  # The request's field that asked for `content`, for errors.
    content: str | None
    calls: dict[str, str]  # By name, for the functions whose arguments must fit their schema.


class Value(NamedTuple):
    field: str
    name: str  # How errors refer to the value.
    schema: str
    text: str | None  # If this is None, only the schema is checked.


def schemas_of(query: Query) -> Schemas | None:
    """Blocking. Call this after `write_grammar`, which refuses a schema that is too large or is not an object."""
    constraint, tools, content = query.constraint, query.tools, None
    held = [each for each in tools.functions if is_held_to_schema(each, tools)] if tools else []
    calls = {each.name: standard_schema(schema_of(each)) for each in reversed(held)}
    if constraint and constraint.kind == "json" and (tools is None or tools.mode == "auto"):
        given = constraint.value
        content = standard_schema(parse_json(given, constraint.field) if isinstance(given, str) else given)
    return Schemas(constraint.field if constraint else "", content, calls) if content or calls else None


async def check_schemas(schemas: Schemas) -> None:
    """A schema that the validator cannot read is refused before the answer begins."""
    values = [Value("tools", f"the schema of `{name}`", schema, None) for name, schema in schemas.calls.items()]
    await validate([*values, Value(schemas.field, "the schema", schemas.content, None)] if schemas.content else values)


async def validate(values: list[Value]) -> None:
    try:
        found = await first_problem([(each.schema, each.text) for each in values]) if values else None
    except TooCostly:
        problem = f"is too deep or too complex to validate in {limits.VALIDATION_SECONDS} s"
        raise BadField(values[0].field, problem) from None
    if found:
        value, problem = values[found[0]], found[1]
        raise BadField(value.field, f"{value.name} {problem}")
