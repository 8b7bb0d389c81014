"""A fixed set of ranks: starts them, watches them, and fences them. A group is never repaired."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from rankguard.rpc.channel import Hub
from rankguard.rpc.messages import FromRank, Heartbeat, LastingFaults, Launch, Ready, Result, ToRank
from rankguard.spec.deployment import Deployment
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.clock import WATCH_SECONDS, RunClock
from rankguard.supervisor.cluster import Cluster, Slot
from rankguard.supervisor.detection import Observation, Verdict, Wait, judge
from rankguard.supervisor.keeper.local import HostLostError

BEATS_PER_TIMEOUT = 20
# Multiples of --heartbeat-timeout. Opening a device or compiling a kernel can hold the GIL, and so the heartbeats.
STARTING_SILENCE = {"cpu": 2.5, "cuda": 60}


@dataclass(frozen=True)
class Context:
    """What all groups share."""

    settings: Settings
    cluster: Cluster
    hub: Hub
    clock: RunClock
    faults_of: Callable[[Slot], LastingFaults]


@dataclass
class Placement:
    """A deployment on particular devices. Groups with the same placement map the same memory."""

    id: int
    slots: list[Slot]
    deployment: Deployment
    lasting_memory: bool
    memory_share: float  # Not 0 while the size of the cache awaits a group's memory profile.


@dataclass(slots=True)
class Member:
    slot: Slot
    seen: Observation
    pid: int | None = None
    ready: Ready | None = None
    loaded: float = 0.0


class Group:
    def __init__(self, epoch: int, placement: Placement, context: Context) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = context
        self.epoch = epoch
        self.placement = placement
        self.moved_at = context.clock.now()  # When a counter last moved, or an idle group got a step.
        self.members = [Member(slot, Observation(self.moved_at)) for slot in placement.slots]
        self.stall_seconds: float | None = None  # Set while a step is out.
        self.on_result: Callable[[Result], None] | None = None
        self.verdict: Verdict | None = None
        self.failed = asyncio.Event()
        self.settled = asyncio.Event()  # It is ready, or has failed.
        self._fencing: asyncio.Task[list[int]] | None = None
        self._tasks: list[asyncio.Task[None]] = []
        context.hub.listeners[epoch] = self._hear
        self._spawn(self._start())
        self._timer = self._loop.call_later(WATCH_SECONDS, self._watch)

    @property
    def is_ready(self) -> bool:
        return self.settled.is_set() and not self.verdict

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(slot.host for slot in self.placement.slots))

    def send(self, message: ToRank, rank: int | None = None) -> None:
        if self.epoch in self._context.hub.listeners:
            self._context.hub.send(range(len(self.members)) if rank is None else [rank], message)

    def fail(self, verdict: Verdict) -> None:
        if not self.verdict:
            self.verdict = verdict
            self.abandon()
            self.settled.set()
            self.failed.set()

    async def collect_stacks(self, hosts: list[str]) -> dict[int, str]:
        """A rank that reported an error has left the code that raised it, so its traceback stands for its stack."""

        async def stacks_on(host: str) -> dict[int, str]:
            with suppress(HostLostError):
                return await self._context.cluster.keeper(host).collect_stacks(self.epoch)
            return {}

        found = await asyncio.gather(*map(stacks_on, hosts))
        stacks = {rank: stack for host in found for rank, stack in host.items()}
        return stacks | {rank: m.seen.error.stack for rank, m in enumerate(self.members) if m.seen.error}

    def fence(self, hosts: list[str] | None = None) -> Awaitable[list[int]]:
        """Kills every rank, and gives those that would not die. It goes on even if nobody waits for it."""
        self.abandon()
        self._fencing = self._fencing or self._loop.create_task(self._fence(self.hosts if hosts is None else hosts))
        return asyncio.shield(self._fencing)

    async def _fence(self, hosts: list[str]) -> list[int]:
        async def fence_host(host: str) -> list[int]:
            with suppress(HostLostError):
                if host in hosts:
                    return await self._context.cluster.keeper(host).fence(self.epoch)
            return [rank for rank, member in enumerate(self.members) if member.slot.host == host]

        return [rank for ranks in await asyncio.gather(*map(fence_host, self.hosts)) for rank in ranks]

    def abandon(self) -> None:
        """Stops hearing and judging the ranks."""
        self._context.hub.listeners.pop(self.epoch, None)
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None], rank: int = 0) -> None:
        async def guarded() -> None:
            try:
                await work
            except HostLostError as error:
                self.fail(Verdict("host_lost", rank, str(error), self.members[rank].seen.heard_at))
            except OSError as error:
                self.fail(Verdict("error", None, f"a rank could not be started: {error}", self._context.clock.now()))

        self._tasks.append(self._loop.create_task(guarded()))
        self._tasks[-1].add_done_callback(lambda _: work.close())

    async def _start(self) -> None:
        cluster, first_host = self._context.cluster, self.placement.slots[0].host
        over_sockets = self.placement.deployment.device != "cpu" or len(self.hosts) > 1
        address = cluster.address(first_host) if over_sockets else None
        rendezvous = await cluster.keeper(first_host).open_rendezvous(self.epoch, address)
        for rank in range(len(self.members)):
            self._spawn(self._keep(rank, rendezvous), rank)

    async def _keep(self, rank: int, rendezvous: tuple[str, int] | None) -> None:
        member, clock = self.members[rank], self._context.clock
        keeper = self._context.cluster.keeper(member.slot.host)
        member.pid = await keeper.start_rank(self._launch(rank, rendezvous), self.placement.id)
        self.moved_at = member.seen.heard_at = clock.now()
        self._settle_if_ready()
        member.seen.exit_code = await keeper.wait_for_exit(self.epoch, rank)
        if member.seen.exit_code is None:
            self.fail(Verdict("exited", rank, "ended before it could run", clock.now()))
        self._judge()

    def _launch(self, rank: int, rendezvous: tuple[str, int] | None) -> Launch:
        settings, placement, slot = self._context.settings, self.placement, self.placement.slots[rank]
        neighbours = [other for other in placement.slots if other.host == slot.host]
        return Launch(
            epoch=self.epoch,
            rank=rank,
            deployment=placement.deployment,
            device_id=slot.device_id,
            local_rank=neighbours.index(slot),
            local_ranks=len(neighbours),
            shares_device=len({(other.host, other.device_id) for other in placement.slots}) < len(placement.slots),
            lasting_memory=placement.lasting_memory,
            memory_share=placement.memory_share,
            endpoints=self._context.hub.endpoints,
            rendezvous_address=rendezvous,
            heartbeat_seconds=min(settings.heartbeat_timeout, settings.stall_timeout, 40) / BEATS_PER_TIMEOUT,
            faults=self._context.faults_of(slot),
        )

    def _hear(self, message: FromRank) -> None:
        if not 0 <= message.rank < len(self.members):
            return
        member, now = self.members[message.rank], self._context.clock.now()
        seen = member.seen
        if isinstance(message, Result):
            seen.answered, self.moved_at = message.step, now
            if self.on_result:
                self.on_result(message)
        elif isinstance(message, Heartbeat):
            if (message.ticks, message.loaded) != (seen.ticks, member.loaded):
                self.moved_at = now
            seen.heard_at, seen.ticks, member.loaded = now, message.ticks, message.loaded
        elif isinstance(message, Ready):
            member.ready, seen.heard_at = message, now
            self._settle_if_ready()
        else:
            seen.error, seen.error_at = message, now
            self._judge()

    def _settle_if_ready(self) -> None:
        if all(member.pid and member.ready for member in self.members):
            self.settled.set()

    def _watch(self) -> None:
        self._timer = self._loop.call_later(WATCH_SECONDS, self._watch)
        self._judge()

    def _judge(self) -> None:
        settings, now = self._context.settings, self._context.clock.now()
        seen, timeout, stall_seconds = [m.seen for m in self.members], settings.heartbeat_timeout, self.stall_seconds
        if not self.settled.is_set():
            # A rank that the zygote has yet to fork cannot be heard.
            seen = [m.seen if m.pid else replace(m.seen, heard_at=now) for m in self.members]
            timeout *= STARTING_SILENCE[self.placement.deployment.device]
            stall_seconds = settings.startup_timeout
        if verdict := judge(seen, now, timeout, Wait(self.moved_at, stall_seconds) if stall_seconds else None):
            self.fail(verdict)
