"""What `rankguard doctor` and its process on the devices tell each other, as JSON."""

from typing import Literal

from msgspec import Struct

from rankguard.spec.deployment import DeviceKind
from rankguard.spec.model_shape import DType


class Examination(Struct, frozen=True):
    device: DeviceKind | Literal["auto"]
    device_ids: tuple[int, ...]
    ranks: int  # 1 leaves the choice open: two ranks where there is room for them.
    dtype: DType


class Group(Struct, frozen=True, tag=True):
    """The devices that were chosen, one for each rank, sent once all have been found sound."""

    device: DeviceKind
    device_ids: tuple[int, ...]


class Finding(Struct, frozen=True, tag=True):
    check: str
    subject: str
    passed: bool | None  # None for a fact or a measurement.
    detail: str
