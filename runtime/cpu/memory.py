"""Host memory that outlives a rank: a memfd, which has no name to leave behind and does not count against /dev/shm."""

import ctypes
import mmap
import os

import torch

from rankguard.runtime.device import Region
from rankguard.spec.memory.memfd import memfd_create

HUGE_PAGE = 2 << 20
MAP_FIXED, MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mprotect.argtypes = _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class HostMemory:
    def create_region(self, size: int) -> Region:
        descriptor = memfd_create("rankguard")
        os.ftruncate(descriptor, size)
        return self.map_region(descriptor, size, writable=True)

    def seal_region(self, region: Region) -> None:
        _check(_libc.mprotect(region.data.data_ptr(), region.data.numel(), mmap.PROT_READ))
        _ask_for_huge_pages(region.data)

    def map_region(self, descriptor: int, size: int, *, writable: bool) -> Region:
        """The mapping lasts as long as the process."""
        reserved = _check(_libc.mmap(None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0))
        address = -(-reserved // HUGE_PAGE) * HUGE_PAGE
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        _check(_libc.mmap(address, size, protection, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0))
        data = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
        if not writable:
            _ask_for_huge_pages(data)
        return Region(data, descriptor)


def _ask_for_huge_pages(data: torch.Tensor) -> None:
    """Huge pages speed up reads and a killed rank's exit. Linux before 6.1 refuses them, which is harmless."""
    _libc.madvise(data.data_ptr(), data.numel() // HUGE_PAGE * HUGE_PAGE, MADV_COLLAPSE)


def _check(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
