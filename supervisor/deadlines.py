"""How long each kind of wait may last."""

from dataclasses import dataclass

from rankguard.spec.settings.schema import Settings

# A false alarm costs a failover, which on one CPU host takes 0.04 s. A card also stands still while a standby opens it,
# and while a library loads a kernel. A network adds pauses of its own.
ONE_HOST_SECONDS, USUAL_SECONDS = {"cpu": 0.5, "cuda": 1.0}, 2.0
# Opening a device or compiling a kernel can hold the GIL, which stops the heartbeats.
STARTING_SILENCE_FACTOR = {"cpu": 2.5, "cuda": 60}
LEASE_FACTOR = 10
BEATS_PER_TIMEOUT = 10


@dataclass(frozen=True)
class Deadlines:
    silence: float  # How long a ready rank may send no heartbeat.
    stall: float  # How long a step may make no progress, at least. Large steps get longer.
    starting_silence: float
    starting_stall: float
    host: float  # The silence of a remote keeper after which its host is lost.
    lease: float  # The silence of the front after which a remote keeper ends its ranks.

    @classmethod
    def of(cls, settings: Settings, device: str) -> "Deadlines":
        default = ONE_HOST_SECONDS[device] if settings.distributed_executor_backend == "mp" else USUAL_SECONDS
        host = settings.host_timeout or settings.heartbeat_timeout or USUAL_SECONDS
        return cls(
            silence=settings.heartbeat_timeout or default,
            stall=settings.stall_timeout or default,
            starting_silence=STARTING_SILENCE_FACTOR[device] * max(settings.heartbeat_timeout or 0, USUAL_SECONDS),
            starting_stall=settings.startup_timeout,
            host=host,
            lease=settings.keeper_lease or LEASE_FACTOR * host,
        )

    @property
    def heartbeat_seconds(self) -> float:
        return min(self.silence, self.stall, 20) / BEATS_PER_TIMEOUT
