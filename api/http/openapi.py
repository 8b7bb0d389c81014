"""The OpenAPI document, made from the routes and their request types."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from rankguard import __version__
from rankguard.api.http.guards import OPEN_PATHS

_ERROR = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message", "type", "param", "code"]}},
}


class Endpoint(NamedTuple):
    method: str
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    body: type | None = None


def openapi_document(endpoints: list[Endpoint]) -> dict[str, Any]:
    bodies = [endpoint.body for endpoint in endpoints if endpoint.body]
    references, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    reference_of = dict(zip(bodies, references, strict=True))
    paths = {}
    for endpoint in endpoints:
        operation: dict[str, Any] = {
            "summary": endpoint.summary,
            "security": [] if endpoint.path in OPEN_PATHS else [{"apiKey": []}, {}],
            "responses": {
                "200": {"description": "Success."},
                "default": {"description": "An error.", "content": {"application/json": {"schema": _ERROR}}},
            },
        }
        if endpoint.body:
            content = {"application/json": {"schema": reference_of[endpoint.body]}}
            operation["requestBody"] = {"required": True, "content": content}
        if "{model:path}" in endpoint.path:
            operation["parameters"] = [{"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}]
        paths[endpoint.path.replace(":path", "")] = {endpoint.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "rankguard", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
    }
