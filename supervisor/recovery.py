"""The whole recovery path. Every fault has one cure: fence the group, let another take over, and go on.

1. Record the evidence.
2. Kill every rank, and wait until none can write. This is what makes the kept KV cache safe.
3. Activate the standby, or start a group, on fewer devices if one is lost.
4. Go on from the last commit.
5. Build the next standby.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace
from itertools import count

import msgspec

from rankguard.scheduler.request import RequestError
from rankguard.scheduler.scheduler import Plan
from rankguard.spec.errors import SetupError
from rankguard.supervisor.detection import Verdict
from rankguard.supervisor.engine import Engine, Lesson
from rankguard.supervisor.group import Context, Group, Placement
from rankguard.supervisor.keeper.local import HostLostError
from rankguard.supervisor.pace import back_off
from rankguard.supervisor.placer import Placer
from rankguard.supervisor.standby import Standby
from rankguard.supervisor.telemetry.incidents import Incidents
from rankguard.supervisor.telemetry.metrics import Metrics
from rankguard.supervisor.telemetry.status import RecoveryKind

logger = logging.getLogger("rankguard")

FIRST_START_ATTEMPTS = 5
FAILURES_BEFORE_BACK_OFF = 4  # Enough to find a request that kills every group.


class Recovery:
    def __init__(self, context: Context, placer: Placer, incidents: Incidents, metrics: Metrics) -> None:
        placement = placer.place()
        self.placement: Placement | None = placement
        self.engine = Engine(context.settings, placement.deployment, context.clock, metrics, self._on_commit)
        self.standby = Standby()
        self.starting: Group | None = None
        self.epoch = 0  # Of the group that served last.
        self.failure: str | None = None  # Why no group is to be expected soon.
        self._context = context
        self._placer = placer
        self._incidents = incidents
        self._metrics = metrics
        self._epochs = count(1)
        self._cache_of: Placement | None = None  # The placement whose memory the scheduler's blocks stand for.
        self._failures = 0  # Since the last commit.
        self._down_since: float | None = None  # The first of those failures.
        self._recomputed = 0
        self._timeout: asyncio.TimerHandle | None = None

    @property
    def has_served(self) -> bool:
        return self.epoch > 0

    async def run(self) -> None:
        """Ends only by raising SetupError, if the very first group cannot be started."""
        while True:
            group, way = await self._next_group()
            await group.settled.wait()
            self.starting, lost = None, []
            if group.is_ready:
                self._activate(group, way)
                await _first_of(group.failed, self._placer.can_grow)
                lost = self._deactivate()
            if group.verdict:
                await self._bury(group, group.verdict, lost)
            else:
                await group.fence()
                await self._leave_placement()

    async def _next_group(self) -> tuple[Group, RecoveryKind]:
        if standby := self.standby.take():
            if not standby.verdict:
                self.starting = standby
                return standby, "standby"
            await standby.fence()
        await asyncio.sleep(back_off(max(0, self._failures - FAILURES_BEFORE_BACK_OFF), first=0.25, longest=10))
        if self._placer.can_grow.is_set():
            await self._leave_placement()
        while not self.placement:
            try:
                self.placement = self._placer.place()
            except SetupError as error:
                self.failure = str(error)
                logger.error("cannot serve until a device returns: %s", error)
                await self._placer.can_grow.wait()
        self.starting = self._new_group(self.placement)
        return self.starting, "restart" if self.placement is self._cache_of else "resize"

    def _activate(self, group: Group, way: RecoveryKind) -> None:
        placement, ready = group.placement, [member.ready for member in group.members if member.ready]
        if placement is not self._cache_of or not all(rank.kept_cache for rank in ready):
            placement.deployment = msgspec.structs.replace(placement.deployment, num_blocks=ready[0].num_blocks)
            placement.memory_share = 0
            self._check_first_cache(placement)
            self._recomputed += self.engine.use_empty_cache(placement.deployment)
            self._cache_of = placement
        resumed = len(self.engine.scheduler.unfinished())
        self.engine.attach(group)
        self._incidents.resolve(way, resumed, self._recomputed)
        if self.has_served:
            self._metrics.note_resumed(resumed, self._recomputed)
            if way == "resize":
                logger.info("serving on %d of %d ranks", len(group.members), self._placer.pool.full_size)
        self.epoch, self._recomputed, self.failure = group.epoch, 0, None
        if self._timeout:
            self._timeout.cancel()
        if not resumed:
            self._failures, self._down_since = 0, None
        if placement.deployment.standby:
            self.standby.keep(lambda: self._new_group(placement))

    def _deactivate(self) -> list[Plan]:
        self.standby.stop()
        # A group that starts but commits nothing does not restart the requests' wait.
        now = time.monotonic()
        self._down_since = self._down_since or now
        oldest = min((request.times.arrived for request in self.engine.scheduler.unfinished()), default=now)
        left = max(self._down_since, oldest) + self._context.settings.recovery_timeout - now
        self._timeout = asyncio.get_running_loop().call_later(max(0, left), self._give_up)
        return self.engine.detach()

    async def _bury(self, group: Group, verdict: Verdict, lost: list[Plan]) -> None:
        found_at, cluster, slots = self._context.clock.now(), self._context.cluster, group.placement.slots
        answers = await asyncio.gather(*map(cluster.answers, group.hosts))
        hosts = [host for host, answered in zip(group.hosts, answers, strict=True) if answered]
        if cut_off := [rank for rank, slot in enumerate(slots) if slot.host not in hosts]:
            detail = f"host {slots[cut_off[0]].host} does not answer"
            verdict = replace(verdict, cause="host_lost", rank=cut_off[0], detail=detail)
        stacks = await group.collect_stacks(hosts)
        survivors = await group.fence(hosts)
        self._failures += 1
        if not self.has_served:
            self._check_first_start(verdict)
        self._incidents.record(group, verdict, found_at, stacks, lost)
        lesson = self.engine.learn_from(verdict, lost)
        self._recomputed += lesson.tokens_to_recompute

        # A rank that may still write pins its memory, so its device counts as lost.
        for rank in survivors:
            self._placer.set_aside(
                slots[rank], "its host does not answer" if rank in cut_off else "its rank would not die"
            )
        if verdict.rank is not None and self._is_device_at_fault(group, verdict.rank, verdict, lost, lesson):
            self._placer.set_aside(slots[verdict.rank], verdict.detail)
        if any(slot in self._placer.pool.aside for slot in slots):
            await self._leave_placement()

    def _is_device_at_fault(self, group: Group, rank: int, verdict: Verdict, lost: list[Plan], lesson: Lesson) -> bool:
        slot, never_ready = group.placement.slots[rank], group.epoch != self.epoch
        cannot_start = never_ready and (verdict.cause in ("out_of_memory", "stalled") or verdict.crashed)
        counts = cannot_start or verdict.cause in ("error", "corrupt")
        if not counts or verdict.is_setup_error or not self.has_served:
            self._placer.pool.note_other_fault()
            return verdict.cause == "device_lost"
        if lesson.convicted:
            self._placer.pool.pardon(slot)
        if lesson.repeated:
            return False
        unprovoked = not any(plan.segments for plan in lost)
        return self._placer.pool.note_fault(slot, self._context.clock.now(), unprovoked=unprovoked)

    async def _leave_placement(self) -> None:
        """Frees the devices for a group of another shape."""
        placement, self.placement = self.placement, None
        slots = placement.slots if placement else []
        hosts = list({slot.host for slot in slots if slot not in self._placer.pool.aside})
        hosts += [
            host for host in {slot.host for slot in slots} - {*hosts} if await self._context.cluster.answers(host)
        ]
        if standby := self.standby.take():
            await standby.fence(hosts)
        for host in hosts:
            with suppress(HostLostError):
                await self._context.cluster.keeper(host).release_memory()

    def _new_group(self, placement: Placement) -> Group:
        return Group(next(self._epochs), placement, self._context)

    def _on_commit(self) -> None:
        self._failures, self._down_since = 0, None
        self._placer.pool.note_commit()

    def _give_up(self) -> None:
        """Lets the waiting requests go. The search for a working group goes on."""
        last = self._incidents.recent[-1].detail if self._incidents.recent else "it is still starting"
        self.failure = self.failure or f"no group has worked for {self._context.settings.recovery_timeout:g} s: {last}"
        logger.error("failing the waiting requests: %s", self.failure)
        for request in self.engine.scheduler.unfinished():
            self.engine.finish(request, "error", RequestError(503, self.failure, retry=True))

    def _check_first_start(self, verdict: Verdict) -> None:
        """Before anything has been served, a fault that no retry cures is the operator's to fix."""
        if verdict.is_setup_error:
            raise SetupError(verdict.detail)
        if self._failures >= FIRST_START_ATTEMPTS or verdict.cause == "out_of_memory":
            who = "the ranks" if verdict.rank is None else f"rank {verdict.rank}"
            raise SetupError(f"{who} could not start ({verdict.cause}): {verdict.detail}")

    def _check_first_cache(self, placement: Placement) -> None:
        deployment, asked = placement.deployment, self._context.settings.max_model_len
        if not self.has_served and asked and deployment.num_blocks <= deployment.blocks_per_row:
            raise SetupError(f"measured on the device, the KV cache has no room for --max-model-len {asked}")


async def _first_of(*events: asyncio.Event) -> None:
    waits = [asyncio.create_task(event.wait()) for event in events]
    try:
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
