"""How long each kind of wait may last."""

from dataclasses import dataclass

from rankguard.spec.settings.schema import Settings

# Opening a device or compiling a kernel can hold the GIL, and so the heartbeats.
STARTING_SILENCE_FACTOR = {"cpu": 2.5, "cuda": 60}
LEASE_FACTOR = 10
BEATS_PER_TIMEOUT = 20


@dataclass(frozen=True)
class Deadlines:
    silence: float  # Of a rank that is ready.
    stall: float  # The least. Large steps get longer.
    starting_silence: float
    starting_stall: float
    host: float  # The silence of a remote keeper after which its host is lost.
    lease: float  # The silence of the front after which a remote keeper ends its ranks.

    @classmethod
    def of(cls, settings: Settings, device: str) -> "Deadlines":
        silence = settings.heartbeat_timeout
        return cls(
            silence=silence,
            stall=settings.stall_timeout,
            starting_silence=STARTING_SILENCE_FACTOR[device] * silence,
            starting_stall=settings.startup_timeout,
            host=silence,
            lease=LEASE_FACTOR * silence,
        )

    @property
    def heartbeat_seconds(self) -> float:
        return min(self.silence, self.stall, 40) / BEATS_PER_TIMEOUT
