"""What the front asks of a Ray driver, and what the driver answers. Each is one line of JSON."""

from typing import Literal

from msgspec import Struct

from rankguard.spec.deployment import DeviceKind
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.keeper.connection import Door


class FindRoom(Struct, tag=True):
    device: Literal["auto"] | DeviceKind
    ranks: int


class Share(Struct, frozen=True):
    node_id: str
    address: str
    ranks: int


class Room(Struct, tag=True):
    device: DeviceKind
    front_address: str
    shares: list[Share]  # In order of rank.


class KeeperConfig(Struct, frozen=True, kw_only=True):
    """What every keeper is told."""

    version: str
    device: DeviceKind
    model: Settings  # Only those that find and check the checkpoint.
    front_address: str
    front_key: str  # The public one.
    lease_seconds: float


class StartKeeper(Struct, tag=True):
    charter: KeeperConfig
    ranks: int
    node_id: str | None  # None waits for any node that has room, except those at the `taken` addresses.
    taken: list[str]


class Started(Struct, tag=True):
    door: Door
    cards: list[str]  # The node's own names for cuda:0, cuda:1 and so on.


class Refused(Struct, tag=True):
    reason: str


Order = FindRoom | StartKeeper
