"""Agents send a turn in pieces: an item or a block for its reasoning, for each text and for each call."""

from collections.abc import Iterable

from msgspec.structs import replace

from rankguard.api.query import Turn
from rankguard.api.text.fit.roles import INSTRUCTIONS
from rankguard.api.text.fit.texts import joined
from rankguard.api.work import stop_if_abandoned


def turns_of(items: Iterable[Turn]) -> list[Turn]:
    """Joins adjacent items of one role into one turn, and likewise the leading system and developer messages."""
    runs: list[list[Turn]] = []
    for item in items:
        stop_if_abandoned()
        before = runs[-1][0].role if runs else None
        leads = item.role in INSTRUCTIONS and (len(runs), before) in ((0, None), (1, "system"))
        role = "system" if leads else item.role
        if role == before != "tool":
            runs[-1].append(item)
        else:
            runs.append([replace(item, role=role)])
    return [joined(run) for run in runs]
