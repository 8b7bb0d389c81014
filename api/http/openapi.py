"""The OpenAPI document, made from the routes and their request types."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from rankguard import __version__
from rankguard.api.http.dialects import dialect_of
from rankguard.api.http.guards import OPEN_PATHS


class Operation(NamedTuple):
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    body: type | None = None


def openapi_document(operations: list[Operation]) -> dict[str, Any]:
    bodies = [operation.body for operation in operations if operation.body]
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    reference_of = dict(zip(bodies, references, strict=True))
    paths = {}
    for operation in operations:
        error_schema = dialect_of(operation.path).error_schema
        entry: dict[str, Any] = {
            "summary": operation.summary,
            "security": [] if operation.path in OPEN_PATHS else [{"apiKey": []}, {}],
            "responses": {
                "200": {"description": "Success."},
                "default": {"description": "An error.", "content": {"application/json": {"schema": error_schema}}},
            },
        }
        if operation.body:
            content = {"application/json": {"schema": reference_of[operation.body]}}
            entry["requestBody"] = {"required": True, "content": content}
        if "{model:path}" in operation.path:
            entry["parameters"] = [{"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}]
        paths[operation.path.replace(":path", "")] = {operation.method.lower(): entry}
    return {
        "openapi": "3.1.0",
        "info": {"title": "rankguard", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
    }
