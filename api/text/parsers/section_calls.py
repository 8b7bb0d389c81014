"""The base of the formats that put all calls in one section. Each call has a head with its name, and then arguments."""

import re
from abc import abstractmethod
from functools import partial
from typing import ClassVar

from rankguard.api.query import ToolUse
from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.lark import Rules
from rankguard.api.text.parsers.calls import CallParser, Written, among_text, dumps, repeated
from rankguard.api.text.parsers.json_calls import json_arguments

_LONGEST_HEAD = 256
_WORD_START = re.compile(r"(?<![\w-])\w")


class SectionCallParser(CallParser):
    """A model may leave out any one marker, and write words between its calls, which are content."""

    SECTION: ClassVar[tuple[str, str]]  # The section's opening and closing markers.
    CALL: ClassVar[tuple[str, str]]
    SEPARATOR: ClassVar[str]
    HEAD: ClassVar[re.Pattern[str]]  # Matches from a call's opening marker to its arguments, and captures the name.
    FENCE: ClassVar[tuple[str, ...]] = ()  # What may follow the arguments.
    BETWEEN: ClassVar[str] = ""  # What stands between two calls.

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._scanner = Scanner(self.OPENINGS)
        self._head: list[str] = []
        self._in_section = self._in_call = False

    @staticmethod
    @abstractmethod
    def _grammar_of_call(rules: Rules, name: str, arguments: str) -> str:
        """Returns the grammar of what stands between the call's two markers."""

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
        self._emit(content)
        if opened:
            self._scanner, self._read = Scanner(("{", *self.SECTION, *self.CALL)), self._read_head
        return (opened or "") + rest

    def _read_head(self, text: str) -> str:
        before, end, rest = self._scanner.feed(text)
        self._head.append(before)
        if end is None:
            return ""
        words, name = self._split("".join(self._head))
        if name and end in ("{", self.CALL[1], self.SECTION[1]):
            self._emit_between(words)
            self._start_call(name)
            self._in_call, self._head = False, []
            self._expect_json(partial(self._read_closing, ("}", *self.FENCE, self.CALL[1]), self._go_on), self.FENCE)
            return end + rest if end == "{" else "{}" + end + rest
        self._emit_between("".join([*self._head, end]) if end == "{" else "".join(self._head))
        self._emit("" if end == "{" else end)
        self._in_section = end == self.SECTION[0] or (self._in_section and end not in ("{", self.SECTION[1]))
        self._in_call, self._head = end == self.CALL[0], []
        return self._go_on(rest)

    def _go_on(self, text: str) -> str:
        if self._in_section or self._in_call:
            self._read = self._read_head
        else:
            self._scanner, self._read = Scanner(self.OPENINGS), self._read_text
        return text

    def _split(self, text: str) -> tuple[str, str | None]:
        """Returns the words before a head, and the head's name. Only a head on its own may name an unoffered tool."""
        text = text.rstrip()
        is_marked = self._in_call or self.SEPARATOR in text
        for word in _WORD_START.finditer(text, max(0, len(text) - _LONGEST_HEAD)):
            if head := self.HEAD.fullmatch(text, word.start()):
                # DeepSeek may run `function` into the name.
                names = (name := head[1].strip(), name.removeprefix("function"))
                if is_marked and (offered := next(filter(self._is_offered, names), None)):
                    return text[: word.start()], offered
        head = self.HEAD.fullmatch(text.lstrip()) if len(text) <= _LONGEST_HEAD and self.SEPARATOR in text else None
        return "", head[1].strip() if head and len(head[1].split()) == 1 else None

    def _emit_between(self, text: str) -> None:
        """Emits the text between two markers, unless it is only whitespace."""
        if text.strip():
            self._emit(text)
        else:
            self._content_length += len(text)

    def _end(self, is_cut: bool) -> str:
        self._emit_between("".join(self._head))
        self._emit(self._scanner.flush())
        return ""
