"""Splitting a model's reasoning, which it writes between two markers, from its answer."""

from typing import ClassVar, Literal

from rankguard.api.text.detokenize import Scanner
from rankguard.api.text.lark import Rules

# How an answer begins: inside reasoning, with the choice of opening it, or past it.
ReasoningStart = Literal["inside", "undecided", "past"]


class ReasoningParser:
    MARKERS: ClassVar[tuple[str, str]]  # The opening one, and the closing one.
    START: ClassVar[ReasoningStart]  # When the prompt does not tell.
    LEAD: ClassVar[str] = ""  # The grammar of what the model writes before it opens.

    def __init__(self, start: ReasoningStart) -> None:
        self._inside = start == "inside"
        self._opening: str | None = None if start == "past" else ""  # The answer so far, while it may yet open.
        self._close = Scanner(self.MARKERS[1:])

    @classmethod
    def start_after(cls, prompt: str, continued: str) -> ReasoningStart:
        """`continued` is the final message, if the answer continues it."""
        (opening, closing), end = cls.MARKERS, prompt.rstrip()
        if end.endswith(closing):
            return "past"
        if end.endswith(opening) or continued.rfind(opening) > continued.rfind(closing):
            return "inside"
        return "past" if continued else cls.START

    @classmethod
    def grammar(cls, rules: Rules, start: ReasoningStart) -> str:
        opening, rest = rules.marker(cls.MARKERS[0]), rules.text_until(cls.MARKERS[1])
        if start == "undecided":
            return f"({cls.LEAD} {opening} {rest})?"
        return f"{opening}? {rest}" if cls.MARKERS[0] in rules.added_ids else rest

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Returns the next reasoning, and the next content."""
        if self._opening is not None:
            text = self._opening + text
            word, marker = text.lstrip(), self.MARKERS[0]
            if word.startswith(marker):
                text, self._inside = word.removeprefix(marker), True
            elif marker.startswith(word) and not last:
                self._opening = text
                return "", ""
            self._opening = None
        if not self._inside:
            return "", text
        reasoning, closed, content = self._close.feed(text)
        self._inside = closed is None
        return reasoning + self._close.flush() if last else reasoning, content
