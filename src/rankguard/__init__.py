"""An OpenAI-compatible, tensor-parallel LLM server whose streams outlive its ranks."""

__all__ = ["__version__"]
__version__ = "0.1.0"
