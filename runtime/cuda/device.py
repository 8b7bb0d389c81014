"""The GPU path behind the `Device` protocol. Never run on a GPU."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from rankguard.kernels.cuda.backend import CudaBackend
from rankguard.kernels.cuda.matrices import CudaPacking
from rankguard.kernels.cuda.progress import Ticker
from rankguard.kernels.cuda.target import INTERPRETED
from rankguard.kernels.ops import PROGRESS_FIELDS, Backend, Collectives, Model, Packing
from rankguard.rpc.messages import Launch
from rankguard.runtime.cuda.cache_size import Profile, blocks_that_fit
from rankguard.runtime.cuda.card import open_card
from rankguard.runtime.cuda.graphs import GraphedForward, compile_everything
from rankguard.runtime.device import Forward, Region
from rankguard.runtime.distributed import Communicator


class CudaDevice:
    def __init__(self, launch: Launch, rendezvous: int | None) -> None:
        self._launch = launch
        self._rendezvous = rendezvous
        self._card = open_card(launch.device_id)
        self._opened = self._card.report()
        self.torch_device, self.has_fp8 = self._card.device, self._opened.has_fp8
        self.packing: Packing = CudaPacking(launch.deployment.dtype)
        published = self._card.pinned(torch.zeros(PROGRESS_FIELDS, dtype=torch.int64))
        self.progress = published.numpy()
        self._ticker = Ticker(published, self.torch_device, len(launch.deployment.shards))
        self.tally, self.map_region, self.download = self._ticker.tally, self._card.map_region, self._card.download

    def connect(self) -> Collectives[Tensor]:
        backend, ticking = self._card.prepare_backend(self._launch), self._ticker.ticking
        self._communicator = Communicator(self._launch, self._rendezvous, backend, self.torch_device, ticking)
        self._free_when_connected = self._free_bytes()
        return self._communicator

    def create_region(self, size: int) -> Region:
        if not self._launch.lasting_memory:
            return Region(torch.empty(size, dtype=torch.uint8, device=self.torch_device), None)
        return self._card.create_region(size)

    def seal_region(self, region: Region) -> None:
        self._card.synchronize()
        if region.descriptor is not None:
            self._card.seal_region(region)

    def backend(self, model: Model, cache: Tensor) -> Backend:
        return CudaBackend(self._launch.deployment, self._launch.rank, model, cache)

    def fit_blocks(self, run_largest_step: Callable[[], None]) -> int:
        self._card.release_spare_memory()
        if not INTERPRETED:  # It would take minutes, and measure nothing.
            run_largest_step()
        opened = self._opened
        profile = Profile(opened.total_bytes, opened.free_bytes, self._free_when_connected, self._free_bytes())
        return self._communicator.least(blocks_that_fit(self._launch, profile))

    def accelerate(self, forward: Forward, block_tables: Tensor) -> Forward:
        deployment = self._launch.deployment
        if not INTERPRETED:  # The interpreter compiles nothing.
            compile_everything(deployment, forward, block_tables)
        if not deployment.enforce_eager:
            forward = GraphedForward(deployment, forward, block_tables, self._card.capture)
        self.tally()
        self._card.synchronize()
        self._card.release_spare_memory()
        return forward

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        return self._card.pinned(torch.from_numpy(np.asarray(values, dtype))).to(self.torch_device, non_blocking=True)

    def _free_bytes(self) -> int:
        """Once every rank has come this far, since some may share the card."""
        self._communicator.least(0)
        return self._card.report().free_bytes
