"""What the supervisor tells operators: the body of `/status`, and of an incident's file."""

from typing import Literal

from msgspec import Struct

from rankguard.spec.kernel_choices import Fallback

State = Literal["starting", "serving", "recovering", "failed", "draining"]
Cause = Literal["exited", "unresponsive", "stalled", "out_of_memory", "error", "corrupt", "device_lost", "host_lost"]
RecoveryKind = Literal["standby", "restart", "resize"]


class RankStatus(Struct):
    rank: int
    pid: int
    host: str
    device: str
    state: Literal["idle", "working", "silent"]
    heartbeat_age_seconds: float
    collectives: int
    lag_seconds: float
    weight_bytes: int
    cache_bytes: int


class Incident(Struct, kw_only=True):
    id: int
    time: float  # Unix time of the verdict.
    epoch: int
    cause: Cause
    rank: int | None
    detail: str
    stack: str
    detect_seconds: float  # From the last sign of health to the verdict.
    recover_seconds: float | None = None  # From the verdict until a group serves. None until then.
    recovery: RecoveryKind | None = None
    requests_resumed: int = 0
    tokens_recomputed: int = 0
    damaged_since: float | None = None  # Unix time from which damaged weights may have been in use.


class SetAsideDevice(Struct):
    host: str
    device: str
    full_rank: int | None  # Its rank in the full group. None for a spare.
    reason: str
    since: float


class Status(Struct, kw_only=True):
    state: State
    reason: str | None = None  # Why the state is `failed`.
    epoch: int = 0
    ranks: list[RankStatus] = []
    standby: Literal["ready", "warming", "off"]
    standby_pids: list[int] = []
    incidents: list[Incident]
    tensor_parallel_size: int = 0
    full_tensor_parallel_size: int
    set_aside: list[SetAsideDevice] = []
    fallbacks: list[Fallback] = []
    time: float
    requests_running: int = 0
    requests_waiting: int = 0
    kv_cache_usage: float = 0.0
    generation_tokens: int
