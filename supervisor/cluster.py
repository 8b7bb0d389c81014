"""Where ranks can run: the devices, and the keeper of each one's host."""

import socket
from dataclasses import dataclass, field
from typing import Protocol

from msgspec import Struct

from rankguard.rpc.keeper import Close, Keeper
from rankguard.spec.deployment import Deployment
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.keeper.local import LocalKeeper


@dataclass(unsafe_hash=True)
class Device:
    """Where one rank can run. A card that is listed twice in --device-ids is two of these.

    A cluster's first devices make up the full group, in order of rank, and any others are spares.
    """

    index: int
    host: str = field(compare=False)  # Changes when another host takes the place of a lost one.
    device_id: int


class Placement(Struct, frozen=True):
    """A deployment on particular devices. Groups whose placements have one id map the same memory."""

    id: int | None  # None if the keepers are to keep none of its memory.
    devices: tuple[Device, ...]
    deployment: Deployment
    lasting_memory: bool
    memory_share: float  # --gpu-memory-utilization until a group's memory profile has sized the cache, and then 0.
    weights_ids: tuple[int, ...] = ()  # By rank. A rank that stays on its device keeps its id, and so its weights.
    keeps_weights: bool = False  # Some were loaded for an earlier placement.


class Cluster(Protocol):
    devices: list[Device]
    front_address: str | None  # Where ranks reach the front over TCP. None keeps everything on this host.

    def keeper(self, host: str) -> Keeper: ...

    def address(self, host: str) -> str:
        """Where other ranks reach this host."""

    def port(self, host: str) -> int:
        """Where the keeper of this host listens, in a cluster of several hosts."""

    async def revive(self, host: str) -> bool:
        """Returns whether the host has a keeper. A lost keeper is replaced by one that shares nothing with it."""

    def cut_off(self, host: str, *, lost: bool) -> None:
        """Starts or ends the injected fault `host_lost`."""

    async def close(self) -> None: ...


class LocalCluster:
    def __init__(self, settings: Settings) -> None:
        device_ids = settings.device_ids or range(settings.tensor_parallel_size)
        self.devices = [Device(index, socket.gethostname(), device_id) for index, device_id in enumerate(device_ids)]
        self.front_address: str | None = None
        self._keeper = LocalKeeper()

    def keeper(self, host: str) -> Keeper:
        return self._keeper

    def address(self, host: str) -> str:
        return "127.0.0.1"

    def port(self, host: str) -> int:
        return 0

    async def revive(self, host: str) -> bool:
        return True

    def cut_off(self, host: str, *, lost: bool) -> None:
        if lost:
            raise SetupError("host_lost needs ranks on a host other than the front's")

    async def close(self) -> None:
        await self._keeper.call(Close())
