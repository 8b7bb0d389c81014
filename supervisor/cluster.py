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

    id: int | None  # None keeps no memory.
    devices: tuple[Device, ...]
    deployment: Deployment
    lasting_memory: bool
    memory_share: float  # Not 0 while the size of the cache awaits a group's memory profile.


class Cluster(Protocol):
    devices: list[Device]
    front_address: str | None  # Where ranks reach the front over TCP. None keeps everything on this host.

    def keeper(self, host: str) -> Keeper: ...

    def address(self, host: str) -> str:
        """Where other ranks reach this host."""

    async def revive(self, host: str) -> bool:
        """Whether the host has a keeper. A lost one is replaced, by one that shares nothing with the old ranks."""

    def cut_off(self, host: str, *, lost: bool) -> None:
        """The injected fault `host_lost`, and its end."""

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

    async def revive(self, host: str) -> bool:
        return True

    def cut_off(self, host: str, *, lost: bool) -> None:
        if lost:
            raise SetupError("host_lost needs ranks on a host other than the front's")

    async def close(self) -> None:
        await self._keeper.call(Close())
