"""The items of `input`, as turns and as settings."""

from collections.abc import Iterator

from rankguard.api.errors import BadField
from rankguard.api.openai.fields import text_of, turn_of
from rankguard.api.openai.responses.schemas import InputItem, ResponsesRequest, TextOptions
from rankguard.api.openai.responses.tools import TOOL_SEARCH, Functions
from rankguard.api.openai.schemas import TextPart
from rankguard.api.query import Call, Turn
from rankguard.api.structured.free_text import arguments_of

SEND_IT_ALL = "this server stores nothing; send the whole conversation in `input`, with `store: false`"


def apply_updates(body: ResponsesRequest) -> None:
    """A `configuration_update` replaces a setting of the request."""
    for item in body.items:
        if item.type == "configuration_update":
            if item.tools:
                raise BadField("input", "a `configuration_update` cannot change tools; use `additional_tools`")
            if item.reasoning and item.reasoning.effort:
                body.reasoning = item.reasoning
            if isinstance(item.text, TextOptions):
                body.text = item.text


def read_items(body: ResponsesRequest, functions: Functions) -> Iterator[Turn]:
    if body.instructions:
        yield Turn("system", body.instructions)
    yield from filter(None, (_turn_of(item, functions) for item in body.items))


def _turn_of(item: InputItem, functions: Functions) -> Turn | None:
    match item.type or "message":
        case "message" if item.tool_calls:
            raise BadField("input", "on this route a message has no `tool_calls`; send each as a `function_call` item")
        case "message" if item.role:
            return turn_of(item.role, item.content, "input", item.call_id)
        case "agent_message":
            parts = item.content if isinstance(item.content, list) else [item.content or ""]
            return turn_of("user", list(map(_in_clear, parts)), "input")
        case "reasoning":
            summary = "\n".join(part.text for part in item.summary or ())
            return Turn("assistant", "", reasoning=text_of(item.content, "input", "reasoning_text") or summary)
        case "function_call" | "custom_tool_call" if item.name:
            arguments = item.arguments if item.type == "function_call" else arguments_of(item.input or "")
            return _calling(Call(functions.name_of(item.namespace, item.name), arguments, item.call_id))
        case "tool_search_call":
            return _calling(Call(TOOL_SEARCH, item.arguments, item.call_id))
        case "function_call_output" | "custom_tool_call_output":
            return turn_of("tool", item.output, "input", item.call_id)
        case "tool_search_output" if isinstance(item.tools, list):
            names = ", ".join(functions.names_in(item.tools))
            text = f"These tools can now be called: {names}" if names else "No tool was found."
            return Turn("tool", text, call_id=item.call_id)
        case "additional_tools" if isinstance(item.tools, list):
            return None  # `functions` has already read these tools.
        case "configuration_update":
            return None
        case "message":
            raise BadField("input", "a message has no `role`")
        case "function_call" | "custom_tool_call":
            raise BadField("input", "a call has no `name`")
        case "additional_tools" | "tool_search_output":
            raise BadField("input", f"an item of the type `{item.type}` needs a list of `tools`")
        case "item_reference":
            raise BadField("input", f"an `item_reference` leads nowhere: {SEND_IT_ALL}")
    raise BadField("input", f"an item of the type `{item.type}` is not supported")


def _in_clear(part: str | TextPart) -> str | TextPart:
    """Codex labels messages between agents as encrypted, though they hold the plain argument that we sent."""
    return part if isinstance(part, str) or part.encrypted_content is None else part.encrypted_content


def _calling(call: Call) -> Turn:
    return Turn("assistant", "", calls=[call])
