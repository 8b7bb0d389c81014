"""reasoning</think>answer, with or without <think> before it."""

from rankguard.api.text.parsers.reasoning import ReasoningParser


class Reasoning(ReasoningParser):
    MARKERS = ("<think>", "</think>")
    START = "inside"
