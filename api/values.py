"""From a client's JSON to a checked value, or to an error that names the field."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.work import stop_if_abandoned

T = TypeVar("T")

_TOO_DEEP = f"nested more than {limits.MAX_NESTING} levels deep"
_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def parse_body(body: bytes, kind: type[T], refused: Mapping[str, tuple[object, ...]], ignored: str = "") -> T:
    """Null and unknown fields are ignored. A field in `refused` may have only the values that are listed for it."""
    fields = {}
    for name, raw in _fields_of(body.removeprefix(codecs.BOM_UTF8)).items():
        stop_if_abandoned()
        value = _decode(bytes(raw), name)
        if value is None or name == ignored:
            continue
        if name in refused and value not in refused[name]:
            raise BadField(name, "this field is not supported")
        fields[name] = value
    return convert(fields, kind)


def parse_json(text: str, field: str) -> Any:
    """Parses JSON that came inside a string, whose escapes may have hidden its size from the body's checks."""
    data = text.encode()
    _check_size(data, field)
    return _decode(data, field)


def convert(value: object, kind: type[T], field: str = "") -> T:
    """Converts leniently: a number may be quoted, and an integer may be written as 16.0."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        path = field + place.removesuffix("`")
        if missing := re.fullmatch(r"Object (?:missing required|contains unknown) field `(.*)`", problem):
            path += "." + missing[1]
        path = path.lstrip(".") or "body"
        name = re.split(r"[.\[]", path)[0]
        raise BadField(name, problem if path == name else f"{problem}, at {path}") from None


def _decode(text: bytes, field: str) -> Any:
    try:
        value = msgspec.json.decode(text)
    except RecursionError:
        raise BadField(field, _TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadField(field, str(error)) from None
    if _containers(text) > limits.MAX_NESTING and _too_deep(value):
        raise BadField(field, _TOO_DEEP)
    return value


def _check_size(text: bytes, field: str) -> None:
    if _containers(text) > limits.MAX_CONTAINERS:
        raise BadField(field, f"holds more than {limits.MAX_CONTAINERS} arrays and objects")
    if text.count(b",") > limits.MAX_VALUES:
        raise BadField(field, f"holds more than {limits.MAX_VALUES} values")
    if text.count(b":") > limits.MAX_KEYS:
        unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"_")
        if unescaped.translate(None, b" \t\r\n").count(b'":') > limits.MAX_KEYS:
            raise BadField(field, f"holds more than {limits.MAX_KEYS} keys")


def _fields_of(body: bytes) -> dict[str, msgspec.Raw]:
    _check_size(body, "body")
    try:
        return _split_fields(body)
    except RecursionError:
        raise BadField("body", _TOO_DEEP) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = f"not a JSON object: {error}"
        if place := re.search(r"\(byte (\d+)\)", problem):
            at = int(place[1])
            problem += f", near `{body[max(0, at - 40) : at + 10].decode(errors='replace')}`"
        raise BadField("body", problem) from None


def _containers(text: bytes) -> int:
    """Returns an upper bound on the number of arrays and objects."""
    return text.count(b"[") + text.count(b"{")


def _too_deep(value: object) -> bool:
    level: list[Any] = [[value]]
    for _ in range(limits.MAX_NESTING + 1):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)
