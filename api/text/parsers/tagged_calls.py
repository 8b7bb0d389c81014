"""What the formats share that write each argument between tags. Clients get the arguments as JSON all the same."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import ClassVar

from rankguard.api.query import ToolUse
from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.parsers.calls import CallParser, dumps
from rankguard.api.text.parsers.json_calls import JsonObject
from rankguard.api.text.parsers.parameters import Parameters, as_json

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class TaggedCallParser(CallParser):
    READS_SCHEMAS = True
    HEAD: ClassVar[re.Pattern[str]]  # From an opening to the end of the name, which is its group.
    NAME_ENDS: ClassVar[tuple[str, ...]]
    KEY: ClassVar[tuple[str, str]]  # What stands before a key, and behind it.
    VALUE_ENDS: ClassVar[tuple[str, ...]]
    CALL_ENDS: ClassVar[tuple[str, ...]]

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._scanner = Scanner(self.OPENINGS)
        self._scanned: list[str] = []
        self._parameters: Parameters | None = None  # Of the call that is being read.
        self._separator = ""

    @abstractmethod
    def _before_value(self, key: str) -> None:
        """Arranges for `_start_value` to be called where the value starts."""

    def _scan(self, targets: Iterable[str], then: Callable[[str, str], str | None]) -> None:
        """`then` gets the text before the first of `targets`, and that one. What it returns is read again."""

        def read(text: str) -> str:
            before, found, rest = self._scanner.feed(text)
            self._scanned.append(before)
            if found is None:
                return ""
            before, self._scanned = "".join(self._scanned), []
            return (then(before, found) or "") + rest

        self._scanner, self._read = Scanner(targets), read

    def _read_text(self, text: str) -> str:
        content, opened, rest = self._scanner.feed(text)
        self._say(content)
        if opened:
            self._scanned = [opened]
            self._scan(self.NAME_ENDS, self._end_name)
        return rest

    def _end_name(self, head: str, end: str) -> str:
        match = self.HEAD.fullmatch(head)
        if match and (head.startswith(OPEN) or self._is_offered(match[1])):
            schema = next((each.parameters for each in self._tools.functions if each.name == match[1]), None)
            self._parameters, self._separator = Parameters(schema or {}), ""
            self._start_call(match[1])
            self._add_arguments("{")
            self._seek_key()
        else:
            self._say(head)
            self._scanner, self._read = Scanner(self.OPENINGS), self._read_text
        return end

    def _seek_key(self) -> None:
        self._scan((self.KEY[0], *self.CALL_ENDS), self._start_key_or_end)

    def _start_key_or_end(self, _: str, found: str) -> None:
        if found == self.KEY[0]:
            self._scan(self.KEY[1:], lambda key, _: self._before_value(key.strip()))
        else:
            self._add_arguments("}")
            self._parameters, self._scanner = None, Scanner(self.OPENINGS)
            self._read = partial(self._read_closing, (CLOSE,))

    def _start_value(self, key: str) -> None:
        """A string is sent as it comes. Any other value is seen whole first, since it may not fit its schema."""
        assert self._parameters
        types = self._parameters.types_of(key)
        self._add_arguments(f"{self._separator}{dumps(key)}: ")
        self._separator = ", "
        if types == {"string"}:
            self._add_arguments('"')
            self._scanner, self._read = Scanner(self.VALUE_ENDS), self._read_string
        else:
            self._scan(self.VALUE_ENDS, partial(self._end_other, types, JsonObject()))

    def _read_string(self, text: str) -> str:
        value, found, rest = self._scanner.feed(text)
        self._add_arguments(dumps(value)[1:-1])
        return self._end_value('"', found) + rest if found else ""

    def _end_other(self, types: set[str], value: JsonObject, text: str, end: str) -> str:
        """A tag within a string of a list or an object ends nothing. No such string holds a line break."""
        for character in text:
            if not value.add(character):
                value.text.append(character)
        is_json = "string" not in types and bool(types & {"array", "object"})
        if is_json and value.depth and value.in_string and "\n" not in text.rpartition('"')[2] + end:
            value.extend(end)
            return ""
        return self._end_value(as_json("".join(value.text), types), end)

    def _end_value(self, text: str, end: str) -> str:
        self._add_arguments(text)
        self._seek_key()
        return end

    def _held(self) -> str:
        return "" if self._parameters else "".join(self._scanned) + self._scanner.flush()
