"""The texts that tell a model about things for which its template has no place."""

from typing import Any

from msgspec.structs import replace

from rankguard.api.query import Turn
from rankguard.api.text.parsers.calls import CallParser, dumps

NO_RESULT = "[This call has no result.]"


def list_tools(tools: list[dict[str, Any]], calls: type[CallParser]) -> str:
    """Uses the layout from DeepSeek V3.1's model card, with an example call in the parser's format."""
    functions = [function for tool in tools if isinstance(function := tool.get("function"), dict)]
    sections = (
        f"### {each.get('name')}\nDescription: {each.get('description') or ''}\n\n"
        f"Parameters: {dumps(each.get('parameters') or {})}"
        for each in functions
    )
    example = calls.write([("tool_name", {"parameter_name": "value"})])
    rules = "The arguments must be JSON that fits the tool's parameters. Several calls may stand in a row."
    ending = f"IMPORTANT: To call a tool, write exactly this form:\n{example}\n\n{rules}"
    return "\n\n".join(["## Tools\nYou can call these tools:", *sections, ending])


def list_documents(documents: list[dict[str, Any]]) -> str:
    sections = ["## Documents\nYou can use these documents:"]
    for number, document in enumerate(documents, 1):
        lines = (f"{key}: {value if isinstance(value, str) else dumps(value)}" for key, value in document.items())
        sections.append("\n".join([f"### Document {number}", *lines]))
    return "\n\n".join(sections)


def as_document(facts: dict[str, str | None], text: str) -> str:
    lines = (f"{key}: {value}" for key, value in facts.items() if value)
    return "\n".join(["<document>", *lines, text, "</document>"])


def with_examples(description: str | None, examples: list[dict[str, Any]]) -> str | None:
    lines = [f"Example of its arguments: {dumps(example)}" for example in examples]
    return "\n".join(filter(None, [description, *lines])) if lines else description


def unseen(kind: str) -> str:
    """Replaces a non-text part of a tool's result. An error would recur in every later turn, through the history."""
    return f"[The tool gave a part of the type `{kind}`. You cannot see it: you read only text.]"


def as_error(result: str) -> str:
    return f"Error: {result or 'the tool failed.'}"


def as_late_result(name: str, result: str) -> str:
    """Cuts a long name, since one call may have any number of results that each repeat it."""
    return f"[This is the result of an earlier call of `{name[:64]}`.]\n{result}"


def as_users_text(turn: Turn) -> str:
    return f"<tool_response>\n{turn.text}\n</tool_response>" if turn.role == "tool" else turn.text


def joined(run: list[Turn]) -> Turn:
    if len(run) == 1:
        return run[0]
    text = "\n\n".join(turn.text for turn in run if turn.text)
    reasoning = "\n\n".join(turn.reasoning for turn in run if turn.reasoning) or None
    return replace(run[0], text=text, reasoning=reasoning, calls=[call for turn in run for call in turn.calls])
