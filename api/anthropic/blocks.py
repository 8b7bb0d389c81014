"""The blocks of Anthropic's messages, as pieces of turns."""

from collections.abc import Iterator, Sequence

from rankguard.api.anthropic.schemas import ContentBlock, InputMessage, ResultBlock, Source, TextBlock
from rankguard.api.errors import BadField, only_text
from rankguard.api.query import Call, Role, Turn
from rankguard.api.text.fit.texts import as_document, as_error, unseen


def items_of(messages: list[InputMessage]) -> Iterator[Turn]:
    last_user = max((place for place, message in enumerate(messages) if message.role == "user"), default=0)
    for place, message in enumerate(messages):
        if message.content is None and message.output_config is None:
            raise BadField("messages", "a message has no `content`")
        if message.content is None or (message.clear_at == "next_user_message" and place < last_user):
            continue
        if isinstance(message.content, str):
            yield Turn(message.role, message.content)
            continue
        # Results go first, so that the texts around them become one turn.
        for block in sorted(message.content, key=lambda block: block.type != "tool_result"):
            if block.type not in ("tool_addition", "tool_removal"):
                yield _item_of(block, message.role)


def text_of(content: str | Sequence[TextBlock], field: str, *, is_result: bool = False) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_text_of_block(block, field, is_result) for block in content)


def _item_of(block: ContentBlock, role: Role) -> Turn:
    if block.type == "tool_result":
        text = text_of(block.content or "", "messages", is_result=True)
        has_failed = block.is_error or block.status == "failed"
        return Turn("tool", as_error(text) if has_failed else text, call_id=block.tool_use_id)
    if block.type not in ("tool_use", "thinking", "redacted_thinking"):
        return Turn(role, text_of([block], "messages"))
    if role != "assistant":
        raise BadField("messages", f"only the assistant's messages may hold a `{block.type}` block")
    if block.type != "tool_use":
        return Turn(role, "", reasoning=block.thinking)
    if not block.name:
        raise BadField("messages", "a `tool_use` block has no name")
    return Turn(role, "", calls=[Call(block.name, block.input, block.id)])


def _text_of_block(block: TextBlock, field: str, is_result: bool) -> str:
    if block.type in ("text", "tool_reference"):
        if (text := block.text if block.type == "text" else block.tool_name) is None:
            raise BadField(field, f"a `{block.type}` block has no text")
        return text
    if not isinstance(block, ResultBlock) or (content := _content_of_document(block)) is None:
        if is_result:
            return unseen(block.type)
        raise only_text(field, block.type)
    if isinstance(block.citations, dict) and block.citations.get("enabled") and not is_result:
        raise BadField(field, f"`citations` are not supported: send the `{block.type}` without them")
    source = block.source if isinstance(block.source, str) else None
    facts = {"title": block.title, "source": source, "context": block.context}
    return as_document(facts, text_of(content, field, is_result=is_result))


def _content_of_document(block: ResultBlock) -> str | Sequence[TextBlock] | None:
    """Returns None for a block that is not text, such as an image or a PDF."""
    match block.type, block.source:
        case "search_result", _:
            return block.content
        case "document", Source(type="text", data=data):
            return data
        case "document", Source(type="content", content=content):
            return content
    return None
