"""Finds the end of an unquoted value. The model may omit the closing tag, and the value itself may contain tags."""

import re
from typing import NamedTuple

from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.parsers.json_reader import JsonReader


class ValueTags(NamedTuple):
    closing: tuple[str, ...]
    next_key: tuple[str, ...]  # Each of these ends the value, and begins the next argument.
    # The value may have ended at one of these. What follows is held back, and joins the value if a closing tag comes.
    possible_ends: tuple[str, ...]
    confirmations: tuple[str, ...]  # Each of these confirms that the value did end there.
    end: re.Pattern[str]  # Finds that end in the held-back text.
    lead: str = ""  # Precedes the value. If the value is empty, this is the start of a tag instead.


class BareValue:
    def __init__(self, tags: ValueTags, is_json: bool) -> None:
        self.has_ended = False
        self._tags = tags
        self._json = JsonReader() if is_json else None
        self._lead = tags.lead
        self._held: list[str] | None = None
        self._scanner = Scanner((*tags.closing, *tags.next_key, *tags.possible_ends))

    def read(self, text: str) -> tuple[str, str]:
        """Returns more of the value, and the text that is left to read."""
        return self._past_lead(*self._scan(text))

    def finish(self) -> tuple[str, str]:
        """Like `read`, at the end of an answer that was not cut off. The value ends only if some tag says so."""
        return ("", "") if self._held is None else self._past_lead(*self._decide(self._scanner.flush(), False))

    def _past_lead(self, value: str, rest: str) -> tuple[str, str]:
        if value:
            value, self._lead = value.removeprefix(self._lead), ""
        return value, rest

    def _scan(self, text: str) -> tuple[str, str]:
        tags = self._tags
        value, tag, rest = self._scanner.feed(text)
        if self._json:
            self._json.read(value)
        if self._held is not None:
            self._held.append(value)
            value = ""
        if tag is None:
            return value, ""
        if tag in tags.closing and not (self._json and self._json.in_string and "\n" not in tag):
            self.has_ended = True
            return value + "".join(self._held or ()), rest
        if tag in tags.next_key or tag in tags.confirmations:
            held, behind = self._decide(tag, tag in tags.next_key)
            return value + held, behind + rest
        if self._held is None:
            self._held, self._scanner = [], Scanner((*tags.closing, *tags.next_key, *tags.confirmations))
        if tag in tags.closing:
            self._held.append(tag)
            return value, rest
        return value, tag + rest  # The tag is read again, since it may begin a confirmation.

    def _decide(self, last: str, ends_anyway: bool) -> tuple[str, str]:
        held, self._held, tags = "".join(self._held or ()), None, self._tags
        self._scanner = Scanner((*tags.closing, *tags.next_key, *tags.possible_ends))
        if end := tags.end.search(held + last):
            self.has_ended = True
            return (held + last)[: end.start()], (held + last)[end.start() :]
        self.has_ended = ends_anyway
        return (held, last) if ends_anyway else (held + last, "")
