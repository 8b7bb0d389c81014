"""The host's cores as a rank's device."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankguard.kernels.cpu.backend import CpuKernels, CpuPacking
from rankguard.kernels.cpu.collectives import SharedMemoryCollectives
from rankguard.kernels.cpu.cores import allowed_cores, cores_of
from rankguard.kernels.ops import PROGRESS_FIELDS, Collectives, Kernels, Packing, Weights
from rankguard.rpc.messages import Launch
from rankguard.runtime.cpu import memory
from rankguard.runtime.device import Download, Forward, Region


@dataclass
class _Arrived:
    arrays: list[NDArray[Any]]

    def done(self) -> bool:
        return True

    def wait(self) -> list[NDArray[Any]]:
        return self.arrays


class CpuDevice:
    def __init__(self, launch: Launch, rendezvous: int | None) -> None:
        self.torch_device = torch.device("cpu")
        self.packing: Packing = CpuPacking(launch.deployment.dtype)
        self.progress = np.zeros(PROGRESS_FIELDS, np.int64)
        self._launch = launch
        self._rendezvous = rendezvous
        self._cores = cores_of(launch.local_rank, launch.local_ranks)
        self._shared_memory: SharedMemoryCollectives | None = None

    def connect(self) -> Collectives[NDArray[np.float32]]:
        launch = self._launch
        if launch.rendezvous_address:
            from rankguard.runtime.distributed import GlooCollectives

            return GlooCollectives(launch, self._rendezvous, self.progress)
        assert self._rendezvous is not None
        self._shared_memory = SharedMemoryCollectives(
            launch.deployment, launch.rank, self._rendezvous, self.progress, launch.local_ranks > len(allowed_cores())
        )
        return self._shared_memory

    def create_region(self, size: int) -> Region:
        return memory.create_host_region(size)

    def seal_region(self, region: Region) -> None:
        memory.seal_host_region(region)

    def map_region(self, descriptor: int, size: int, *, writable: bool) -> Region:
        return memory.map_host_region(descriptor, size, writable=writable)

    def kernels(self, weights: Weights, cache: Tensor) -> Kernels[NDArray[np.float32]]:
        launch = self._launch
        # Ranks that wake each other tend to end up on one core. Under a quota the cores are a count and not a place.
        if 1 < launch.local_ranks <= len(allowed_cores()) == len(os.sched_getaffinity(0)):
            os.sched_setaffinity(0, self._cores)
        self._kernels = CpuKernels(launch.deployment, launch.rank, weights, cache, self._cores)
        return self._kernels

    def fit_blocks(self, run_largest_step: Callable[[], None]) -> int:
        return self._launch.deployment.num_blocks

    def accelerate(self, forward: Forward, block_tables: Tensor) -> Forward:
        return self._kernels.fuse(self._shared_memory) if self._shared_memory else forward

    def upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensors: list[Tensor]) -> Download:
        return _Arrived([tensor.numpy() for tensor in tensors])
