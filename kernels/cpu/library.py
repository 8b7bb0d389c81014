"""The kernels' machine code: compiled once for a chip, kept on disk, and loaded without importing Numba."""

import ctypes
import fcntl
import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import llvmlite
from llvmlite import binding

from rankguard.kernels import ops, reference
from rankguard.kernels.cpu import target
from rankguard.spec.deployment import BLOCK_TOKENS

DIGEST_BYTES = hashlib.sha256().digest_size


class Library:
    def __init__(self, code: bytes) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target.TARGET.machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: Callable[[str], int] = cache(self._engine.get_function_address)

    def function(self, name: str, parameters: int) -> Callable[..., None]:
        """Calls release the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * parameters)(self.address(name))


@cache
def library() -> Library:
    return Library(cached(cache_folder() / f"cpu-{fingerprint()}.bin", _compile))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rankguard"  # noqa: PTH111


def fingerprint() -> str:
    """Of all that the machine code depends on."""
    here = Path(__file__).parent
    counters = ops.TICKS, ops.WAITED_NS, ops.FIRST_BAD_TICK
    noise = reference.MIX_FIRST, reference.MIX_SECOND, reference.KEY_OFFSET, reference.NOISE_BITS
    digest = hashlib.sha256(repr((target.TARGET, llvmlite.__version__, BLOCK_TOKENS, counters, noise)).encode())
    for source in (here / "structs.py", here / "target.py", *sorted(here.glob("native/*.py"))):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def cached(path: Path, build: Callable[[], bytes]) -> bytes:
    """Of several processes, one builds and the others wait. A damaged file or an unwritable folder costs a build."""
    if code := _read(path):
        return code
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        if code := _read(path):
            return code
        code = build()
        with suppress(OSError):
            path.write_bytes(hashlib.sha256(code).digest() + code)
        return code


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:DIGEST_BYTES], stored[DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def _compile() -> bytes:
    from rankguard.kernels.cpu.native.compiler import compile_kernels  # Numba is slow to import, and large.

    return compile_kernels()
