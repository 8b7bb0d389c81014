"""Reports a prompt that is too long inside a stream, since Codex compacts its conversation only on that signal."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.responses import Response

from rankguard.api.errors import BadField, is_past_context
from rankguard.api.events import Writer
from rankguard.api.http.dialects import Dialect
from rankguard.api.http.recipients import STREAM_HEADERS
from rankguard.api.query import Query
from rankguard.api.relay import FRAMES_TYPE, Ending, Opening, framed

_NOTHING_RESOLVED = b"\xc0"  # MessagePack's nil. A gateway opens a stream only if this field is not empty.


class StreamedOverflow(Exception):
    def __init__(self, events: bytes) -> None:
        self._events = events

    def for_client(self) -> Response:
        return Response(self._events, headers={name.decode(): value.decode() for name, value in STREAM_HEADERS})

    def for_gateway(self, fingerprint: str) -> Response:
        frames = framed(Opening(fingerprint, _NOTHING_RESOLVED, b"")) + framed(Ending(self._events))
        return Response(frames, media_type=FRAMES_TYPE)


@contextmanager
def streaming_overflow(dialect: Dialect, query: Query, writer: Writer) -> Iterator[None]:
    try:
        yield
    except BadField as error:
        if dialect.streams_overflow and query.stream and is_past_context(error):
            raise StreamedOverflow(writer.ending(error)) from None
        raise
