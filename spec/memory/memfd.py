"""Files in memory that have no name on disk."""

import ctypes
import os

MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str, flags: int = MFD_CLOEXEC) -> int:
    """Pythons that were built for an old glibc, such as conda-forge's, lack `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(name.encode(), flags)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
