"""<tool_call><function=f><parameter=key>value</parameter>...</function></tool_call>, with each on a line of its own."""

import re

from rankguard.api.query import ToolUse
from rankguard.api.text.lark import Rules, literal
from rankguard.api.text.parsers.bare_grammar import bare_arguments
from rankguard.api.text.parsers.bare_value import ValueTags
from rankguard.api.text.parsers.calls import Written, among_text, repeated
from rankguard.api.text.parsers.parameters import bare
from rankguard.api.text.parsers.tagged_calls import CLOSE, OPEN, TaggedCallParser

FUNCTION, PARAMETER = "<function=", "<parameter="
FUNCTION_END, PARAMETER_END = "</function>", "</parameter>"

_ON_ITS_LINES = ValueTags(
    closing=(f"\n{PARAMETER_END}",),
    next_key=(f"\n{PARAMETER}",),
    possible_ends=(PARAMETER_END, FUNCTION_END, CLOSE, *(f"\n{tag}" for tag in (FUNCTION_END, CLOSE, OPEN, FUNCTION))),
    confirmations=(PARAMETER, f"{FUNCTION_END}\n{CLOSE}", FUNCTION_END + CLOSE),
    end=re.compile(
        r"</parameter>(?=\s*(</function>|</tool_call>|<parameter=|\Z))"
        r"|\n?</function>(?=\s*(</?tool_call>|<function=|\Z))|\n?</tool_call>|\n(<tool_call>\s*)?<function="
    ),
    lead="\n",
)
_IN_ONE_LINE = _ON_ITS_LINES._replace(
    closing=(f"\n{PARAMETER_END}", PARAMETER_END), next_key=(f"\n{PARAMETER}", PARAMETER), lead=""
)
_DAMAGED_KEY = re.compile(r"\s*<?(?:parameter(?: name)?\W{1,3})?([^\s<>\"]+)\"?>")


class Calls(TaggedCallParser):
    MARKERS = (OPEN, CLOSE)
    TAGS = (FUNCTION, PARAMETER, PARAMETER_END, FUNCTION_END)
    OPENINGS = (OPEN, FUNCTION)
    HEAD = re.compile(r"(?:<tool_call>\s*)?<function=\"?([^\s<\"]+)\"?\s*")
    NAME_ENDS = (">", PARAMETER, FUNCTION_END, CLOSE, OPEN)
    KEY = (PARAMETER, ">")
    KEY_ENDS = ("\n",)
    VALUE_ENDS = (f"\n{PARAMETER_END}", PARAMETER_END, f"\n{PARAMETER}", f"\n{FUNCTION_END}\n{CLOSE}")
    CALL_ENDS = (FUNCTION_END, CLOSE)

    @staticmethod
    def grammar_of_calls(rules: Rules, tools: ToolUse) -> str:
        return r'"\n\n"? ' + repeated(f"{rules.marker(OPEN)} {_rest_of_call(rules, tools)}", "\n", tools)

    @staticmethod
    def grammar_of_text_or_calls(rules: Rules, tools: ToolUse) -> str:
        return among_text(rules, OPEN, _rest_of_call(rules, tools), tools.parallel, rules.text_without(FUNCTION))

    @staticmethod
    def write(calls: Written) -> str:
        lines = []
        for name, given in calls:
            arguments = (f"{PARAMETER}{key}>\n{bare(value)}\n</parameter>" for key, value in given.items())
            lines += [OPEN, f"{FUNCTION}{name}>", *arguments, "</function>", CLOSE]
        return "\n".join(lines)

    def _value_start(self, text: str) -> tuple[ValueTags, str]:
        return _ON_ITS_LINES if text.startswith("\n") else _IN_ONE_LINE, text

    def _read_stray(self, text: str, tag: str) -> str | None:
        """Reads a value whose opening tag is missing, or misspelt as in <path> or <parameter name="path">."""
        assert self._call
        key = _DAMAGED_KEY.match(text)
        if key and self._call.parameters.lists(key[1]):
            return f"{PARAMETER}{key[1]}>{text[key.end() :]}{tag}"
        self._call.add_keyless(text.removeprefix("\n").removesuffix("\n"), "<parameter")
        return None


def _rest_of_call(rules: Rules, tools: ToolUse) -> str:
    def argument(key: str, value: str) -> str:
        return rf'"\n{PARAMETER}" {key} ">\n" {value}'

    calls = (
        f"{literal(each.name + '>')} {bare_arguments(rules, each, tools, argument, Calls.VALUE_ENDS)}"
        for each in tools.functions
    )
    return rf'"\n{FUNCTION}" {rules.rule("call", " | ".join(calls))} "\n</function>\n" {rules.marker(CLOSE)}'
