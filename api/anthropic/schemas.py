"""The bodies of requests. They are checked against these types, and the OpenAPI document is made from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rankguard.api import limits
from rankguard.api.query import Count, Options, StopStrings, TypeName

# Unsupported fields that would change the answer, each with the values that are harmless and so accepted.
REFUSED_FIELDS: dict[str, tuple[object, ...]] = {"compaction": (), "container": (), "mcp_servers": ([],), "n": (1,)}


class ToolDefinition(Struct):
    name: Annotated[str, Meta(min_length=1)]
    type: TypeName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None


class ChangedTool(Struct):
    """A new one, or one of the request's by its name."""

    definition: ToolDefinition | None = None
    name: str | None = None


class TextBlock(Struct):
    """Its type is `text` or `tool_reference`."""

    type: TypeName = "text"
    text: str | None = None
    tool_name: str | None = None


class Source(Struct):
    """The model can read the types `text` and `content`."""

    type: TypeName | None = None
    data: str | None = None
    content: str | list[TextBlock] | None = None


class ResultBlock(TextBlock):
    """Its type may also be `document` or `search_result`."""

    title: str | None = None
    context: str | None = None
    source: str | Source | None = None
    content: str | Sequence[TextBlock] | None = None
    citations: dict[str, Any] | list[Any] | None = None


class ContentBlock(ResultBlock):
    """Its type may also be `thinking`, `redacted_thinking`, `tool_use`, `tool_result`, `tool_addition` or
    `tool_removal`."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[ResultBlock] | None = None
    is_error: bool | None = None
    status: str | None = None
    tool: ChangedTool | None = None


class TurnConfig(Struct):
    effort: str | None = None


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock] | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: TurnConfig | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class Thread(Struct):
    type: Literal["create", "continue"]


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


@dataclass(kw_only=True)
class CountTokensRequest:
    model: str = ""
    messages: list[InputMessage]
    system: str | list[ResultBlock] = ""
    tools: Annotated[list[ToolDefinition], Meta(max_length=limits.MAX_TOOLS)] = field(default_factory=list)
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: Thinking | None = None
    thread: Thread | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(kw_only=True)
class MessagesRequest(CountTokensRequest, Options):
    stop_sequences: StopStrings = field(default_factory=list)
    output_format: OutputFormat | None = None  # The older spelling of `output_config.format`.
