"""reasoning</think>answer, with or without <think> before it."""

from rankguard.api.text.parsers.deepseek_v31 import RESULTS_END
from rankguard.api.text.parsers.reasoning import ReasoningParser, ReasoningStart


class Reasoning(ReasoningParser):
    MARKERS = ("<think>", "</think>")
    START = "inside"

    @classmethod
    def start_after(cls, prompt: str, continued: str) -> ReasoningStart:
        """R1's templates go from a tool's result straight to the answer, and so may the model."""
        return "undecided" if prompt.rstrip().endswith(RESULTS_END) else super().start_after(prompt, continued)
