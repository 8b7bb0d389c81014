"""Kimi K2: a section of calls, each of them an id such as functions.f:0, a separator and its arguments.

The number counts a conversation's calls. Clients get an id of ours, and the template gets Kimi's form of it back.
"""

import re

from rankguard.api.text.lark import Rules, literal
from rankguard.api.text.parsers.qwen3 import Reasoning
from rankguard.api.text.parsers.section_calls import SectionCallParser

__all__ = ["Calls", "Reasoning"]

SEPARATOR = "<|tool_call_argument_begin|>"


class Calls(SectionCallParser):
    SECTION = ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>")
    CALL = ("<|tool_call_begin|>", "<|tool_call_end|>")
    OPENINGS = (SECTION[0], CALL[0])
    MARKERS = (*SECTION, *CALL, SEPARATOR)
    # The model sometimes misspells the section's markers like this.
    TAGS = tuple(marker.replace("calls", "call") for marker in SECTION)
    SEPARATOR = SEPARATOR
    HEAD = re.compile(rf"(?:functions\.)?([^<{{\"\n]+?)(?::\d+)?\s*(?:{re.escape(SEPARATOR)}\s*)*")

    @staticmethod
    def _grammar_of_call(rules: Rules, name: str, arguments: str) -> str:
        return f"{literal(f'functions.{name}:')} /[0-9]{{1,6}}/ {rules.marker(SEPARATOR)} {arguments}"

    @staticmethod
    def _write_call(number: int, name: str, arguments: str) -> str:
        return f"functions.{name}:{number}{SEPARATOR}{arguments}"
