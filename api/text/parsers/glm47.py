"""vLLM's name for GLM's format without line breaks, which one parser reads with the other."""

from rankguard.api.text.parsers.glm45 import Calls

__all__ = ["Calls"]
