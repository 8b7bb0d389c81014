"""<think>reasoning</think>answer, where the reasoning is optional."""

from rankguard.api.text.parsers.reasoning import ReasoningParser


class Reasoning(ReasoningParser):
    MARKERS = ("<think>", "</think>")
    START = "undecided"
