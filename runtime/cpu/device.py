"""The host's cores as a rank's device."""

import os
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from rankguard.kernels.cpu.backend import CpuBackend
from rankguard.kernels.cpu.bfloat16 import native_bfloat16
from rankguard.kernels.cpu.collectives import SharedMemoryCollectives
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.kernels.cpu.target import TARGET
from rankguard.kernels.ops import FIRST_BAD_TICK, PROGRESS_FIELDS, Backend, Collectives, Model, Packing
from rankguard.rpc.messages import Launch
from rankguard.runtime.cpu.cores import allowed_cores, cores_of
from rankguard.runtime.cpu.memory import HostMemory
from rankguard.runtime.device import Download
from rankguard.runtime.distributed import GlooCollectives
from rankguard.runtime.step.stages import Compute, Stages
from rankguard.spec.deployment import Deployment
from rankguard.spec.kernel_choices import SmallAllReduce


class CpuDevice(HostMemory):
    has_fp8 = False
    small_all_reduce: SmallAllReduce | None = None

    def __init__(self, launch: Launch, rendezvous: int | None) -> None:
        self.torch_device = torch.device("cpu")
        self.packing: Packing = CpuPacking(launch.deployment.dtype)
        self.progress = np.zeros(PROGRESS_FIELDS, np.int64)
        self._launch = launch
        self._rendezvous = rendezvous
        self._cores = cores_of(launch.local_rank, launch.local_ranks)
        self.threads = len(self._cores)

    @property
    def platform(self) -> str:
        is_paired = self._launch.deployment.dtype == "bfloat16" and native_bfloat16() is not None
        return repr((TARGET, is_paired, torch.__version__))

    def connect(self, announce: Callable[[str], None] = lambda part: None) -> Collectives[Tensor]:
        launch = self._launch
        if launch.rendezvous_address:
            return GlooCollectives(launch, self._rendezvous, self.progress)
        assert self._rendezvous is not None
        crowded = launch.local_ranks > len(allowed_cores())
        return SharedMemoryCollectives(launch.deployment, launch.rank, self._rendezvous, self.progress, crowded)

    def step_counters(self) -> Tensor:
        counters = self.progress.copy()
        self.progress[FIRST_BAD_TICK] = 0
        return torch.from_numpy(counters)

    def backend(self, model: Model, cache: Tensor, deployment: Deployment | None = None) -> Backend:
        launch = self._launch
        # Pin each rank, as ranks that wake each other tend to end up on one core. A cgroup quota limits only how many
        # cores are used and not which, so under one nothing is pinned.
        if 1 < launch.local_ranks <= len(allowed_cores()) == len(os.sched_getaffinity(0)):
            os.sched_setaffinity(0, self._cores)
        return CpuBackend(deployment or launch.deployment, launch.rank, model, cache, self.threads)

    def fit_blocks(self, run_largest_step: Callable[[], None], kept_bytes: int) -> int:
        return self._launch.deployment.num_blocks

    def accelerate(self, stages: Stages, announce: Callable[[str], None]) -> Compute:
        return stages.eager

    def has_faulted(self) -> bool:
        return False

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype))

    def download(self, tensors: list[Tensor]) -> Download:
        return Download(tensors)
