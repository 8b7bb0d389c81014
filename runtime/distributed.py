"""Collectives through torch.distributed: NCCL on GPUs, and Gloo for CPU ranks on several hosts."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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

# Advances the progress counters on entering and on leaving a collective, given its input.
Ticking = Callable[[Tensor], AbstractContextManager[None]]


@contextmanager
def ticking_on_host(progress: NDArray[np.int64], partial: Tensor) -> Iterator[None]:
    entered = time.monotonic_ns()
    progress[TICKS] += 1
    if not progress[FIRST_BAD_TICK] and not np.isfinite(partial.numpy()[:, 0]).all():
        progress[FIRST_BAD_TICK] = progress[TICKS]
    yield
    progress[WAITED_NS] += time.monotonic_ns() - entered
    progress[TICKS] += 1


class Communicator:
    """On a GPU its collectives only queue work, so a graph can hold them. A lone rank needs no rendezvous."""

    def __init__(self, launch: Launch, rendezvous: int | None, backend: str, device: torch.device, ticking: Ticking):
        deployment = launch.deployment
        self._ranks, self._device, self._ticking = len(deployment.shards), device, ticking
        self._vocab_spans = [shard.vocab for shard in deployment.shards]
        # One buffer for all steps, so that no CUDA graph keeps an output of its own.
        self._logits = torch.empty(deployment.max_logit_rows, deployment.shape.vocab, device=device)
        if self._ranks > 1:
            _join(launch, rendezvous, backend, device)

    def all_reduce(self, partial: Tensor) -> Tensor:
        with self._ticking(partial):
            if self._ranks > 1:
                with _blaming_the_communicator():
                    distributed.all_reduce(partial)
        return partial

    def gather_logits(self, partial: Tensor) -> Tensor:
        logits = self._logits[: len(partial)]
        with self._ticking(partial):
            if self._ranks == 1 or not len(partial):
                return logits.copy_(partial) if len(partial) else logits
            if missing := max(span.size for span in self._vocab_spans) - partial.shape[1]:
                partial = torch.nn.functional.pad(partial, (0, missing))
            parts = [torch.empty_like(partial) for _ in range(self._ranks)]
            with _blaming_the_communicator():
                distributed.all_gather(parts, partial)
            for span, part in zip(self._vocab_spans, parts, strict=True):
                logits[:, span.start : span.stop] = part[:, : span.size]
        return logits

    def least(self, value: int) -> int:
        """Waits for every rank, and for the device."""
        values = torch.tensor([value], device=self._device)
        if self._ranks > 1:
            with _blaming_the_communicator():
                distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)


def interface_toward(address: tuple[str, int]) -> str:
    """The name of the network interface whose address this host would use to reach `address`."""
    family, kind, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(target)  # Picks a route, and sends nothing.
        own = route.getsockname()[0]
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
