"""The bodies of requests and of responses."""

import asyncio

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from rankguard.api import limits
from rankguard.scheduler.request import RequestError


async def read_body(request: Request, limit: int) -> bytes:
    too_large = RequestError(413, f"the body is larger than --max-body-bytes, {limit}", retry=False)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise RequestError(408, f"the body did not arrive within {limits.BODY_SECONDS} s", retry=True) from None
    return bytes(body)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")
