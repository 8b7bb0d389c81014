"""Collectives through torch.distributed: what NCCL and Gloo share, and Gloo's for CPU ranks on several hosts."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from rankguard.kernels.ops import FIRST_BAD_TICK, TICKS, WAITED_NS
from rankguard.rpc.messages import Launch
from rankguard.runtime.device import CommunicatorError

# The deadlines are the supervisor's. A waiting rank that gave up first would take the blame.
PATIENCE = timedelta(days=7)


class Communicator:
    """The group's ranks, of which a process has one. A lone rank needs no rendezvous and no backend."""

    def __init__(self, launch: Launch, rendezvous: int | None, backend: str, device: torch.device) -> None:
        deployment = launch.deployment
        self.ranks = len(deployment.shards)
        self._device = device
        self._vocab_spans = [shard.vocab for shard in deployment.shards]
        # One buffer for all steps, so that no CUDA graph keeps an output of its own.
        self._logits = torch.empty(deployment.max_logit_rows, deployment.shape.vocab, device=device)
        if self.ranks > 1:
            _join(launch, rendezvous, backend, device)

    def add_up(self, partial: Tensor) -> None:
        if self.ranks > 1:
            with _blaming_the_communicator():
                distributed.all_reduce(partial)

    def gather_logits(self, partial: Tensor) -> Tensor:
        logits = self._logits[: len(partial)]
        if self.ranks == 1 or not len(partial):
            return logits.copy_(partial) if len(partial) else logits
        if missing := max(span.size for span in self._vocab_spans) - partial.shape[1]:
            partial = torch.nn.functional.pad(partial, (0, missing))
        parts = [torch.empty_like(partial) for _ in range(self.ranks)]
        with _blaming_the_communicator():
            distributed.all_gather(parts, partial)
        for span, part in zip(self._vocab_spans, parts, strict=True):
            logits[:, span.start : span.stop] = part[:, : span.size]
        return logits

    def least(self, value: int) -> int:
        """Waits for every rank, and for the device."""
        values = torch.tensor([value], device=self._device)
        if self.ranks > 1:
            with _blaming_the_communicator():
                distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)


class GlooCollectives:
    def __init__(self, launch: Launch, rendezvous: int | None, progress: NDArray[np.int64]) -> None:
        self._communicator = Communicator(launch, rendezvous, "gloo", torch.device("cpu"))
        self._progress = progress

    def all_reduce(self, partial: NDArray[np.float32]) -> NDArray[np.float32]:
        with self._ticking(partial):
            self._communicator.add_up(torch.from_numpy(partial))
        return partial

    def gather_logits(self, partial: NDArray[np.float32]) -> Tensor:
        with self._ticking(partial):
            return self._communicator.gather_logits(torch.from_numpy(partial).contiguous())

    def tally(self) -> Tensor:
        counters = torch.from_numpy(self._progress.copy())
        self._progress[FIRST_BAD_TICK] = 0
        return counters

    @contextmanager
    def _ticking(self, partial: NDArray[np.float32]) -> Iterator[None]:
        progress, entered = self._progress, time.monotonic_ns()
        progress[TICKS] += 1
        if not progress[FIRST_BAD_TICK] and not np.isfinite(partial[:, 0]).all():
            progress[FIRST_BAD_TICK] = progress[TICKS]
        yield
        progress[WAITED_NS] += time.monotonic_ns() - entered
        progress[TICKS] += 1


def interface_toward(address: tuple[str, int]) -> str:
    """The name of the network interface whose address this host would use to reach `address`."""
    family, kind, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Picks a route, and sends nothing.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, entries in interfaces if any(e.address.partition("%")[0] == own for e in entries))


def _join(launch: Launch, rendezvous: int | None, backend: str, device: torch.device) -> None:
    assert launch.rendezvous_address is not None
    ranks, hosting = len(launch.deployment.shards), launch.rank == 0
    # Left alone, both libraries pick an interface by the host's name, which may be public or unreachable.
    interface = interface_toward(launch.rendezvous_address)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    with _blaming_the_communicator():
        store = distributed.TCPStore(  # type: ignore[attr-defined]
            *launch.rendezvous_address, ranks, hosting, PATIENCE, master_listen_fd=rendezvous if hosting else None
        )
        distributed.init_process_group(
            backend,
            store=store,
            rank=launch.rank,
            world_size=ranks,
            timeout=PATIENCE,
            device_id=device if device.type == "cuda" else None,  # NCCL then connects now.
        )


@contextmanager
def _blaming_the_communicator() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CommunicatorError(str(error)) from error
