"""All-reduce and the gathering of logits among the ranks of one host."""

import ctypes
import mmap
import os

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.library import library
from rankguard.kernels.cpu.structs import address_of
from rankguard.kernels.cpu.threads import SPIN_NS
from rankguard.spec.deployment import Deployment


class SharedMemoryCollectives:
    """`descriptor` is an empty memfd that the group shares.

    A `crowded` rank shares its core with a peer, so it sleeps at once and never spins. A rank whose peer never comes
    sleeps until it is killed.
    """

    def __init__(
        self, deployment: Deployment, rank: int, descriptor: int, progress: NDArray[np.int64], crowded: bool
    ) -> None:
        shape, shards = deployment.shape, deployment.shards
        largest = max(
            deployment.max_step_tokens * shape.hidden, deployment.max_logit_rows * max(s.vocab.size for s in shards)
        )
        self._buffer_size = _whole_pages(4 * largest) // 4
        signal_bytes = _whole_pages(len(shards) * ctypes.sizeof(structs.Signal))
        size = signal_bytes + 2 * len(shards) * 4 * self._buffer_size
        os.ftruncate(descriptor, size)
        self._shared = np.frombuffer(mmap.mmap(descriptor, size), np.uint8)
        self._progress, self._alone = progress, len(shards) == 1
        self._vocab_starts = np.array([*(shard.vocab.start for shard in shards), shape.vocab], np.int64)
        self._logits = torch.empty(deployment.max_logit_rows, shape.vocab)
        self._exchange = structs.Exchange(
            rank=rank,
            ranks=len(shards),
            spin_ns=0 if crowded else SPIN_NS,
            progress=address_of(progress),
            arrivals=address_of(self._shared),
            buffers=address_of(self._shared) + signal_bytes,
            buffer_size=self._buffer_size,
            vocab_starts=address_of(self._vocab_starts),
        )
        self.address = ctypes.addressof(self._exchange)
        self._all_reduce = library().function("all_reduce", 4)
        self._gather = library().function("gather_columns", 5)

    def all_reduce(self, partial: Tensor) -> Tensor:
        self._all_reduce(self.address, self._address_of(partial), *partial.shape)
        return partial

    def gather_logits(self, partial: Tensor) -> Tensor:
        whole = partial if self._alone else self._logits.narrow(0, 0, partial.shape[0])
        self._gather(self.address, self._address_of(partial), *partial.shape, whole.data_ptr())
        return whole

    def _address_of(self, partial: Tensor) -> int:
        if partial.numel() > self._buffer_size or partial.dtype != torch.float32 or not partial.is_contiguous():
            raise ValueError(f"{partial.dtype} {partial.shape} is not contiguous float32 within the largest step")
        return partial.data_ptr()


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
