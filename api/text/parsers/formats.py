"""Finds a parser by its name in the settings: it is the class `Calls` or `Reasoning` in the file of that name."""

from importlib import import_module
from typing import Any, NamedTuple

from rankguard.api.text.parsers.calls import CallParser
from rankguard.api.text.parsers.reasoning import ReasoningParser
from rankguard.spec.settings.schema import Settings
from rankguard.spec.settings.values import SETTINGS


def _classes(setting: str, kind: str) -> dict[str, Any]:
    return {name: getattr(import_module(f"{__package__}.{name}"), kind) for name in SETTINGS[setting].choices}


CALL_PARSERS = _classes("tool_call_parser", "Calls")
REASONING_PARSERS = _classes("reasoning_parser", "Reasoning")


class Formats(NamedTuple):
    calls: type[CallParser]
    reasoning: type[ReasoningParser] | None

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.calls.MARKERS, *(self.reasoning.MARKERS if self.reasoning else ()))


def formats_of(settings: Settings) -> Formats:
    """Calls default to hermes, since a grammar can force calls on any model."""
    calls = CALL_PARSERS[settings.tool_call_parser or "hermes"]
    return Formats(calls, REASONING_PARSERS.get(settings.reasoning_parser or ""))
