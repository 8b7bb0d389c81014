"""The body of a request. It is checked against these types, and the OpenAPI document is made from them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rankguard.api import limits
from rankguard.api.openai import schemas
from rankguard.api.openai.schemas import TextPart
from rankguard.api.query import Count, Options, PositiveCount, Role, TypeName

_OF_CHAT = ("guided_choice", "guided_grammar", "guided_json", "guided_regex", "response_format", "structured_outputs")
_OF_PROMPTS = ("documents", "messages", "prompt_logprobs", "truncate_prompt_tokens")
REFUSED_FIELDS = schemas.REFUSED_FIELDS | dict.fromkeys(_OF_CHAT + _OF_PROMPTS, ()) | {"n": (1,)}


class ReasoningPart(Struct):
    text: str


class InputFormat(Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class FunctionTool(Struct, omit_defaults=True):
    type: TypeName
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None  # Only a `custom` tool has this.


class ResponseTool(FunctionTool):
    """Its type is `function`, `custom`, `tool_search`, or `namespace` for one that holds the first two."""

    tools: list[FunctionTool] | None = None
    execution: Literal["server", "client"] | None = None  # Only a `tool_search` has this.


class ChosenFunction(Struct, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None


class ChosenTools(ChosenFunction):
    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[ChosenFunction], Meta(max_length=limits.MAX_TOOLS)] | None = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None


class ReasoningOptions(Struct):
    effort: str | None = None


class InputItem(Struct):
    """A message, reasoning, a call, a call's output, more tools, or new settings."""

    type: TypeName | None = None
    role: Role | None = None
    content: str | list[str | TextPart] | None = None
    summary: list[ReasoningPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None  # Only a `custom_tool_call` has this.
    output: str | list[str | TextPart] | None = None
    # A `configuration_update` may have an object here. The type allows it, so that the refusal can say why.
    tools: list[ResponseTool] | dict[str, Any] | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | str | None = None
    tool_calls: list[Any] | None = None  # The chat route's field, which is refused.


@dataclass(kw_only=True)
class ResponsesRequest(Options):
    model: str = ""
    input: str | list[InputItem] = field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: PositiveCount | None = None
    tools: Annotated[list[ResponseTool], Meta(max_length=limits.MAX_TOOLS)] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    metadata: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    # The remaining fields are declared so that their refusals can give advice.
    previous_response_id: str | None = None
    conversation: str | dict[str, Any] | None = None
    prompt: dict[str, Any] | None = None
    background: bool = False
    include: list[str] = field(default_factory=list)
    top_logprobs: Count = 0

    @property
    def items(self) -> list[InputItem]:
        return [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
