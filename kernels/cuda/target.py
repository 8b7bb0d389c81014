"""What the kernels need to know about where they run."""

import os
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret

# Fused multiply-add, which Triton 3.9 warns will stop being its default.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")


class Tile(NamedTuple):
    """One way to launch a kernel. Each kernel uses the fields that it has a use for."""

    rows: int = 0
    columns: int = 0
    depth: int = 0
    warps: int = 4
    stages: int = 1
    programs: int = 0  # For each multiprocessor, where the work can be cut into any number of parts.

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def operand_type(dtype: torch.dtype) -> Any:
    """What `tl.dot` multiplies for activations of this type. The interpreter has no bfloat16 arithmetic."""
    if dtype == torch.bfloat16:
        return tl.float32 if INTERPRETED else tl.bfloat16
    return tl.float16 if dtype == torch.float16 else tl.float32


@cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 1


def power_of_two(size: int) -> int:
    """The smallest that is at least `size`."""
    return 1 << (size - 1).bit_length()


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)
