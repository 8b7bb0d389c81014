"""What a gateway and a replica say to each other, in MessagePack. Old and new releases meet in an upgrade.

A field with a default may be added at the end of any struct. Any other change needs a new VERSION, beside the old one.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from rankguard.api.query import Origin

VERSION = 1
# Within a version: how much a replica can take over. From 2 on, it goes on with answers that are not streamed, and with
# the parsers and end tokens of the replica that began them. It also mends calls, validates, and closes reasoning.
REVISION = 2
CHECKSUM_BYTES = 4
VERSION_HEADER = "x-rankguard-protocol"  # A request that has it has a Ticket for its body.
FRAMES_TYPE = "application/vnd.rankguard.frames"
WATCH_PATH = "/replica"
HEARTBEAT_SECONDS = 0.1
MAX_RECORD_BYTES = 2**26  # A stream whose record outgrows this stays where it is.
MAX_FORWARDED_EXTRA_BYTES = MAX_RECORD_BYTES + 2**17  # Beside the client's body.

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode


class Heartbeat(Struct):
    """WATCH_PATH sends one every BEAT_SECONDS, from the event loop that sends the tokens."""

    state: str
    fingerprint: str  # Empty while it starts.
    versions: list[int]
    models: list[str] = []  # The names that it answers to.
    release: str | None = None
    revision: int = 1
    max_model_len: int = 0  # A lost device may lower it.


class StreamRecord(Struct):
    """What a stream's frames said. The gateway reads only the fingerprint."""

    fingerprint: str
    resolved: bytes
    deltas: bytearray = msgspec.field(name="notes")  # Framed TokenDeltas. Older releases know the field by that name.
    checksums: bytearray = bytearray()  # Of each chunk's text, as the client got it.


class ForwardedRequest(Struct):
    origin: Origin
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)]  # For a request that brings none.
    body: bytes
    record: StreamRecord | None = None
    records_whole: bool = False  # The gateway keeps a record of an answer that is not streamed, too.


class Refusal(Struct):
    """The body of an error response."""

    message: str
    body: bytes  # What the client would have got.
    retry: bool
    elsewhere: bool  # The replica takes no such request now, but another may.
    lasting: bool = False  # It cannot finish this answer, however often it is asked.


class Opening(Struct, array_like=True, tag=0):
    """The first frame. `resolved` is empty for an answer that has no record."""

    fingerprint: str
    resolved: bytes
    keep_alive: bytes
    is_whole: bool = False  # It has a record, but is not streamed.
    length: int | None = None  # The context that it may come to need.
    revision: int = 1  # The lowest that replays the coming chunks alike.


class Chunk(Struct, array_like=True, tag=1, gc=False):
    """Tokens and the client's bytes for them. They share a frame, so neither is ever had without the other."""

    delta: bytes
    text: bytes


class Alive(Struct, array_like=True, tag=2):
    tokens: int = 0  # So far, of an answer that is not streamed.


class Ending(Struct, array_like=True, tag=3):
    text: bytes  # A stream's last bytes, or a whole answer.
    error_status: int | None = None  # If those bytes are an error event.


class Failure(Struct, array_like=True, tag=4):
    """Takes the place of Ending, if there is no stream to carry the error, or if another replica may go on."""

    status: int
    refusal: Refusal
    text: bytes = b""  # A stream's last bytes, should no other replica go on.


Frame = Opening | Chunk | Alive | Ending | Failure


def checksum_of(text: bytes) -> bytes:
    return zlib.crc32(text).to_bytes(CHECKSUM_BYTES, "little")


def framed(message: Struct | int) -> bytes:
    data = _encode(message)
    return _LENGTH.pack(len(data)) + data


def take_frames(buffer: bytearray) -> Iterator[bytearray]:
    """Removes the whole frames from the start of `buffer`."""
    while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
        frame = buffer[_LENGTH.size : end]
        del buffer[:end]
        yield frame
