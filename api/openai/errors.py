"""Errors in the form that OpenAI's clients read."""

from typing import Any

from rankguard.api.errors import BadField
from rankguard.scheduler.request import RequestError

ERROR_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message", "type", "param", "code"]}},
}
_MAX_MESSAGE_CHARACTERS = 2000  # A message may quote the request.
_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    409: "ConflictError",
    429: "RateLimitError",
    503: "ServiceUnavailableError",
}


def error_body(error: RequestError) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error)[:_MAX_MESSAGE_CHARACTERS],
            "type": _TYPES.get(error.status, "BadRequestError" if error.status < 500 else "InternalServerError"),
            "param": error.field if isinstance(error, BadField) else None,
            "code": error.status,
        }
    }
