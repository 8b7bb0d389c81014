"""DeepSeek V3.1: a section of calls, each of them its name, a separator and its arguments."""

import re
from typing import Any

from rankguard.api.text.lark import Rules, literal
from rankguard.api.text.parsers.calls import dumps
from rankguard.api.text.parsers.section_calls import SectionCallParser


def _token(words: str) -> str:
    """DeepSeek spells its tokens with a full-width bar, and a low block for a space."""
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


SEPARATOR, RESULTS_END = _token("tool sep"), _token("tool outputs end")


class Calls(SectionCallParser):
    SECTION = (_token("tool calls begin"), _token("tool calls end"))
    CALL = (_token("tool call begin"), _token("tool call end"))
    OPENINGS = (SECTION[0], CALL[0])
    MARKERS = (*SECTION, *CALL, SEPARATOR)
    # V3.1 now and then falls back into the form of V3, so both parsers read both.
    HEAD = re.compile(rf"(?:function{SEPARATOR})?([^<`\n]+)(?:{SEPARATOR})?\s*(?:```(?:json)?\s*(?:```)?)?")
    FENCE = ("```",)

    @staticmethod
    def _grammar_of_call(rules: Rules, name: str, arguments: str) -> str:
        return f"{literal(name)} {rules.marker(SEPARATOR)} {arguments}"

    @staticmethod
    def _write_call(number: int, name: str, arguments: str) -> str:
        return f"{name}{SEPARATOR}{arguments}"

    @classmethod
    def list_tools(cls, tools: list[dict[str, Any]]) -> str:
        """DeepSeek's templates print no tools. This has the layout that V3.1's model card gives."""
        functions = [function for tool in tools if isinstance(function := tool.get("function"), dict)]
        sections = (
            f"### {each.get('name')}\nDescription: {each.get('description') or ''}\n\n"
            f"Parameters: {dumps(each.get('parameters') or {})}"
            for each in functions
        )
        example = cls.write([("tool_name", {"parameter_name": "value"})])
        rules = "The arguments must be JSON that fits the tool's parameters. Several calls may stand in a row."
        ending = f"IMPORTANT: To call a tool, write exactly this form:\n{example}\n\n{rules}"
        return "\n\n".join(["## Tools\nYou can call these tools:", *sections, ending])
