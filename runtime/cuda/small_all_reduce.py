"""torch's symmetric-memory all-reduce, for messages too small for NCCL to be quick. Never run across real cards.

These kernels wait for their peers with no timeout and no trap, so a waiting rank does not die first.
"""

import os
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor, distributed

from rankguard.runtime.distributed import Communicator
from rankguard.spec.deployment import Deployment
from rankguard.spec.kernel_choices import SmallAllReduce

Method = Callable[[Tensor], None]  # Sums in place.

_ALIGNMENT_BYTES = 16
_TWO_SHOT_RANKS = (2, 4, 8)
_OPERATIONS = ("one_shot_all_reduce_copy_out", "two_shot_all_reduce_out")


def why_unavailable(deployment: Deployment, communicator: Communicator, device: torch.device) -> str | None:
    """Why this group cannot use symmetric memory, or None. Every rank gives the same answer."""
    if device.type != "cuda":
        return "it needs real cards"
    if not find_spec("torch.distributed._symmetric_memory") or not all(
        hasattr(torch.ops.symm_mem, name) for name in _OPERATIONS
    ):
        return f"torch {torch.__version__} lacks it"
    if deployment.dtype == "float16":
        return "torch has none for float16"
    if deployment.shape.hidden * getattr(torch, deployment.dtype).itemsize % _ALIGNMENT_BYTES:
        return f"a token's activations are no multiple of {_ALIGNMENT_BYTES} bytes"
    peers = set(communicator.gather(device.index)) - {device.index}
    if not communicator.min_over_ranks(int(all(torch.cuda.can_device_access_peer(device, peer) for peer in peers))):
        return "the cards cannot reach each other's memory"
    return None


class SymmetricBuffer:
    """Room for `tokens` rows that every rank can read. All ranks build theirs together."""

    def __init__(self, deployment: Deployment, device: torch.device, tokens: int) -> None:
        from torch.distributed import _symmetric_memory

        # Neither method needs multicast, which would take one of the switch's few multicast groups.
        os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"
        assert distributed.group.WORLD
        self._group = distributed.group.WORLD.group_name
        dtype = getattr(torch, deployment.dtype)
        self.rows = _symmetric_memory.empty(tokens, deployment.shape.hidden, dtype=dtype, device=device)
        _symmetric_memory.rendezvous(self.rows, self._group)
        self.has_two_shot = len(deployment.shards) in _TWO_SHOT_RANKS

    def one_shot(self, partial: Tensor) -> None:
        """Every rank reads all the parts, and adds them in the order of the ranks."""
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(self.rows[: len(partial)], partial, "sum", self._group, partial)

    def two_shot(self, partial: Tensor) -> None:
        """Every rank adds one slice, and then reads the others' sums."""
        torch.ops.symm_mem.two_shot_all_reduce_out(
            self.rows[: len(partial)].copy_(partial), "sum", self._group, partial
        )

    def method_for(self, choice: SmallAllReduce, partial: Tensor) -> Method | None:
        """Returns None for NCCL. Only the shape and the type decide, so all ranks choose alike."""
        if not 0 < len(partial) <= choice.tokens or (partial.dtype, partial.shape[1:]) != self._row_type:
            return None
        return self.one_shot if len(partial) <= choice.one_shot_tokens else self.two_shot

    @property
    def _row_type(self) -> tuple[torch.dtype, torch.Size]:
        return self.rows.dtype, self.rows.shape[1:]
