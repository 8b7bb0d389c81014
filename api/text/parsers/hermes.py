"""any text <tool_call>{"name": "f", "arguments": {...}}</tool_call> any text ..."""

from rankguard.api.query import ToolUse
from rankguard.api.text.lark import Rules
from rankguard.api.text.parsers.calls import Written, among_text, dumps, repeated
from rankguard.api.text.parsers.json_calls import MarkedCallParser, json_call

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Calls(MarkedCallParser):
    MARKERS = (OPEN, CLOSE)
    OPENINGS = (OPEN,)

    @staticmethod
    def grammar_of_calls(rules: Rules, tools: ToolUse) -> str:
        return r'"\n\n"? ' + repeated(f"{rules.marker(OPEN)} {_rest_of_call(rules, tools)}", "\n", tools)

    @staticmethod
    def grammar_of_text_or_calls(rules: Rules, tools: ToolUse) -> str:
        return among_text(rules, OPEN, _rest_of_call(rules, tools), tools.parallel)

    @staticmethod
    def write(calls: Written) -> str:
        return "\n".join(f"{OPEN}\n{dumps({'name': name, 'arguments': given})}\n{CLOSE}" for name, given in calls)

    def _read_after_call(self, text: str) -> str:
        return self._read_closing((CLOSE,), text)


def _rest_of_call(rules: Rules, tools: ToolUse) -> str:
    return rf'"\n" {json_call(rules, tools, "arguments")} "\n" {rules.marker(CLOSE)}'
