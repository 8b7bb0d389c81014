"""Keeps each API key's prefixes apart on the replicas, which see only the gateway's own key."""

import codecs
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from rankguard.api import limits
from rankguard.api.errors import BadField
from rankguard.api.http.guards import salt_for

_decode_salt = msgspec.json.Decoder(Annotated[str, Meta(max_length=limits.MAX_SALT_CHARACTERS)] | None).decode


class _Fields(Struct):
    cache_salt: Raw = Raw(b"null")


def salted(body: bytes, key_digest: bytes) -> bytes:
    """Appends a `cache_salt`, which overrides any earlier one. Replicas of every release know that field."""
    if not key_digest or not (end := len(body.rstrip())) or body[end - 1 : end] != b"}":
        return body  # A replica will refuse a body that is not a JSON object.
    try:
        fields = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=_Fields)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        fields = _Fields()  # A replica will report the error. The salt is added anyway, in case it accepts the body.
    try:
        given = _decode_salt(fields.cache_salt)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadField("cache_salt", str(error)) from None
    comma = b"" if body[: end - 1].rstrip().endswith(b"{") else b","
    field = b'%b"cache_salt":"%b"}' % (comma, salt_for(key_digest, given or "").encode())
    return b"".join([memoryview(body)[: end - 1], field])
