"""What NVML says of a card, on its way from a host's NVML process through the keeper to the front."""

from typing import Literal

from msgspec import Struct

ThrottleReason = Literal["power_cap", "thermal", "hardware_slowdown", "power_brake", "sync_boost", "clock_setting"]

KEPT_XIDS = 8


class Sample(Struct, frozen=True, kw_only=True):
    """One reading of a card. A query that the card does not support gives None, or no reasons."""

    name: str
    uuid: str  # As nvidia-smi writes it, with `GPU-` or `MIG-`.
    temperature_celsius: int | None
    sm_clock_mhz: int | None
    throttle_reasons: list[ThrottleReason]
    ecc_corrected: int | None  # Both count from when the driver was loaded.
    ecc_uncorrected: int | None


class Sampled(Struct, tag=True):
    cuda_uuid: str
    at: float  # The host's monotonic time when the first query began, so that a slow reading arrives old.
    sample: Sample


class XidSeen(Struct, tag=True):
    cuda_uuid: str
    at: float
    code: int


class InitFailed(Struct, tag=True):
    """The last message of an NVML process that cannot use the library."""

    problem: str | None  # None if the library or its binding is not installed.


FromNvml = Sampled | XidSeen | InitFailed


class GpuReport(Struct):
    """A keeper's news of one card. Times are ages, since two hosts' clocks may differ."""

    sample: Sample
    age_seconds: float
    new_xid_count: int  # Since the last report.
    new_xids: list[tuple[float, int]]  # The age and code of the latest of those.
