"""Tells apart two versions of the code that lays out the weights and the KV cache."""

from hashlib import sha256
from pathlib import Path

from rankguard.spec.errors import SetupError


class OutdatedError(SetupError):
    def __init__(self) -> None:
        super().__init__("rankguard's files have changed since this server started; restart it")


def layout_version() -> str:
    """A hash of that code, since ranks of one version would silently misread another version's memory."""
    package, digest = Path(__file__).parents[1], sha256()
    for folder in ("kernels", "rpc", "runtime", "spec"):
        for source in sorted((package / folder).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
