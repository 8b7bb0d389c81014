"""All that differs between a CPU rank and a GPU rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from rankguard.kernels.ops import Backend, Collectives, Model, Packing
from rankguard.runtime.step.stages import Compute, Stages
from rankguard.spec.deployment import Deployment
from rankguard.spec.kernel_choices import SmallAllReduce


class CommunicatorError(Exception):
    """A collective failed, most likely because of another rank."""


class DeviceError(Exception):
    """The rank cannot use its device at all."""


@dataclass(frozen=True)
class Region:
    """Memory that lives for as long as any process holds its descriptor."""

    data: Tensor  # uint8, aligned to a page.
    descriptor: int | None  # None where the device's memory cannot outlive a rank.


@dataclass(frozen=True)
class Download:
    """Copies on their way to the host. With no event, they have already arrived."""

    copies: list[Tensor]
    event: torch.cuda.Event | None = None

    def done(self) -> bool:
        return self.event is None or self.event.query()  # type: ignore[no-untyped-call]

    def wait(self) -> list[NDArray[Any]]:
        if self.event is not None:
            self.event.synchronize()
        return [copy.numpy() for copy in self.copies]


class Device(Protocol):
    """A rank builds its device from (launch, rendezvous descriptor or None), and first touches the hardware then."""

    torch_device: torch.device
    packing: Packing
    has_fp8: bool
    threads: int  # That share the rank's work on the host.
    progress: NDArray[np.int64]  # Readable from any thread without a call to the device.
    small_all_reduce: SmallAllReduce | None  # What `connect` chose, if the launch left the choice open.

    @property
    def platform(self) -> str:
        """Names all that may change the bits of a result, besides the deployment."""

    def connect(self, announce: Callable[[str], None] = ...) -> Collectives[Tensor]:
        """Joins the group, and announces parts as `accelerate` does. Called once."""

    def step_counters(self) -> Tensor:
        """The progress counters as of the end of the queued work. Download them once after each step."""

    def create_region(self, size: int) -> Region: ...

    def seal_region(self, region: Region) -> None:
        """Waits for writes to a created region, then makes this process's mapping read-only."""

    def map_region(self, descriptor: int, size: int, *, writable: bool) -> Region: ...

    def backend(self, model: Model, cache: Tensor, deployment: Deployment | None = None) -> Backend:
        """`cache` holds the deployment's states, by default the launch's, and then as many blocks as fit."""

    def fit_blocks(self, run_largest_step: Callable[[], None], kept_bytes: int) -> int:
        """How many blocks the cache gets, the same on every rank and at most the deployment's.

        `kept_bytes` are the rank's weights, if they were on the device before the rank opened it.
        """

    def accelerate(self, stages: Stages, announce: Callable[[str], None]) -> Compute:
        """Compiles every kernel, captures any graphs, and returns the fastest way to run `stages`.

        This may run passes on the scratch row. Before trying a part that the server could do without, it announces the
        part's name, so that a crash is blamed on that part. At the end it announces an empty name.
        """

    def has_faulted(self) -> bool:
        """Whether the device has met an error that may have corrupted memory. Does not wait for the device."""

    def upload(self, values: ArrayLike, dtype: DTypeLike = np.int64) -> Tensor:
        """Does not wait for the device, so the caller must not change the array afterwards."""

    def download(self, tensors: list[Tensor]) -> Download:
        """Queues a copy to the host behind the work launched so far."""
