"""No constrained answer ends with `stop` before it has been validated, since a grammar cannot enforce every keyword."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from msgspec import structs

from rankguard.api.errors import BadField
from rankguard.api.events import Arguments, CallStart, Event, Text
from rankguard.api.generation.backend import Backend, Model
from rankguard.api.generation.choice import Choice
from rankguard.api.generation.params import Prompt
from rankguard.api.structured.free_text import validate_inputs
from rankguard.api.structured.schemas import Value, validate
from rankguard.api.work import stop_if_abandoned

_BYTES_PER_TOKEN = 16  # Reading a token takes about as long as tokenizing this much.


async def validate_answer(choice: Choice, backend: Backend) -> None:
    """Raises if the answer breaks its schema. Call this before a finished choice's last read."""
    schemas, tools = choice.params.schemas, choice.params.query.tools
    grammars = choice.params.query.input_grammars
    if not (schemas or grammars) or choice.finish_reason != "stop":
        return
    job = partial(_text_and_calls, choice, choice.model)
    text, calls = await backend.workers.run(job, _BYTES_PER_TOKEN * choice.tokens_generated)
    values = [
        Value("tools", f"the model's call of `{name}`", schemas.calls[name], arguments)
        for name, arguments in calls
        if schemas and name in schemas.calls
    ]
    if schemas and schemas.content and (text or not calls):
        values.append(Value(schemas.field, "the model's answer", schemas.content, text))
    try:
        if tools and tools.mode != "auto" and not calls:
            raise BadField("tool_choice", "a stop string or token ended the answer before its call")
        await validate(values)
        await validate_inputs(calls, grammars)
    except BadField as error:
        choice.finish_reason, choice.error = "error", error
        raise


def _text_and_calls(choice: Choice, model: Model) -> tuple[str, list[tuple[str, str]]]:
    """Reads the tokens again, so that a stream need not keep what it has sent."""
    query = replace(choice.params.query, skip_special_tokens=True, logprobs=None, detailed=False)
    again = Choice(structs.replace(choice.params, query=query, prompt=Prompt([], 0), budget=None), model, None)
    for token in choice.tokens_between(0, choice.tokens_generated):
        stop_if_abandoned()
        again.restore_token(token)
    again.finish_reason = "stop"
    return _joined(again.read(again.tokens_generated, True))


def _joined(events: list[Event]) -> tuple[str, list[tuple[str, str]]]:
    arguments = defaultdict(list)
    for event in events:
        if isinstance(event, Arguments):
            arguments[event.index].append(event.text)
    calls = [(event.name, "".join(arguments[event.index])) for event in events if isinstance(event, CallStart)]
    return "".join(event.text for event in events if isinstance(event, Text)), calls
