"""Errors in the form that OpenAI's clients read."""

from typing import Any

import msgspec
from starlette.responses import Response

from rankguard.scheduler.request import RequestError

RETRY_AFTER_SECONDS = 2
_MAX_MESSAGE_CHARACTERS = 2000  # A message may quote the request.
_TYPES = {
    401: "AuthenticationError",
    404: "NotFoundError",
    409: "ConflictError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


class BadField(RequestError):
    def __init__(self, field: str, problem: str, status: int = 400) -> None:
        super().__init__(status, f"{field}: {problem}", retry=False)
        self.field = field


def internal_error() -> RequestError:
    return RequestError(500, "the server met an unexpected error; its log has the details", retry=False)


def error_body(error: RequestError) -> dict[str, Any]:
    return {
        "error": {
            "message": str(error)[:_MAX_MESSAGE_CHARACTERS],
            "type": _TYPES.get(error.status, "BadRequestError" if error.status < 500 else "InternalServerError"),
            "param": error.field if isinstance(error, BadField) else None,
            "code": error.status,
        }
    }


def error_response(error: RequestError) -> Response:
    response = json_response(error_body(error), error.status)
    if not error.retry:
        response.headers["x-should-retry"] = "false"
    if error.status in (429, 503):
        response.headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    return response


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
