"""An OpenAI-compatible, tensor-parallel LLM server whose streams outlive its ranks."""

from pathlib import Path

__all__ = ["__version__"]
__version__ = "0.1.0"

# An editable install from a zip, or from a clone without symbolic links, finds the folders at the top of the repo.
if not Path(__file__).with_name("spec").is_dir():
    __path__.append(str(Path(__file__).parents[2]))
