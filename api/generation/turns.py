"""From the loose row of items that agents send, to turns that the model's chat template takes."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from rankguard.api.errors import BadField
from rankguard.api.query import Call, Conversation, Role, TemplateOptions, Turn
from rankguard.api.text.template import ChatTemplates
from rankguard.api.work import stop_if_abandoned

_EARLY, _LATE = "RANKGUARD_EARLY", "RANKGUARD_LATE"


def fit_turns(items: Iterable[Turn], templates: ChatTemplates) -> list[Turn]:
    """Neighbours of one role become one turn, as do the instructions at the start.

    Many templates take instructions only at the start, and some no user right after a tool. Such a text joins the turn
    before it. Moving it to the start would change the prompt's beginning, and lose the prefix cache.
    """
    runs: list[list[Turn]] = []
    for item in items:
        stop_if_abandoned()
        role, before = item.role, runs[-1][0].role if runs else None
        if role in ("system", "developer"):
            leads = before is None or (len(runs), before) == (1, "system")
            role = "system" if leads else role if _shows(templates, role) else "user"
        if role == before != "tool" or ((before, role) == ("tool", "user") and not _shows(templates, "user")):
            runs[-1].append(item)
        else:
            runs.append([replace(item, role=role)])
    return [_joined(run) for run in runs]


def _joined(run: list[Turn]) -> Turn:
    text = "\n\n".join(item.text for item in run if item.text)
    reasoning = "\n\n".join(item.reasoning for item in run if item.reasoning) or None
    return Turn(run[0].role, text, None, reasoning, [call for item in run for call in item.calls], run[0].call_id)


@cache
def _shows(templates: ChatTemplates, role: Role) -> bool:
    """Whether it prints a late turn of this role in its place. For a user, late is right after a tool."""
    turns = [Turn("user", _EARLY)]
    if role == "user":
        turns += Turn("assistant", "", calls=[Call("f", {}, "c")]), Turn("tool", "d", call_id="c")
    # Mistral's count turns, so they take a late system message and then refuse the answer behind it.
    turns += Turn(role, _LATE), Turn("assistant", "a"), Turn("user", "b")
    with suppress(BadField):
        text = templates.render(Conversation(turns, TemplateOptions()))
        return _LATE in text.partition(_EARLY)[2]
    return False
