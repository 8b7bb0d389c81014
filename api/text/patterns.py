"""llguidance's regular expressions have no look-around and no word boundaries. Those of JSON schemas do."""

import re
from collections.abc import Iterator
from itertools import takewhile

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
_BOUNDARIES = (r"\b", r"\B")
_DECIMAL = "^(?!^[-+.]*$)"  # pydantic begins a Decimal's pattern like this.

_DAY = r"(0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|[12]\d)"
_DATE, _CLOCK = rf"\d{{4}}-({_DAY})", r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?"
_HOST, _OCTET, _GROUP = rf"{_LABEL}(\.{_LABEL})*", r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)", r"[a-fA-F\d]{1,4}"
_GROUPS = rf"({_GROUP}(:{_GROUP}){{0,6}})?"
_IN_URI = r"([\w.~:/?@!$&'()*+,;=-]|%[a-fA-F\d]{2})*"
# llguidance knows no formats for a key, or for a string outside JSON. Leap years are left to the validation.
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "duration": rf"^P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)$",
    "email": rf"^[\w%+'-]+(\.[\w%+'-]+)*@{_HOST}$",
    "hostname": f"^{_HOST}$",
    "ipv4": rf"^{_OCTET}(\.{_OCTET}){{3}}$",
    "ipv6": f"^({_GROUP}(:{_GROUP}){{7}}|{_GROUPS}::{_GROUPS})$",
    "uuid": r"^[a-fA-F\d]{8}(-[a-fA-F\d]{4}){3}-[a-fA-F\d]{12}$",
    "uri": rf"^[a-zA-Z][a-zA-Z\d+.-]*:{_IN_URI}(#{_IN_URI})?$",
}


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
    """Yields each assertion in one piece, and the pieces between them, with whether each is an assertion."""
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
