"""[TOOL_CALLS][{"name": "f", "arguments": {...}}, ...], or from newer models [TOOL_CALLS]f[ARGS]{...} for each call."""

import re

from rankguard.api.query import ToolUse
from rankguard.api.text.lark import Rules, literal
from rankguard.api.text.parsers.calls import Written, among_text, dumps, repeated
from rankguard.api.text.parsers.json_calls import JsonObject, ListCallParser, json_arguments, json_list

OPEN, ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_HEAD = re.compile(r"\[TOOL_CALLS\]\s*([^\s\[]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")


class Calls(ListCallParser):
    MARKERS = (OPEN, ID, ARGUMENTS)
    OPENINGS = (OPEN,)

    @staticmethod
    def grammar_of_calls(rules: Rules, tools: ToolUse) -> str:
        call = f"{rules.marker(OPEN)} {_after_opening(rules, tools)}"
        return repeated(call, "", tools) if ARGUMENTS in rules.added_ids else call

    @staticmethod
    def grammar_of_text_or_calls(rules: Rules, tools: ToolUse) -> str:
        return among_text(rules, OPEN, _after_opening(rules, tools), tools.parallel)

    @staticmethod
    def write(calls: Written) -> str:
        return OPEN + dumps([{"name": name, "arguments": given} for name, given in calls])

    def _read_without_list(self, text: str) -> str:
        self._read = self._read_gap if text.startswith("{") else self._read_name
        return text

    def _read_name(self, text: str) -> str:
        before, brace, after = text.partition("{")
        self._gap += before
        if brace and (head := _HEAD.fullmatch(self._gap)):
            self._try_call(head[1], "", True)
            self._read = self._read_lone_arguments
        elif brace:
            self._give_up()
        return brace + after

    def _read_lone_arguments(self, text: str) -> str:
        end, is_whole = self._object.extend(text)
        self._add_arguments(text[:end])
        if is_whole:
            self._gap, self._object, self._read = "", JsonObject(), self._read_text
        return text[end:]


def _after_opening(rules: Rules, tools: ToolUse) -> str:
    if ARGUMENTS not in rules.added_ids:
        return json_list(rules, tools)
    between = f"({rules.marker(ID)} /[A-Za-z0-9]{{9}}/)? {rules.marker(ARGUMENTS)}"
    calls = (f"{literal(each.name)} {between} {json_arguments(rules, each, tools)}" for each in tools.functions)
    return rules.rule("call", " | ".join(calls))
