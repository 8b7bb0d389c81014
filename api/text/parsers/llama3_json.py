"""<|python_tag|>{"name": "f", "parameters": {...}}; {"name": ...} at the answer's start. The tag is optional."""

from rankguard.api.query import ToolUse
from rankguard.api.text.lark import ANY_TEXT, Rules, literal
from rankguard.api.text.parsers.calls import repeated
from rankguard.api.text.parsers.json_calls import JsonCallParser, json_call

TAG = "<|python_tag|>"


class Calls(JsonCallParser):
    MARKERS = OPENINGS = (TAG,)

    def __init__(self, tools: ToolUse) -> None:
        super().__init__(tools)
        self._read = self._read_after_call  # The first call begins as the others do.

    @staticmethod
    def grammar_of_calls(rules: Rules, tools: ToolUse) -> str:
        return rf'"\n\n"? {rules.marker(TAG)}? ' + repeated(json_call(rules, tools, "parameters"), "; ", tools)

    @staticmethod
    def grammar_of_text_or_calls(rules: Rules, tools: ToolUse) -> str:
        call_like = rf'/\s*/ ("{{" | {literal(TAG)}) {ANY_TEXT}'
        return f"({Calls.grammar_of_calls(rules, tools)} | {rules.rule('TEXT', f'{ANY_TEXT} & ~({call_like})')})"

    def _is_call(self, name: str, has_arguments: bool) -> bool:
        """No tag need tell a call from an answer in JSON."""
        return has_arguments and self._is_offered(name)

    def _read_after_call(self, text: str) -> str:
        for place, character in enumerate(text):
            word = self._gap.replace(TAG, "").lstrip(" \t\r\n;")
            if character == "{" and not word:
                self._read = self._read_object
                return text[place:]
            separates = character in " \t\r\n" or (character == ";" and self.count)
            if not ((separates and not word) or TAG.startswith(word + character)):
                self._give_up()
                return text[place:]
            self._gap += character
        return ""
