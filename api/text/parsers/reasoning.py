"""Splitting a model's reasoning, which it writes between <think> and </think>, from its answer."""

from typing import Literal

from rankguard.api.text.detokenize import Scanner

OPEN, CLOSE = MARKERS = ("<think>", "</think>")

# How an answer begins: inside reasoning, with the choice of opening it, or past it.
Start = Literal["inside", "undecided", "past"]


def start_after(prompt: str, parser: str | None, continued: str = "") -> Start:
    """`continued` is the final message, if the answer continues it."""
    end = prompt.rstrip()
    if parser is None or end.endswith(CLOSE):
        return "past"
    if end.endswith(OPEN) or continued.rfind(OPEN) > continued.rfind(CLOSE):
        return "inside"
    if continued:
        return "past"
    return "inside" if parser == "deepseek_r1" else "undecided"


class ReasoningParser:
    def __init__(self, start: Start) -> None:
        self._inside = start == "inside"
        self._opening: str | None = None if start == "past" else ""  # The answer so far, while OPEN may yet come.
        self._close = Scanner([CLOSE])

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Returns the next reasoning, and the next content."""
        if self._opening is not None:
            text = self._opening + text
            word = text.lstrip()
            if word.startswith(OPEN):
                text, self._inside = word.removeprefix(OPEN), True
            elif OPEN.startswith(word) and not last:
                self._opening = text
                return "", ""
            self._opening = None
        if not self._inside:
            return "", text
        reasoning, closed, content = self._close.feed(text)
        self._inside = closed is None
        return reasoning + self._close.flush() if last else reasoning, content
