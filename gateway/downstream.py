"""The client's side of a forwarded request."""

import asyncio

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rankguard.api.events import StreamProgress
from rankguard.api.http.dialects import dialect_of
from rankguard.api.http.guards import error_response
from rankguard.api.http.recipients import STREAM_HEADERS
from rankguard.api.http.streams import KEEP_ALIVE_SECONDS
from rankguard.api.query import Origin
from rankguard.api.relay import Ending, Failure
from rankguard.scheduler.request import RequestError

MAX_FIRST_EVENT_BYTES = 2**20


class Downstream:
    def __init__(self, path: str, origin: Origin, scope: Scope, receive: Receive, send: Send) -> None:
        self.is_streaming = False  # Whether a stream's status line has been sent.
        self._path, self._scope, self._receive = path, scope, receive
        self._send_head, self._send = send, scope["send_body"]
        self._sent = StreamProgress(origin, "")
        self._now = asyncio.get_running_loop().time
        self._keeping_alive: asyncio.Task[None] | None = None
        self._silent = False
        self._sending_since: float | None = None
        self._sending_seconds = 0.0

    @property
    def stalled_seconds(self) -> float:
        """The total time spent waiting for the client, or 0 if no send waits now.

        Reading a little does not reset it.
        """
        return 0.0 if self._sending_since is None else self._sending_seconds + self._now() - self._sending_since

    async def open_stream(self, model: str, keep_alive: bytes) -> None:
        await self._send_head({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        self.is_streaming, self._sent.model = True, model
        self._keeping_alive = asyncio.create_task(self._keep_alive(keep_alive))

    async def write(self, text: bytes) -> int:
        """Sends `text`, and returns how many of its bytes stay in memory."""
        began = self._sending_since = self._now()
        try:
            # uvicorn waits for a slow client before it writes, so a send that is interrupted has written nothing.
            await self._send({"type": "http.response.body", "body": text, "more_body": True})
        finally:
            self._sending_since = None
            self._sending_seconds += self._now() - began
        sent, kept = self._sent, 0
        if not sent.events and 0 < (end := text.find(b"\n\n")) <= MAX_FIRST_EVENT_BYTES:
            sent.first_event, kept = text[:end], end
        self._silent = False
        sent.events += text.count(b"\n\n")
        return kept

    def stop_keeping_alive(self) -> None:
        if self._keeping_alive:
            self._keeping_alive.cancel()

    async def finish(self, outcome: Ending | Failure) -> None:
        if self.is_streaming:
            text = outcome.text
            if isinstance(outcome, Failure) and not text:
                cause = RequestError(outcome.status, outcome.refusal.message, retry=outcome.refusal.retry)
                text = dialect_of(self._path).error_event(cause, self._sent)
            self._sent.first_event = b""
            await self._send({"type": "http.response.body", "body": text})
        elif isinstance(outcome, Failure):
            await error_response(outcome.status, outcome.refusal)(self._scope, self._receive, self._send_head)
        else:
            await Response(outcome.text, media_type="application/json")(self._scope, self._receive, self._send_head)

    async def _keep_alive(self, text: bytes) -> None:
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent:
                await self._send({"type": "http.response.body", "body": text, "more_body": True})
