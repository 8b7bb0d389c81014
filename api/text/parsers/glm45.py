"""<think>reasoning</think><tool_call>f<arg_key>key</arg_key><arg_value>value</arg_value>...</tool_call>

GLM-4.5 and 4.6 put a line break before each tag that opens, and 4.7 does not.
"""

import re

from rankguard.api.query import ToolUse
from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.lark import Rules, literal
from rankguard.api.text.parsers.bare_grammar import bare_arguments
from rankguard.api.text.parsers.bare_value import ValueTags
from rankguard.api.text.parsers.calls import Written, among_text, repeated
from rankguard.api.text.parsers.parameters import bare
from rankguard.api.text.parsers.reasoning import ReasoningParser
from rankguard.api.text.parsers.tagged_calls import CLOSE, OPEN, TaggedCallParser

KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
BREAK = r'"\n"?'

_BEFORE_VALUE = re.compile(r"(\s*</arg_key>)*(\s*<arg_value>)*")
_LONGEST_OPENING = 256
_NEXT = (KEY, CLOSE, OPEN)
_OPENED = ValueTags(
    closing=(VALUE_END,),
    next_key=(),
    possible_ends=(*_NEXT, *(f"\n{tag}" for tag in _NEXT)),
    confirmations=(VALUE,),
    end=re.compile(r"</arg_value>(?=\s*(<arg_key>|</?tool_call>|\Z))|\n?(<arg_key>|</?tool_call>)"),
)
_NOT_OPENED = _OPENED._replace(next_key=(KEY, f"\n{KEY}"))


class Reasoning(ReasoningParser):
    MARKERS = ("<think>", "</think>")
    START = "undecided"
    LEAD = BREAK


class Calls(TaggedCallParser):
    OPENINGS = (OPEN,)
    HEAD = re.compile(r"<tool_call>\s*([^\s<{]+)\s*")
    NAME_ENDS = (KEY, KEY_END, CLOSE, OPEN)
    KEY = (KEY, KEY_END)
    KEY_ENDS = (VALUE,)
    VALUE_ENDS = (VALUE_END,)
    CALL_ENDS = (CLOSE,)
    MARKERS = (OPEN, *KEY, VALUE, VALUE_END, CLOSE)
    REVISION = "2"

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._name = Scanner(f"{name}\n" for name in self._names)  # Holds back the name of a call that lacks OPEN.

    @staticmethod
    def grammar_of_calls(rules: Rules, tools: ToolUse) -> str:
        return repeated(f"{BREAK} {rules.marker(OPEN)} {_rest_of_call(rules, tools)}", "", tools)

    @staticmethod
    def grammar_of_text_or_calls(rules: Rules, tools: ToolUse) -> str:
        return among_text(rules, OPEN, _rest_of_call(rules, tools), tools.parallel)

    @staticmethod
    def write(calls: Written) -> str:
        lines = []
        for name, given in calls:
            arguments = (f"<arg_key>{key}</arg_key>\n{VALUE}{bare(value)}</arg_value>" for key, value in given.items())
            lines += [OPEN + name, *arguments, CLOSE]
        return "\n".join(lines)

    def _value_start(self, text: str) -> tuple[ValueTags, str] | None:
        tags = _BEFORE_VALUE.match(text, endpos=_LONGEST_OPENING)
        assert tags
        rest, is_opened = text[tags.end() :], VALUE in tags[0]
        if len(text) < _LONGEST_OPENING and any(tag.startswith(rest.lstrip()) for tag in (VALUE, KEY_END)):
            return None
        return (_OPENED, rest) if is_opened else (_NOT_OPENED, rest.removeprefix("\n"))

    def _read_text(self, text: str) -> str:
        content, tag, rest = self._scanner.feed(text)
        self._emit(self._name.feed(content, armed=False)[0])
        if tag is None:
            return ""
        name = self._name.flush()
        if tag != OPEN and self._is_offered(name.strip()):
            self._open_call(name.strip())
            return tag + rest
        self._emit(name)
        if tag == OPEN:
            self._scanned, self._read = [tag], self._read_start
        else:
            self._give_up(tag)
        return rest

    def _seek_call(self) -> None:
        self._scanner, self._read = Scanner((OPEN, KEY, CLOSE)), self._read_text

    def _end_name(self, head: str, end: str) -> str:
        """Splits the name from the first key, if the model wrote no tag between them."""
        if end != KEY_END:
            return super()._end_name(head, end)
        both = head.removeprefix(OPEN).strip()
        names = sorted((name for name in self._names if both.startswith(name)), key=len, reverse=True)
        for name in names:
            if self._parameters_of(name).lists(key := both.removeprefix(name).strip()) or len(names) == 1:
                self._open_call(name)
                return KEY + key + end
        self._hide_markers()
        self._emit(head)
        self._seek_call()
        return end

    def _read_stray(self, text: str, tag: str) -> str | None:
        assert self._call
        if tag == VALUE_END:
            self._call.add_keyless(text, VALUE)
        elif text.strip() and tag in (KEY_END, VALUE):
            return KEY + text + tag
        return None

    def _end(self, is_cut: bool) -> str:
        self._emit(self._name.flush())
        return super()._end(is_cut)


def _rest_of_call(rules: Rules, tools: ToolUse) -> str:
    def argument(key: str, value: str) -> str:
        before, behind = map(rules.marker, Calls.KEY)
        return f"{BREAK} {before} {key} {behind} {BREAK} {rules.marker(VALUE)} {value}"

    calls = (
        f"{literal(each.name)} {bare_arguments(rules, each, tools, argument, Calls.VALUE_ENDS)}"
        for each in tools.functions
    )
    return f"{rules.rule('call', ' | '.join(calls))} {BREAK} {rules.marker(CLOSE)}"
