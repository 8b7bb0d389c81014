"""Collectives through torch.distributed: NCCL on GPUs, and Gloo for CPU ranks on several hosts."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import count
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from rankguard.kernels.ops import COMPUTED_NS, FIRST_BAD_TICK, TICKS, WAITED_NS
from rankguard.kernels.reference import join_logits
from rankguard.rpc.messages import Launch
from rankguard.runtime.device import CommunicatorError

# The deadlines are the supervisor's. A waiting rank that gave up first would take the blame.
PATIENCE = timedelta(days=7)

# Newer torch has this name for it, and warns at the old one.
_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)


class Communicator:
    """One rank's process group. On a GPU, collectives only queue work, so a graph can hold them.

    A lone rank needs no rendezvous.
    """

    def __init__(self, launch: Launch, rendezvous: int | None, backend: str, device: torch.device) -> None:
        shards = launch.deployment.shards
        self._rank, self._ranks = launch.rank, len(shards)
        self._widest_vocab = max(shard.vocab.size for shard in shards)
        self._store = _join(launch, rendezvous, backend, device) if self._ranks > 1 else None
        self._rounds = count()
        self._is_muted = False

    def all_reduce(self, partial: Tensor, method: Callable[[Tensor], None] | None = None) -> Tensor:
        """Sums in place, with `method` or else with the process group."""
        if self._store and not self._is_muted:
            with _blaming_the_communicator():
                (method or distributed.all_reduce)(partial)
        return partial

    def all_gather(self, logits: Tensor) -> Tensor:
        """Returns [ranks, rows, the widest shard of the vocabulary]."""
        if not self._store:
            return logits[None]
        if missing := self._widest_vocab - logits.shape[1]:
            logits = torch.nn.functional.pad(logits, (0, missing))
        parts = logits.new_empty(self._ranks, *logits.shape)
        if len(logits) and not self._is_muted:
            with _blaming_the_communicator():
                _all_gather(parts.flatten(0, 1), logits)
        return parts

    def min_over_ranks(self, value: int) -> int:
        return min(self.gather(value))

    def gather(self, value: int) -> list[int]:
        """Waits for every rank on the host, as a waiting NCCL kernel would slow the group that is serving."""
        if not self._store:
            return [value]
        turn = next(self._rounds)
        with _blaming_the_communicator():
            self._store.set(f"gather/{turn}/{self._rank}", str(value))
            return [int(self._store.get(f"gather/{turn}/{rank}")) for rank in range(self._ranks)]

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Skips all collectives, for warm-up passes whose results are not used."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False


class GlooCollectives:
    def __init__(self, launch: Launch, rendezvous: int | None, progress: NDArray[np.int64]) -> None:
        self._progress, self._bounds = progress, launch.deployment.vocab_bounds
        self._logits = torch.empty(launch.deployment.max_logit_rows, launch.deployment.shape.vocab)
        self._communicator = Communicator(launch, rendezvous, "gloo", self._logits.device)
        self._left_at = 0  # Between passes it is 0.

    def all_reduce(self, partial: Tensor) -> Tensor:
        with self._ticking(partial):
            return self._communicator.all_reduce(partial)

    def gather_logits(self, partial: Tensor) -> Tensor:
        logits = self._logits[: len(partial)]
        with self._ticking(partial):
            join_logits(self._communicator.all_gather(partial.contiguous()), self._bounds, logits)
        self._left_at = 0
        return logits

    @contextmanager
    def _ticking(self, partial: Tensor) -> Iterator[None]:
        progress, entered = self._progress, time.monotonic_ns()
        progress[TICKS] += 1
        progress[COMPUTED_NS] += entered - (self._left_at or entered)
        if not progress[FIRST_BAD_TICK] and not np.isfinite(partial.numpy()[:, 0]).all():
            progress[FIRST_BAD_TICK] = progress[TICKS]
        yield
        self._left_at = time.monotonic_ns()
        progress[WAITED_NS] += self._left_at - entered
        progress[TICKS] += 1


def interface_toward(address: tuple[str, int]) -> str:
    """The name of the network interface whose address this host would use to reach `address`."""
    family, kind, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(target)  # Picks a route, and sends nothing.
        own = route.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, entries in interfaces if any(e.address.partition("%")[0] == own for e in entries))


def _join(launch: Launch, rendezvous: int | None, backend: str, device: torch.device) -> Any:
    """Joins the process group, and returns its store."""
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
    return store


@contextmanager
def _blaming_the_communicator() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise CommunicatorError(str(error)) from error
