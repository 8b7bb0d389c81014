"""any text <tool_call>{"name": "f", "arguments": {...}}</tool_call> any text ..."""

from rankguard.api.query import ToolUse
from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.lark import Rules
from rankguard.api.text.parsers.json_calls import JsonCallParser, json_call

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Calls(JsonCallParser):
    MARKERS = (OPEN, CLOSE)

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._open = Scanner([OPEN])
        self._closing = ""

    @staticmethod
    def grammar_of_calls(rules: Rules, tools: ToolUse) -> str:
        call = f"{rules.marker(OPEN)} {_rest_of_call(rules, tools)}"
        return rf'"\n\n"? {call}' + (rf' ("\n" {call})*' if tools.parallel else "")

    @staticmethod
    def grammar_of_text_or_calls(rules: Rules, tools: ToolUse) -> str:
        calls = f"({rules.text_until(OPEN)} {_rest_of_call(rules, tools)}){'*' if tools.parallel else '?'}"
        return f"{calls} {rules.text_without(OPEN)}"

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        return True

    def _read_text(self, text: str) -> str:
        content, opened, rest = self._open.feed(text)
        self._say(content)
        if opened:
            self._gap, self._read = opened, self._read_gap
        return rest

    def _read_gap(self, text: str) -> str:
        rest = text.lstrip(" \t\r\n")
        self._gap += text.removesuffix(rest)
        if rest.startswith("{"):
            self._read = self._read_object
        elif rest:
            self._give_up()
        return rest

    def _read_after_call(self, text: str) -> str:
        self._closing = (self._closing + text).lstrip()
        if CLOSE.startswith(self._closing):
            return ""
        text, self._closing, self._read = self._closing, "", self._read_text
        return text.removeprefix(CLOSE)

    def _held(self) -> str:
        return self._open.flush() + super()._held()


def _rest_of_call(rules: Rules, tools: ToolUse) -> str:
    return rf'"\n" {json_call(rules, tools, "arguments")} "\n" {rules.marker(CLOSE)}'
