"""llguidance's regular expressions have no look-around and no word boundaries. Those of JSON schemas do."""

import re
from collections.abc import Iterator
from itertools import takewhile

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_BOUNDARIES = (r"\b", r"\B")
_DECIMAL = "^(?!^[-+.]*$)"  # How pydantic begins a Decimal's.


def has_assertions(pattern: str) -> bool:
    return any(is_assertion for _, is_assertion in _parts(pattern))


def without_assertions(pattern: str) -> str:
    return "".join(part for part, is_assertion in _parts(pattern) if not is_assertion)


def split_lookaheads(pattern: str) -> list[str]:
    """Patterns that a text must all match: one for each `(?=...)` at the start, and the rest."""
    if pattern.startswith(_DECIMAL):
        return [r"^[-+]?\d+(\.\d+)?$", without_assertions(pattern).removesuffix("$") + "$"]
    if not pattern.startswith("^"):
        return [pattern]
    leading = list(takewhile(lambda part: part.startswith("(?="), (part for part, _ in _parts(pattern[1:]))))
    return [*(f"^(?:{part[3:]}" for part in leading), "^" + pattern[1 + sum(map(len, leading)) :]]


def _parts(pattern: str) -> Iterator[tuple[str, bool]]:
    """Each assertion as a whole, and the pieces between them."""
    look, depth = [], 0
    for token in _TOKEN.findall(pattern):
        if not depth and token not in _LOOKS:
            yield token, token in _BOUNDARIES
            continue
        look.append(token)
        depth += token.startswith("(") - (token == ")")
        if not depth:
            yield "".join(look), True
            look = []
    yield "".join(look), False
