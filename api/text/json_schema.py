"""Rewrites a JSON schema, as pydantic, zod or a person wrote it, in the keywords that llguidance can enforce.

llguidance ignores the other keywords, which are checked when the finished value is validated.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeGuard
from urllib.parse import unquote

import msgspec

from rankguard.api import limits
from rankguard.api.text.patterns import FORMAT_PATTERNS, has_assertions, split_lookaheads, without_assertions
from rankguard.api.work import stop_if_abandoned

Schema = dict[str, Any]
_COMBINING = ("allOf", "anyOf", "oneOf")
_HOLD_SCHEMAS = (*_COMBINING, "items", "prefixItems", "additionalItems", "additionalProperties")
# These keywords may require further keys.
_CONDITIONS = ("if", "dependentSchemas", "dependentRequired", "dependencies")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# llguidance reads none of the schemas under these.
_HOLD_UNENFORCED = (
    "not",
    "if",
    "then",
    "else",
    "contains",
    "propertyNames",
    "unevaluatedItems",
    "unevaluatedProperties",
)
_NAME_UNENFORCED = ("dependentSchemas", "dependencies")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_PATTERNS = {"uuid": _UUID % "[1-8]"} | {f"uuid{version}": _UUID % version for version in range(1, 9)}
# Ignored under `propertyNames`, since a key is always a string.
_ANNOTATIONS = {"title", "description", "type", "default", "examples"}
_LOWER, _UPPER = ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")
BOUNDS = (_LOWER, _UPPER)
_LARGEST = 922 * 10**16  # llguidance holds a bound as a float, and then as an int64.
_LONGEST_COUNTED = 50_000  # llguidance's lexer runs out of states at about 55,000 counted characters.


def make_enforceable(root: Schema, choices: int) -> Schema:
    """Rewrites `root` in place. No new value is allowed, except past a huge `maxLength` or a pattern's assertions.

    Raises ValueError for a schema that llguidance would accept, but that would fail in the middle of an answer.
    """
    nodes = list(_below([root]))
    merged = _merged(nodes, root)
    room = limits.MAX_GRAMMAR_BYTES
    _require_tags(nodes, root)
    for node in reversed(nodes):  # Inner schemas go first, so that their growth is known where they are repeated.
        stop_if_abandoned()
        if "propertyNames" in node and (room := room - _fix_keys(node, root)) < 0:
            raise ValueError(f"is larger than {limits.MAX_GRAMMAR_BYTES} bytes, once `propertyNames` are spelled out")
        fix_type(node)
        _fix_string(node)
        _fix_bounds(node)
        _fix_narrow_range(node)
        if node.get("not") in ({}, True):  # zod's way to say that nothing fits.
            del node["not"]
            node["enum"] = []
        if id(node) not in merged and _lists_all_keys(node):
            node.setdefault("additionalProperties", False)  # Otherwise a model makes up keys until its tokens run out.
    if (width := max(map(_width, nodes))) ** 2 * choices > limits.MAX_SCHEMA_WIDTH**2:
        most = int(limits.MAX_SCHEMA_WIDTH / choices**0.5)
        raise ValueError(f"has too many optional properties or alternatives in one place: {width}, where {most} fit")
    if _has_endless(nodes, root):
        raise ValueError("has a `$ref` that always leads back to itself, so no answer could end")
    return root


def drop_key_counts(root: Schema) -> None:
    """llguidance counts an object's keys correctly only if all listed ones are required, so drop the other counts."""
    nodes = list(_below([root]))
    merged = _merged(nodes, root)
    for node in nodes:
        required = {key for key in field(node, "required", list) if isinstance(key, str)}
        if id(node) in merged or field(node, "properties", dict).keys() - required:
            node.pop("minProperties", None)
            node.pop("maxProperties", None)


def unlisted_keys(root: Schema) -> Iterator[Schema]:
    """For each object with `patternProperties`, yields a schema that allows only the keys which it does not list.

    llguidance allows a comma after the listed keys even if no other key exists, and is then stuck.
    """
    nodes = list(_below([root]))
    merged = _merged(nodes, root)
    shared = [key for node in merged.values() for key in _listed_keys(node)]
    for node in nodes:
        if patterns := field(node, "patternProperties", dict):
            listed = shared if id(node) in merged else _listed_keys(node)
            others = node.get("additionalProperties", True)
            yield {
                "type": "object",
                "properties": dict.fromkeys(listed, False),
                "patternProperties": {pattern: _unless_it_refers(value) for pattern, value in patterns.items()},
                "additionalProperties": id(node) not in merged and _unless_it_refers(others),
                "minProperties": 1,
            }


def has_references(schema: object) -> bool:
    return b'"$ref"' in msgspec.json.encode(schema)


def field(schema: Schema, key: str, kind: type) -> Any:
    """Returns a keyword's value, or an empty `kind` if it has another type. A client's schema may hold anything."""
    return value if isinstance(value := schema.get(key), kind) else kind()


def target(root: Schema, reference: str) -> object:
    found: Any = root
    for key in unquote(reference).split("/")[1:]:
        if isinstance(found, list):
            found = found[int(key)] if key.isdecimal() and len(key) < 9 and int(key) < len(found) else None
        else:
            found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if reference.partition("/")[0] == "#" else None


def schemas_in(root: Schema) -> Iterator[Schema]:
    return _below([root], root, _HOLD_SCHEMAS + _HOLD_UNENFORCED, _NAME_SCHEMAS + _NAME_UNENFORCED)


def _below(
    starts: list[Any],
    root: Schema | None = None,
    holding: tuple[str, ...] = _HOLD_SCHEMAS,
    naming: tuple[str, ...] = _NAME_SCHEMAS,
) -> Iterator[Schema]:
    """Yields `starts` and every schema inside them, once each. With `root`, references are followed too."""
    seen = set()
    while starts:
        if isinstance(node := starts.pop(), list):
            starts += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            starts += [node[key] for key in holding if key in node]
            starts += [each for key in naming if key in node for each in field(node, key, dict).values()]
            if root and (reference := field(node, "$ref", str)):
                starts.append(target(root, reference))


def _merged(nodes: list[Schema], root: Schema) -> dict[int, Schema]:
    return {id(node): node for node in _below([node for node in nodes if _is_merged(node)], root)}


def _is_merged(node: Schema) -> bool:
    """Whether several schemas describe one value, so that none of them knows all of its keys."""
    own = any(key in node for key in ("properties", "required", "items"))
    return (
        own + len(field(node, "allOf", list)) + sum(key in node for key in ("anyOf", "oneOf", "$ref", *_CONDITIONS)) > 1
    )


def _unless_it_refers(schema: object) -> object:
    return True if has_references(schema) else schema


def _listed_keys(node: Schema) -> list[str]:
    return [key for key in (*field(node, "properties", dict), *field(node, "required", list)) if isinstance(key, str)]


def _lists_all_keys(node: Schema) -> bool:
    listed = field(node, "properties", dict)
    has_required = all(isinstance(key, str) and key in listed for key in field(node, "required", list))
    return bool(listed) != bool(node.get("patternProperties")) and has_required and "minProperties" not in node


def fix_type(node: Schema) -> None:
    """Google's SDKs write types in capitals, and OpenAPI has `nullable`."""
    if isinstance(name := node.get("type"), str):
        node["type"] = [name.lower(), "null"] if node.get("nullable") is True else name.lower()


def _fix_keys(node: Schema, root: Schema) -> int:
    """Rewrites `propertyNames` in other keywords, if possible. Returns about how many bytes the schema grew."""
    names = node["propertyNames"]
    if isinstance(names, dict) and names.keys() == {"$ref"}:
        names = target(root, field(names, "$ref", str))
    if not isinstance(names := {} if names is True else names, dict):
        return 0
    demands = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
    values, size = node.get("additionalProperties", True), len(names) + len(msgspec.json.encode(demands))
    if demands and (node.get("properties") or node.get("patternProperties")):
        return size
    if demands.keys() in ({"enum"}, {"const"}):
        keys = field(demands, "enum", list) or [demands.get("const")]
        keys = [key if isinstance(key, str) else msgspec.json.encode(key).decode() for key in keys]
        node |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
        size += (len(keys) - 1) * len(msgspec.json.encode(values))
    elif pattern := _key_pattern(demands):
        node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
    elif demands and demands.keys() != {"format"}:
        return size
    del node["propertyNames"]
    return size


def _key_pattern(demands: Schema) -> str:
    if demands and demands.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{demands.get('minLength', 0)},{demands.get('maxLength', '')}}}$"
    if demands.keys() <= {"pattern", "format"}:
        known = FORMAT_PATTERNS | _PATTERNS
        return str(field(demands, "pattern", str) or known.get(field(demands, "format", str), ""))
    return ""


def _fix_string(node: Schema) -> None:
    if field(node, "maxLength", int) > _LONGEST_COUNTED:
        del node["maxLength"]
    has_format = field(node, "format", str) in FORMAT_PATTERNS
    if not has_format and (name := node.pop("format", None)) and str(name) in _PATTERNS:
        node.setdefault("pattern", _PATTERNS[name])
    if not has_assertions(pattern := field(node, "pattern", str)):
        return
    del node["pattern"]
    # zod gives both a format and its own pattern for it. The format then covers what the assertions check.
    patterns = [pattern] if has_format else split_lookaheads(pattern)
    node["allOf"] = [*field(node, "allOf", list), *({"pattern": without_assertions(each)} for each in patterns)]


def _fix_bounds(node: Schema) -> None:
    """Moves huge bounds inwards to values that llguidance can hold. A 19-digit number needs a bound on both sides."""
    for keys, others, sign in ((_LOWER, _UPPER, -1), (_UPPER, _LOWER, 1)):
        for key in keys:
            if isinstance(bound := node.get(key), int | float) and abs(bound) > 2**53 and sign * bound > -_LARGEST:
                node[key] = sign * (int(min(sign * bound, _LARGEST)) // 10**4 * 10**4)
                if sign * bound < 0 and not node.keys() & others:
                    node[others[0]] = -sign * _LARGEST


def _fix_narrow_range(node: Schema) -> None:
    """Closes an exclusive integer bound, which llguidance ignores if the other bound has the same integer part."""
    for (closed, excluded), others, sign in ((_LOWER, _UPPER, 1), (_UPPER, _LOWER, -1)):
        # OpenAPI marks a bound as exclusive with `true`.
        bound = node.get(closed) if node.get(excluded) is True else node.get(excluded)
        if not _is_number(bound) or bound % 1 or sign * bound < 0:
            continue
        width = min((sign * (node[key] - bound) for key in others if _is_number(node.get(key))), default=0)
        if 0 < width < 1:
            step = max(10 ** (math.floor(math.log10(width)) - 6), math.ulp(bound))
            inner = [bound + sign * step, *filter(_is_number, [node.get(closed)])]
            node[closed] = max(inner) if sign > 0 else min(inner)
            del node[excluded]


def _is_number(value: object) -> TypeGuard[float]:
    return type(value) in (int, float)


def _require_tags(nodes: list[Schema], root: Schema) -> None:
    """Makes the tag of each `oneOf` member required, even if it has a default: only the tag tells members apart."""
    tags = {field(field(node, "discriminator", dict), "propertyName", str) for node in nodes} - {""}
    waiting, seen = [member for node in nodes for member in field(node, "oneOf", list)], set()
    while waiting:
        if not isinstance(member := waiting.pop(), dict) or id(member) in seen:
            continue
        seen.add(id(member))
        waiting += [target(root, member["$ref"])] if field(member, "$ref", str) else []
        required = field(member, "required", list)
        known = {key for key in required if isinstance(key, str)}
        listed = field(member, "properties", dict).items()
        if missing := [key for key, value in listed if key not in known and (key in tags or _is_fixed(value))]:
            member["required"] = [*required, *missing]


def _is_fixed(schema: object) -> bool:
    """Whether a property is a constant with a default, so that leaving it out means the same."""
    return isinstance(schema, dict) and "const" in schema and "default" in schema


def _width(node: Schema) -> int:
    """Estimates the branches at one place in a schema. llguidance's time for a token grows with the square of this."""
    listed = len(field(node, "properties", dict))
    keys = listed - len(field(node, "required", list)) if node.get("additionalProperties") is False else 3 * listed
    return max(keys, *(len(field(node, key, list)) // 4 for key in _COMBINING))


def _has_endless(nodes: list[Schema], root: Schema) -> bool:
    """Whether some schema has no finite value.

    A schema is finite once all of its needs are met, and a need is met once any of its options is finite.
    """
    unmet, needed_by = {}, defaultdict(list)
    for node in nodes:
        unmet[id(node)] = needs = dict(enumerate(_needs(node, root)))
        for number, need in needs.items():
            for option in need:
                needed_by[id(option)].append((id(node), number))
    finite = [key for key in needed_by if not unmet.get(key)]
    while finite:
        for key, number in needed_by[finite.pop()]:
            if unmet[key].pop(number, None) and not unmet[key]:
                finite.append(key)
    return any(unmet.values())


def _needs(node: Schema, root: Schema) -> list[list[object]]:
    parts = list(field(node, "allOf", list))
    if reference := field(node, "$ref", str):
        parts.append(target(root, reference))
    if node.get("type") == "object":
        listed = field(node, "properties", dict)
        parts += [listed.get(key) for key in field(node, "required", list) if isinstance(key, str)]
    if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
        parts.append(node.get("items"))
    return [*([part] for part in parts), *filter(None, (field(node, key, list) for key in ("anyOf", "oneOf")))]
