"""Tools that take free text. Models are trained on functions, so they see a function with one string parameter.

Such a tool's grammar describes the plain text, but the model writes it with JSON's escapes. So the grammar cannot
constrain the model, and the finished text is validated instead.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from rankguard.api.errors import BadField
from rankguard.api.query import InputGrammar
from rankguard.api.structured.schemas import Value, validate

_KEY = "input"


class BrokenInput(BadField):
    """The model's text does not match its tool's grammar. A retry may succeed."""


def parameters_for(grammar: InputGrammar | None) -> dict[str, Any]:
    description = "The tool's whole input, as plain text."
    if grammar:
        kind = "Lark grammar" if grammar.syntax == "lark" else "regular expression"
        description += f" It must match this {kind}:\n{grammar.definition}"
    properties = {_KEY: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [_KEY], "additionalProperties": False}


def arguments_of(text: str) -> dict[str, str]:
    return {_KEY: text}


def input_of(arguments: str) -> str:
    """A single string argument is the input, whatever its key. Anything else is returned as it was written."""
    try:
        value = json.loads(arguments, strict=False)
        if isinstance(value, dict) and len(value) == 1:
            [value] = value.values()
        if isinstance(value, str):
            value.encode()  # This raises if an escape made half of a surrogate pair.
            return value
    except (ValueError, RecursionError):
        pass
    return arguments


async def check_grammars(grammars: Mapping[str, InputGrammar]) -> None:
    await validate([Value("tools", f"the grammar of `{name}`", _source(each), None) for name, each in grammars.items()])


async def validate_inputs(calls: Iterable[tuple[str, str]], grammars: Mapping[str, InputGrammar]) -> None:
    """Each call is a name and its arguments."""
    values = [
        Value("tools", f"the model's call of `{name}`", _source(grammars[name]), input_of(arguments))
        for name, arguments in calls
        if name in grammars
    ]
    try:
        await validate(values)
    except BadField as error:
        raise BrokenInput(error.field, error.problem) from None


def _source(grammar: InputGrammar) -> str:
    """Returns the grammar in the format that validator_process.py reads."""
    return f"{grammar.syntax} {grammar.definition}"
