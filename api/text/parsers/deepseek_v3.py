"""DeepSeek V3 and R1: as V3.1, but a call is `function`, the separator, its name, and its arguments in a code fence.

V3.1 reasons if its prompt ends with <think>, and not if it ends with </think>.
"""

from rankguard.api.text.lark import Rules, literal
from rankguard.api.text.parsers import deepseek_v31
from rankguard.api.text.parsers.qwen3 import Reasoning

__all__ = ["Calls", "Reasoning"]


class Calls(deepseek_v31.Calls):
    BETWEEN = "\n"

    @staticmethod
    def _grammar_of_call(rules: Rules, name: str, arguments: str) -> str:
        return rf'"function" {rules.marker(deepseek_v31.SEPARATOR)} {literal(name)} "\n```json\n" {arguments} "\n```"'

    @staticmethod
    def _write_call(number: int, name: str, arguments: str) -> str:
        return f"function{deepseek_v31.SEPARATOR}{name}\n```json\n{arguments}\n```"
