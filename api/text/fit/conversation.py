"""All the changes that one template needs in a conversation. With none, the prompt is what transformers renders."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from itertools import takewhile

from msgspec.structs import replace

from rankguard.api.query import TemplateOptions, Turn
from rankguard.api.text.fit.messages import ContentFormat, Message, MessageForm, find_form
from rankguard.api.text.fit.probes import MARK, TOOL, TOOL_DESCRIPTION, TOOL_NAME, marked
from rankguard.api.text.fit.results import order_results
from rankguard.api.text.fit.roles import INSTRUCTIONS, RoleOrder, find_order
from rankguard.api.text.fit.texts import joined, list_documents, list_tools
from rankguard.api.text.parsers.calls import CallParser

Renderer = Callable[[list[Message], TemplateOptions], str]  # Returns an empty prompt if the template raises.
_ANY_KEY = "unheard_of"


@dataclass(frozen=True)
class Fit:
    form: MessageForm
    order: RoleOrder
    order_with_tools: RoleOrder  # Some templates print the tools inside a user's turn, and so need such a turn.
    knows_developer: bool
    hides_tools: bool
    document_keys: frozenset[str]  # The keys of a document that the template prints.

    def fit(self, turns: list[Turn], chat: TemplateOptions) -> tuple[list[Turn], TemplateOptions]:
        chat = TemplateOptions(**{each.name: getattr(chat, each.name) for each in fields(TemplateOptions)})
        if not self.knows_developer:
            turns = [replace(turn, role="system") if turn.role == "developer" else turn for turn in turns]
        if chat.documents and not all(map(self._prints_document, chat.documents)):
            turns, chat.documents = _with_instruction(turns, list_documents(chat.documents)), None
        if chat.tools and self.hides_tools:
            turns, chat.tools = _with_instruction(turns, list_tools(chat.tools, self.form.calls)), []
        chat.tools = self.form.tools(chat.tools)
        order = self.order_with_tools if chat.tools else self.order
        return order.fit(list(order_results(turns, prints_ids=self.form.prints_ids))), chat

    def _prints_document(self, document: Message) -> bool:
        """Granite's templates print only the key `text`, and a client may have put its text under another key."""
        longest = max(document, key=lambda key: len(str(document[key])), default=_ANY_KEY)
        return not self.document_keys.isdisjoint((longest, _ANY_KEY))


def find_fit(calls: type[CallParser], content_format: ContentFormat, render: Renderer) -> Fit:
    form = find_form(calls, content_format, lambda messages, tools: render(messages, TemplateOptions(tools=tools)))
    # Some templates print tools or documents only with a system message, or only without one.
    chats = [form.messages(turns) for turns in (marked("user"), marked("system", "user"))]
    # The tool_use template of a model that has several may fail without tools.
    needs_tools = not render(chats[0], TemplateOptions())
    plain, with_tool = TemplateOptions(tools=[TOOL] if needs_tools else []), TemplateOptions(tools=[TOOL])
    chats = [messages for messages in chats if render(messages, plain)]

    def prints(text: str, options: TemplateOptions) -> bool:
        return all(text in render(messages, options) for messages in chats)

    hides_tools = not needs_tools and not prints(TOOL_NAME, with_tool)
    describes_tools = prints(TOOL_DESCRIPTION, with_tool)
    document = {key: f"{MARK}_{key}" for key in ("doc_id", "title", "text", "content", _ANY_KEY)}
    with_document = TemplateOptions(tools=plain.tools, documents=[document])
    keys = frozenset(key for key, mark in document.items() if prints(mark, with_document))

    def printed_with_tool(turns: list[Turn]) -> str:
        prompt = render(form.messages(turns), with_tool)
        return "" if describes_tools and TOOL_DESCRIPTION not in prompt else prompt

    return Fit(
        form=form,
        order=find_order(lambda turns: render(form.messages(turns), plain)),
        order_with_tools=find_order(printed_with_tool),
        knows_developer=_knows_developer(form, lambda messages: render(messages, plain)),
        hides_tools=hides_tools,
        document_keys=keys,
    )


def _knows_developer(form: MessageForm, render: Callable[[list[Message]], str]) -> bool:
    """Whether the template treats `developer` specially. Many print any role, even one their model has never seen."""
    instruction, ask = form.messages([Turn("developer", MARK), Turn("user", "?")])
    known, unknown = (render([instruction | {"role": role}, ask]).lower() for role in ("developer", "stranger"))
    return MARK.lower() in known and known != unknown.replace("stranger", "developer")


def _with_instruction(turns: list[Turn], text: str) -> list[Turn]:
    """Appends `text` to the leading system and developer messages."""
    first = list(takewhile(lambda turn: turn.role in INSTRUCTIONS, turns))
    return [*first[:-1], joined([*first[-1:], Turn("system", text)]), *turns[len(first) :]]
