"""The supervisor as the HTTP layer and the command see it: a service that starts, takes requests, and drains."""

import asyncio
import time
from collections.abc import Mapping
from typing import Literal

from rankguard.rpc.channel import Hub
from rankguard.scheduler.request import Request, RequestError
from rankguard.scheduler.scheduler import Totals
from rankguard.spec.checkpoint.reader import Checkpoint
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.chaos import Chaos
from rankguard.supervisor.clock import WATCH_SECONDS, RunClock
from rankguard.supervisor.cluster import Cluster
from rankguard.supervisor.group import Context, Group
from rankguard.supervisor.interface import Consumer, Fault
from rankguard.supervisor.placer import Placer
from rankguard.supervisor.recovery import Recovery
from rankguard.supervisor.telemetry.incidents import Incidents
from rankguard.supervisor.telemetry.metrics import Metrics
from rankguard.supervisor.telemetry.status import RankStatus, SetAsideDevice, State, Status


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clock = RunClock()
        self._metrics = Metrics((settings.served_model_name or (settings.model,))[0], settings.tensor_parallel_size)
        self._incidents = Incidents(settings.incident_dir, self._clock, self._metrics)
        self._hub: Hub | None = None
        self._chaos: Chaos | None = None
        self._placer: Placer | None = None
        self._recovery: Recovery | None = None
        self._open = self._draining = self._advancing = False
        self._max_model_len = 0

    async def run(self, cluster: Cluster, checkpoint: Checkpoint) -> None:
        """Runs until it is cancelled, or raises SetupError if the first group cannot start."""
        self._hub, self._chaos = Hub(cluster.front_address), Chaos(cluster)
        context = Context(self._settings, cluster, self._hub, self._clock, self._chaos.faults_of)
        self._placer = Placer(context, checkpoint)
        await self._placer.survey()
        self._recovery = Recovery(context, self._placer, self._incidents, self._metrics)
        probing = asyncio.create_task(self._placer.probe_for_ever())
        try:
            await self._recovery.run()
        finally:
            probing.cancel()
            self._recovery.standby.stop()
            for group in self._groups():
                group.abandon()

    @property
    def loaded(self) -> float | None:
        """The share of the weights that the first group has, 1 once it serves, and None before it is forked."""
        if self._recovery and self._recovery.has_served:
            return 1.0
        group = self._recovery.starting if self._recovery else None
        if not group or not all(member.pid for member in group.members):
            return None
        return 0.99 * sum(member.loaded for member in group.members) / len(group.members)

    def open(self) -> None:
        """Leaves `starting`. The first group serves, and the HTTP layer is ready too."""
        assert self._recovery
        self._open, self._max_model_len = True, self._recovery.engine.max_model_len

    async def drain(self, hurry: asyncio.Event) -> None:
        """Refuses new requests, and gives the others until --drain-timeout or `hurry` to finish."""
        self._draining = True
        if not self._recovery:
            return
        scheduler, deadline = self._recovery.engine.scheduler, time.monotonic() + self._settings.drain_timeout
        while scheduler.unfinished() and time.monotonic() < deadline and not hurry.is_set():
            await asyncio.sleep(WATCH_SECONDS)
        for request in scheduler.unfinished():
            self._recovery.engine.finish(request, "error", RequestError(503, "the server is shutting down", retry=True))

    def close(self) -> None:
        self._incidents.close()
        if self._hub:
            self._hub.close()

    @property
    def state(self) -> State:
        if self._draining:
            return "draining"
        if not self._open or not self._recovery:
            return "starting"
        if self._active:
            return "serving"
        return "failed" if self._recovery.failure else "recovering"

    @property
    def max_model_len(self) -> int:
        return self._max_model_len

    def submit(self, requests: Mapping[Request, Consumer]) -> None:
        if self.state not in ("serving", "recovering") or not self._recovery:
            reason = self._recovery.failure if self._recovery and self.state == "failed" else None
            raise RequestError(503, reason or f"the server is {self.state}", retry=True)
        engine, now = self._recovery.engine, time.monotonic()
        if len(engine.scheduler.waiting) + len(requests) > self._settings.max_queued_requests:
            limit = self._settings.max_queued_requests
            raise RequestError(429, f"the queue holds {limit} requests at most (--max-queued-requests)", retry=True)
        for request in requests:
            if error := engine.refusal(request):
                raise error
        engine.consumers.update(requests)
        for request in requests:
            request.times.arrived = now
            engine.scheduler.add(request)
        self._advance_soon()

    def abort(self, request: Request) -> None:
        if self._recovery and not request.finished:
            self._recovery.engine.finish(request, "abort")
            self._advance_soon()

    def inject(self, fault: Fault) -> None:
        if not self._chaos:
            raise RequestError(409, "the server is starting", retry=True)
        self._chaos.inject(fault, self._active, [group for group in self._groups() if group is not self._active])

    def status(self) -> Status:
        recovery, active = self._recovery, self._active
        scheduler = recovery.engine.scheduler if recovery else None
        standby = recovery.standby.group if recovery else None
        placement = recovery.placement if recovery else None
        return Status(
            state=self.state,
            reason=recovery.failure if recovery else None,
            epoch=recovery.epoch if recovery else 0,
            ranks=self._ranks(active) if active else [],
            standby=self._standby_state(),
            standby_pids=[member.pid for member in standby.members if member.pid] if standby else [],
            incidents=list(self._incidents.recent),
            tensor_parallel_size=len(placement.slots) if placement else 0,
            full_tensor_parallel_size=self._settings.tensor_parallel_size,
            set_aside=self._set_aside(),
            time=time.time(),
            requests_running=len(scheduler.running) if scheduler else 0,
            requests_waiting=len(scheduler.waiting) if scheduler else 0,
            kv_cache_usage=1 - scheduler.pool.free / scheduler.pool.capacity if scheduler else 0.0,
            generation_tokens=self._metrics.generation_tokens,
        )

    def metrics_text(self) -> bytes:
        if not self._recovery:
            return self._metrics.text(self.status(), Totals(), 0)
        scheduler = self._recovery.engine.scheduler
        return self._metrics.text(self.status(), scheduler.totals, scheduler.pool.capacity)

    @property
    def _active(self) -> Group | None:
        group = self._recovery.engine.group if self._recovery else None
        return group if group and not group.verdict else None

    def _groups(self) -> list[Group]:
        recovery = self._recovery
        groups = (recovery.engine.group, recovery.starting, recovery.standby.group) if recovery else ()
        return [group for group in groups if group]

    def _advance_soon(self) -> None:
        """Not at once: a listener may be calling from inside a commit, and requests that come together share a step."""

        def advance() -> None:
            self._advancing = False
            if self._recovery:
                self._recovery.engine.advance()

        if not self._advancing:
            self._advancing = True
            asyncio.get_running_loop().call_soon(advance)

    def _standby_state(self) -> Literal["ready", "warming", "off"]:
        recovery = self._recovery
        if not (recovery.placement.deployment if recovery and recovery.placement else self._settings).standby:
            return "off"
        return "ready" if recovery and recovery.standby.group and recovery.standby.group.is_ready else "warming"

    def _ranks(self, group: Group) -> list[RankStatus]:
        assert self._placer
        ranks, now = [], self._clock.now()
        for rank, member in enumerate(group.members):
            assert member.pid and member.ready
            age = now - member.seen.heard_at
            silent = age > self._settings.heartbeat_timeout / 2
            ranks.append(
                RankStatus(
                    rank=rank,
                    pid=member.pid,
                    host=member.slot.host,
                    device="cpu" if self._placer.kind == "cpu" else self._placer.name(member.slot),
                    state="silent" if silent else "working" if group.stall_seconds else "idle",
                    heartbeat_age_seconds=round(age, 4),
                    collectives=self._metrics.collectives[rank],
                    lag_seconds=round(self._metrics.lag_seconds[rank], 4),
                    weight_bytes=member.ready.weight_bytes,
                    cache_bytes=member.ready.cache_bytes,
                )
            )
        return ranks

    def _set_aside(self) -> list[SetAsideDevice]:
        placer, full_size = self._placer, self._settings.tensor_parallel_size
        return (
            [
                SetAsideDevice(
                    slot.host, placer.name(slot), slot.index if slot.index < full_size else None, a.reason, a.since
                )
                for slot, a in placer.pool.aside.items()
            ]
            if placer
            else []
        )
