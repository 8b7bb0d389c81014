"""any text <tool_call>{"name": "f", "arguments": {...}}</tool_call> any text ..."""

from rankguard.api.query import ToolUse
from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.lark import Rules
from rankguard.api.text.parsers.calls import Written, among_text, dumps, repeated
from rankguard.api.text.parsers.json_calls import MarkedCallParser, json_call

OPEN, CLOSE = "<tool_call>", "</tool_call>"
FENCE = "```"


class Calls(MarkedCallParser):
    MARKERS = (OPEN, CLOSE)
    OPENINGS = (OPEN,)
    CLOSINGS = (FENCE, CLOSE)
    MAY_BE_MENTIONED = True

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._read = self._read_unmarked
        self._lost_call: Scanner | None = Scanner(['"arguments":'])

    @staticmethod
    def grammar_of_calls(rules: Rules, tools: ToolUse) -> str:
        return r'"\n\n"? ' + repeated(f"{rules.marker(OPEN)} {_rest_of_call(rules, tools)}", "\n", tools)

    @staticmethod
    def grammar_of_text_or_calls(rules: Rules, tools: ToolUse) -> str:
        return among_text(rules, OPEN, _rest_of_call(rules, tools), tools.parallel)

    @staticmethod
    def write(calls: Written) -> str:
        return "\n".join(f"{OPEN}\n{dumps({'name': name, 'arguments': given})}\n{CLOSE}" for name, given in calls)

    def _emit(self, text: str) -> None:
        """In mid-text, a call without its opening marker stays content, but its closing marker is dropped."""
        _, found, rest = self._lost_call.feed(text) if self._lost_call else ("", None, "")
        if found:
            self._lost_call = None
            super()._emit(text.removesuffix(rest))
            self._hide_markers()
        super()._emit(rest if found else text)


def _rest_of_call(rules: Rules, tools: ToolUse) -> str:
    return rf'"\n" {json_call(rules, tools, "arguments")} "\n" {rules.marker(CLOSE)}'
