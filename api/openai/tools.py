"""Which tools a chat request lets the model call, and how."""

from dataclasses import dataclass
from typing import Literal

from rankguard.api.errors import BadField
from rankguard.api.http.bodies import convert
from rankguard.api.openai.schemas import ChatRequest, Function, Tool
from rankguard.api.text.parsers.tool_calls import NamedCallParser, Style, ToolCallParser
from rankguard.spec.settings.schema import Settings


@dataclass(frozen=True)
class ToolUse:
    mode: Literal["auto", "required", "named"]
    functions: list[Function]
    style: Style

    def new_parser(self) -> NamedCallParser | ToolCallParser:
        if self.mode == "named":
            return NamedCallParser(self.functions[0].name)
        return ToolCallParser(self.style, {function.name for function in self.functions})


def read_tool_use(body: ChatRequest, settings: Settings) -> ToolUse | None:
    functions = [tool.function for tool in convert(body.tools, list[Tool], "tools")]
    choice, style = body.tool_choice, settings.tool_call_parser or "hermes"
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise BadField("tool_choice", "needs tools")
    if isinstance(choice, Tool):
        named = [function for function in functions if function.name == choice.function.name]
        if not named:
            raise BadField("tool_choice", f"`{choice.function.name}` is not among the tools")
        return ToolUse("named", named[:1], style)
    if choice == "auto" and not (settings.enable_auto_tool_choice and settings.tool_call_parser):
        raise BadField("tool_choice", '"auto" needs a server with --enable-auto-tool-choice and --tool-call-parser')
    return ToolUse(choice, functions, style)
