"""<|tool_call|>[{"name": "f", "arguments": {...}}, ...], or with <tool_call>, or with neither at the answer's start."""

from rankguard.api.query import ToolUse
from rankguard.api.text.lark import ANY_TEXT, Rules
from rankguard.api.text.parsers.calls import Written, dumps
from rankguard.api.text.parsers.json_calls import ListCallParser, json_list

TOKEN, WORD = "<|tool_call|>", "<tool_call>"


class Calls(ListCallParser):
    MARKERS = OPENINGS = (TOKEN, WORD)

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._read = self._read_after_opening

    @staticmethod
    def grammar_of_calls(rules: Rules, tools: ToolUse) -> str:
        return f"({rules.marker(TOKEN)} | {rules.marker(WORD)})? {json_list(rules, tools)}"

    @staticmethod
    def grammar_of_text_or_calls(rules: Rules, tools: ToolUse) -> str:
        text = rules.text_without(TOKEN, WORD, text=rf"{ANY_TEXT} & ~/\s*(\[\s*)?\{{(?s:.*)/")
        return f"({Calls.grammar_of_calls(rules, tools)} | {text})"

    @staticmethod
    def write(calls: Written) -> str:
        return TOKEN + dumps([{"name": name, "arguments": given} for name, given in calls])

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        """Without a marker, it may be an answer in JSON."""
        is_marked = self.count > 0 or self._gap.startswith(self.OPENINGS)
        return is_marked or (has_arguments and self._is_offered(name))
