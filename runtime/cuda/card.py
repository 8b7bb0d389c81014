"""Everything that needs a real GPU, which has never run on one, and its stand-in under Triton's interpreter."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from rankguard.kernels.cuda.target import INTERPRETED
from rankguard.rpc.messages import Launch
from rankguard.runtime.cpu.memory import HostMemory
from rankguard.runtime.cuda import nccl, virtual_memory
from rankguard.runtime.device import Download, Region
from rankguard.spec.deployment import DeviceReport

T = TypeVar("T")

_OLDEST_CAPABILITY, _FP8_CAPABILITY = (8, 0), (8, 9)
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")


class Card:
    def __init__(self, device_id: int) -> None:
        if device_id >= (count := torch.cuda.device_count()):
            raise RuntimeError(f"there is no CUDA device {device_id}: torch {torch.__version__} sees {count}")
        self.device = torch.device("cuda", device_id)
        self.has_failed_capture = False
        torch.cuda.set_device(self.device)
        torch.cuda.synchronize()  # Makes the context, which the driver's own calls need.
        if (capability := torch.cuda.get_device_capability()) < _OLDEST_CAPABILITY:
            raise RuntimeError("CUDA device {} is sm_{}{}, older than sm_80".format(device_id, *capability))

    def report(self) -> DeviceReport:
        """Under MPS this sets `memory_problem`, so that survey.py skips its kill, which would harm other clients."""
        free, total = torch.cuda.mem_get_info()
        return DeviceReport(
            kind="cuda",
            name=torch.cuda.get_device_name(),
            total_bytes=total,
            free_bytes=free,
            has_fp8=torch.cuda.get_device_capability() >= _FP8_CAPABILITY,
            driver=f"{virtual_memory.cuda_version()} {_DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else ''}",
            uuid=str(torch.cuda.get_device_properties(self.device).uuid),
            memory_problem="the card is under MPS" if virtual_memory.under_mps(self.device) else None,
        )

    def prepare_backend(self, launch: Launch) -> str:
        nccl.configure(launch)
        return "nccl"

    def create_region(self, size: int) -> Region:
        return virtual_memory.create(self.device, size)

    def seal_region(self, region: Region) -> None:
        virtual_memory.set_access(self.device, region.data.data_ptr(), len(region.data), writable=False)

    def map_region(self, descriptor: int, size: int, *, writable: bool) -> Region:
        return virtual_memory.attach(self.device, descriptor, size, writable=writable)

    def pinned(self, tensor: Tensor) -> Tensor:
        """A host copy that kernels can address. torch reuses its memory only once copies queued on it are over."""
        return tensor.pin_memory()

    def download(self, tensors: list[Tensor]) -> Download:
        copies = [torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t, non_blocking=True) for t in tensors]
        return Download(copies, torch.cuda.current_stream().record_event())

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release_spare_memory(self) -> None:
        torch.cuda.empty_cache()

    def has_faulted(self) -> bool:
        """After a kernel's fault, every later call fails with the same error."""
        try:
            torch.cuda.current_stream(self.device).query()
        except RuntimeError:
            return True
        return False

    def capture(self, work: Callable[[], T], rehearsal: Callable[[], object]) -> Callable[[], T]:
        """Captures `work` in a CUDA graph after running `rehearsal` to warm up, and returns what replays it.

        Graphs share one memory pool. That is safe: they run one at a time, and each result is read before the next.
        """
        stream, pool = self._capturing
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            rehearsal()  # cuBLAS sets up a stream, and loads a shape's kernel, on first use.
        graph = torch.cuda.CUDAGraph()
        # The process group's thread polls events meanwhile, which the default mode would take for an error.
        self.has_failed_capture = True
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = work()
        self.has_failed_capture = False

        def replay() -> T:
            graph.replay()
            return result

        return replay

    @cached_property
    def _capturing(self) -> tuple[torch.cuda.Stream, Any]:
        return torch.cuda.Stream(), torch.cuda.graph_pool_handle()  # type: ignore[no-untyped-call]


class InterpretedCard(HostMemory):
    """Stands in for a GPU with host memory, a memfd for lasting memory, Gloo for NCCL, and a rerun for a replay."""

    device = torch.device("cpu")
    has_failed_capture = False

    def report(self) -> DeviceReport:
        size = 32 * 2**30  # Only the pages that are written take memory.
        return DeviceReport(kind="cuda", name="Triton's interpreter", total_bytes=size, free_bytes=size, has_fp8=True)

    def prepare_backend(self, launch: Launch) -> str:
        return "gloo"

    def pinned(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def download(self, tensors: list[Tensor]) -> Download:
        return Download([tensor.clone() for tensor in tensors])

    def synchronize(self) -> None:
        """Interpreted kernels are over when they return."""

    def release_spare_memory(self) -> None:
        """The host's allocator keeps none worth releasing."""

    def has_faulted(self) -> bool:
        return False

    def capture(self, work: Callable[[], T], rehearsal: Callable[[], object]) -> Callable[[], T]:
        return work


AnyCard = Card | InterpretedCard


def open_card(device_id: int) -> AnyCard:
    return InterpretedCard() if INTERPRETED else Card(device_id)
