"""All that differs between a CPU rank and a GPU rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rankguard.kernels.ops import Activations, Batch, Collectives, Kernels, Packing, Weights

Forward = Callable[[Batch], Tensor]


class CommunicatorError(Exception):
    """A collective failed, most likely because of another rank."""


@dataclass(frozen=True)
class Region:
    """Memory that lives for as long as any process holds its descriptor."""

    data: Tensor  # uint8, aligned to a page.
    descriptor: int | None  # None where the device's memory cannot outlive a rank.


class Download(Protocol):
    def done(self) -> bool: ...

    def wait(self) -> list[NDArray[Any]]: ...


class Device(Protocol[Activations]):
    """Built in the rank, from (launch, rendezvous descriptor or None). The constructor touches the device first."""

    torch_device: torch.device
    packing: Packing
    progress: NDArray[np.int64]  # Readable from any thread without a call to the device.

    def connect(self) -> Collectives[Activations]:
        """Joins the group. Called once."""

    def create_region(self, size: int) -> Region: ...

    def seal_region(self, region: Region) -> None:
        """Waits for writes to a created region, then makes this process's mapping read-only."""

    def map_region(self, descriptor: int, size: int, *, writable: bool) -> Region: ...

    def kernels(self, weights: Weights, cache: Tensor) -> Kernels[Activations]:
        """The cache holds a whole number of blocks, and its size says how many."""

    def fit_blocks(self, run_largest_step: Callable[[], None]) -> int:
        """How many blocks the cache gets, the same on every rank and at most the deployment's."""

    def accelerate(self, forward: Forward, block_tables: Tensor) -> Forward:
        """`forward` as fast as it gets, with every kernel compiled. It may run passes on the scratch row."""

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Does not wait for the device. The caller leaves `array` alone afterwards."""

    def download(self, tensors: list[Tensor]) -> Download:
        """Queues a copy to the host behind the work launched so far."""
