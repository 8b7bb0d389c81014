"""Tells apart two versions of the code that lays out the weights and the KV cache."""

from hashlib import sha256
from pathlib import Path


def layout_version() -> str:
    """Ranks of one version would read another's memory wrongly, and with no error."""
    package, digest = Path(__file__).parents[1], sha256()
    for folder in ("kernels", "runtime", "spec"):
        for source in sorted((package / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
