"""Rewrites a JSON schema of any draft, or in OpenAPI's or an SDK's dialect, as one of draft 2020-12."""

from urllib.parse import quote

import msgspec

from rankguard.api.text.json_schema import BOUNDS, Schema, field, fix_type, schemas_in, target
from rankguard.api.work import stop_if_abandoned

# These keywords constrain nothing, but a validator refuses a schema in which one has the wrong type.
_ANNOTATIONS = (
    "$comment", "$schema", "$vocabulary", "contentEncoding", "contentMediaType", "contentSchema", "deprecated",
    "description", "examples", "readOnly", "title", "writeOnly",
)  # fmt: skip
_EMPTY_SAYS_NOTHING = ("allOf", "prefixItems")


def standard_schema(schema: Schema) -> str:
    root = msgspec.json.decode(msgspec.json.encode(schema), type=Schema)
    nodes = list(schemas_in(root))
    for node in nodes:  # Do this first, while every reference still leads where it did.
        _fix_key_names(node, root)
    tuples = {id(node) for node in nodes if isinstance(node.get("items"), list)}
    for node in nodes:
        if reference := field(node, "$ref", str):
            node["$ref"] = quote(_past_tuples(reference, root, tuples), safe="%/:?#@!$&'()*+,;=")
    for node in nodes:
        stop_if_abandoned()
        _fix_older_drafts(node)
        fix_type(node)
        for key, value in list(node.items()):
            if (
                key in _ANNOTATIONS
                or (value is None and key != "const")
                or (value == [] and key in _EMPTY_SAYS_NOTHING)
            ):
                del node[key]
            elif key in ("required", "type") and isinstance(value, list) and all(type(each) is str for each in value):
                node[key] = list(dict.fromkeys(value))
    return msgspec.json.encode(root).decode()


def _fix_key_names(node: Schema, root: Schema) -> None:
    """pydantic describes a key as the number that it will be read as. In JSON it is a string."""
    names = field(node, "propertyNames", dict)
    if names.keys() == {"$ref"} and isinstance(found := target(root, field(names, "$ref", str)), dict):
        names = found
    if names.get("type") in ("integer", "number", "boolean") or not all(type(key) is str for key in _keys(names)):
        keys = [key if isinstance(key, str) else msgspec.json.encode(key).decode() for key in _keys(names)]
        node["propertyNames"] = {"enum": keys} if keys else True


def _keys(names: Schema) -> list[object]:
    return [names["const"]] if "const" in names else list(field(names, "enum", list))


def _past_tuples(reference: str, root: Schema, tuples: set[int]) -> str:
    """Fixes a reference through a list of `items`, which is renamed. zod refers to a schema where it first occurs."""
    steps = reference.split("/")
    places = [place for place, step in enumerate(steps[:256]) if step in ("items", "additionalItems")] if tuples else []
    for place in [place for place in places if id(target(root, "/".join(steps[:place]))) in tuples]:
        steps[place] = "prefixItems" if steps[place] == "items" else "items"
    return "/".join(steps)


def _fix_older_drafts(node: Schema) -> None:
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    if isinstance(node.get("required"), bool):
        del node["required"]
    if field(node, "$id", str).startswith("#") and (name := node.pop("$id")[1:]).isidentifier():
        node["$anchor"] = name
    for closed, excluded in BOUNDS:
        if isinstance(node.get(excluded), bool) and node.pop(excluded) and closed in node:
            node[excluded] = node.pop(closed)
