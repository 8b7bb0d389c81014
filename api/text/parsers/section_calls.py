"""What the formats share that put all calls in one section: each has a head with its name, and then its arguments."""

import re
from abc import abstractmethod
from functools import partial
from typing import ClassVar

from rankguard.api.query import ToolUse
from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.lark import Rules
from rankguard.api.text.parsers.calls import CallParser, Written, among_text, dumps, repeated
from rankguard.api.text.parsers.json_calls import JsonObject, json_arguments


class SectionCallParser(CallParser):
    """A model may leave out the section's markers, and whatever closes a call."""

    SECTION: ClassVar[tuple[str, str]]  # What opens it, and what closes it.
    CALL: ClassVar[tuple[str, str]]
    HEAD: ClassVar[re.Pattern[str]]  # From a call's opening to its arguments. Its group is the name.
    FENCE: ClassVar[tuple[str, ...]] = ()  # Behind the arguments.
    BETWEEN: ClassVar[str] = ""  # Two calls.

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._scanner = Scanner(self.OPENINGS)
        self._head: list[str] = []
        self._object = JsonObject()

    @staticmethod
    @abstractmethod
    def _grammar_of_call(rules: Rules, name: str, arguments: str) -> str:
        """Of what stands between the call's two markers."""

    @staticmethod
    @abstractmethod
    def _write_call(number: int, name: str, arguments: str) -> str: ...

    @classmethod
    def write(cls, calls: Written) -> str:
        inner = (cls._write_call(number, name, dumps(given)) for number, (name, given) in enumerate(calls))
        return cls.BETWEEN.join(each.join(cls.CALL) for each in inner).join(cls.SECTION)

    @classmethod
    def grammar_of_calls(cls, rules: Rules, tools: ToolUse) -> str:
        return rf"/\n{{1,2}}/? {rules.marker(cls.SECTION[0])} {cls._rest_of_section(rules, tools)}"

    @classmethod
    def grammar_of_text_or_calls(cls, rules: Rules, tools: ToolUse) -> str:
        return among_text(
            rules, cls.SECTION[0], cls._rest_of_section(rules, tools), False, rules.text_without(cls.CALL[0])
        )

    @classmethod
    def _rest_of_section(cls, rules: Rules, tools: ToolUse) -> str:
        calls = (cls._grammar_of_call(rules, each.name, json_arguments(rules, each, tools)) for each in tools.functions)
        opening, closing = map(rules.marker, cls.CALL)
        call = rf'{opening} {rules.rule("call", " | ".join(calls))} {closing} "\n"?'
        return f"{repeated(call, '', tools)} {rules.marker(cls.SECTION[1])}"

    def _read_text(self, text: str) -> str:
        content, opened, rest = self._scanner.feed(text)
        self._say(content)
        if opened:
            self._head, self._scanner, self._read = [opened], Scanner(["{", self.CALL[1]]), self._read_head
        return rest

    def _read_head(self, text: str) -> str:
        before, end, rest = self._scanner.feed(text)
        self._head.append(before)
        if end is None:
            return ""
        written, self._head, self._scanner = "".join(self._head), [], Scanner(self.OPENINGS)
        call = written.removeprefix(self.SECTION[0]).lstrip()
        head = self.HEAD.fullmatch(call.removeprefix(self.CALL[0]).strip())
        if head is None:
            self._say(written)
            self._read = self._read_text
            return end + rest
        self._start_call(head[1].strip())
        self._object, self._read = JsonObject(), self._read_arguments
        return end + rest if end == "{" else "{}" + end + rest

    def _read_arguments(self, text: str) -> str:
        end, is_whole = self._object.extend(text)
        self._add_arguments(text[:end])
        if is_whole:
            self._read = partial(self._read_closing, (*self.FENCE, self.CALL[1], self.SECTION[1]))
        return text[end:]

    def _held(self) -> str:
        return "".join(self._head) + self._scanner.flush()
