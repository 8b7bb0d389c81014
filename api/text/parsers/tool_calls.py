"""Finding tool calls in an answer as it is written. A call's arguments are passed on as they come.

hermes:       any text <tool_call>{"name": "f", "arguments": {...}}</tool_call> any text ...
llama3_json:  <|python_tag|>{"name": "f", "parameters": {...}}; {"name": ...}   at the answer's start, the tag optional

What turns out not to be a call is content, as it was written.
"""

import json
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from rankguard.api.text.detokenize import Scanner

OPEN, CLOSE, PYTHON_TAG = MARKERS = ("<tool_call>", "</tool_call>", "<|python_tag|>")
Style = Literal["hermes", "llama3_json"]

_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass
class CallPiece:
    """More of a call. Its first piece has its id and name."""

    index: int
    arguments: str
    name: str | None = None
    id: str | None = None


@dataclass
class Parsed:
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class NamedCallParser:
    """The whole answer is the arguments of one function."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.count = 0

    def feed(self, text: str, last: bool) -> Parsed:
        if not text:
            return Parsed()
        first, self.count = self.count == 0, 1
        return Parsed(calls=[CallPiece(0, text, self._name, _new_id()) if first else CallPiece(0, text)])


class ToolCallParser:
    def __init__(self, style: Style, names: Collection[str]) -> None:
        self.count = 0
        self._hermes = style == "hermes"
        self._names = names
        self._open = Scanner([OPEN])
        self._parsed = Parsed()
        self._read = self._read_text if self._hermes else self._read_gap
        self._space = ""  # Content's trailing whitespace, which is dropped if a call follows.
        self._gap = ""  # What lies before a possible call, and is content if there is none.
        self._closing = ""
        self._object = _JsonObject()
        self._named = False  # The object being read is a call, and its name is out.
        self._in_arguments = False

    def feed(self, text: str, last: bool) -> Parsed:
        while text:
            text = self._read(text)
        if last:
            unfinished = "" if self._named else self._gap + "".join(self._object.text)
            self._say(self._open.flush() + (unfinished if unfinished.strip(" \n;") or not self.count else ""))
            self._parsed.content += "" if self.count else self._space
        parsed, self._parsed = self._parsed, Parsed()
        return parsed

    # Each state reads what it can of the text, and returns the rest.

    def _read_text(self, text: str) -> str:
        content, opened, rest = self._open.feed(text) if self._hermes else (text, None, "")
        self._say(content)
        if opened:
            self._gap, self._read = opened, self._read_gap
        return rest

    def _read_gap(self, text: str) -> str:
        for place, character in enumerate(text):
            word = "" if self._hermes else self._gap.replace(PYTHON_TAG, "").lstrip(" \t\r\n;")
            if character == "{" and not word:
                self._read = self._read_object
                return text[place:]
            separates = character in " \t\r\n" or (character == ";" and self.count and not self._hermes)
            if not ((separates and not word) or (not self._hermes and PYTHON_TAG.startswith(word + character))):
                self._give_up()
                return text[place:]
            self._gap += character
        return ""

    def _read_object(self, text: str) -> str:
        found = self._object
        for place, character in enumerate(text):
            if character == "<" and not found.in_string:  # The model left its braces open.
                self._end_object()
                return text[place:]
            found.add(character)
            if self._in_arguments:
                self._add_arguments(character)
                self._in_arguments = found.depth > 1
            elif character == "{" and found.openings == 2 and not found.in_string and not self._named:
                head = _HEAD.fullmatch("".join(found.text))
                self._in_arguments = head is not None and self._start_call(_loads(head[1]), "{")
            if found.depth == 0:
                self._end_object()
                return text[place + 1 :]
        return ""

    def _read_closing(self, text: str) -> str:
        """Takes the tag that ends a call."""
        self._closing = (self._closing + text).lstrip()
        if CLOSE.startswith(self._closing):
            return ""
        text, self._closing, self._read = self._closing, "", self._read_text
        return text.removeprefix(CLOSE)

    def _end_object(self) -> None:
        if not self._named and isinstance(call := _loads("".join(self._object.text)), dict):
            arguments = call.get("arguments", call.get("parameters", {} if self._hermes else None))
            if isinstance(arguments, str):
                arguments = _loads(arguments)
            if isinstance(arguments, dict):
                self._start_call(call.get("name"), json.dumps(arguments, ensure_ascii=False))
        if not self._named:
            self._give_up()
            return
        self._gap, self._object, self._named, self._in_arguments = "", _JsonObject(), False, False
        self._read = self._read_closing if self._hermes else self._read_gap

    def _give_up(self) -> None:
        self._say(self._gap + "".join(self._object.text))
        self._gap, self._object, self._read = "", _JsonObject(), self._read_text

    def _start_call(self, name: object, arguments: str) -> bool:
        # With no tag to tell, a JSON answer that has a name is a call only if a tool has that name.
        self._named = isinstance(name, str) and (self._hermes or name in self._names)
        if self._named:
            self._parsed.calls.append(CallPiece(self.count, arguments, str(name), _new_id()))
            self.count += 1
            self._space = ""
        return self._named

    def _add_arguments(self, text: str) -> None:
        if self._parsed.calls:
            self._parsed.calls[-1].arguments += text
        else:
            self._parsed.calls.append(CallPiece(self.count - 1, text))

    def _say(self, text: str) -> None:
        words = text.rstrip()
        if words:
            self._parsed.content += self._space + words
            self._space = ""
        self._space += text[len(words) :]


class _JsonObject:
    """Follows strings and brackets, which is enough to know where an object ends."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.depth = 0
        self.openings = 0
        self.in_string = False
        self._escaped = False

    def add(self, character: str) -> None:
        self.text.append(character)
        if self.in_string:
            self.in_string = self._escaped or character != '"'
            self._escaped = not self._escaped and character == "\\"
        elif character == '"':
            self.in_string = True
        elif character in "{[":
            self.depth += 1
            self.openings += 1
        elif character in "}]":
            self.depth -= 1


def _loads(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None


def _new_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"
