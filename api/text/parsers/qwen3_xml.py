"""vLLM's other name for the format of Qwen3-Coder."""

from rankguard.api.text.parsers.qwen3_coder import Calls

__all__ = ["Calls"]
