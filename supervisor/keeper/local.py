"""One host's keeper: it starts, kills and reaps that host's ranks, and holds the memory that outlasts them."""

import asyncio
import os
import signal
import socket
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from rankguard.rpc import keeper
from rankguard.rpc.keeper import Calibrate, Call, Descriptors, Keep, LocalMessage, Reply, StartRank, Survey
from rankguard.spec.deployment import DeviceKind
from rankguard.spec.layout_version import OutdatedError, layout_version
from rankguard.spec.memory.memfd import memfd_create
from rankguard.supervisor.keeper.processes import POLL_SECONDS, Child, Zygote

FORK_ATTEMPTS = 3
FORK_RETRY_SECONDS = 1.0
STACK_SECONDS = 0.2
FENCE_SECONDS = {"cpu": 10.0, "cuda": 60.0}  # A healthy card has been seen to take 30 s to release a process.
SURVEY_SECONDS = 120.0
PROOF_SECONDS = 1800.0
DYING_POLL_SECONDS = 0.05


@dataclass
class _LocalGroup:
    ranks: dict[int, Child] = field(default_factory=dict)
    rendezvous: int | None = None
    device: DeviceKind = "cpu"


class LocalKeeper:
    def __init__(self) -> None:
        self._zygote = Zygote()
        self._layout_version = layout_version()
        self._groups: dict[int, _LocalGroup] = {}
        self._memory_id: int | None = None
        self._memory: defaultdict[int, Descriptors] = defaultdict(dict)
        self._close_thread = ThreadPoolExecutor(1, "release")
        self._releasing: asyncio.Future[None] | None = None

    async def call(self, call: Call[Any]) -> Any:
        match call:
            case Survey():
                return await self._ask_a_child(call, SURVEY_SECONDS)
            case Calibrate():
                return await self._ask_a_child(call, PROOF_SECONDS + call.tuning_seconds)
            case keeper.OpenRendezvous(epoch, address):
                return self._open_rendezvous(epoch, address)
            case StartRank():
                return await self._start_rank(call)
            case keeper.WaitForExit(epoch, rank) if child := self._ranks(epoch).get(rank):
                return await _wait_for_exit(child, self._groups[epoch].device)
            case keeper.SignalRank(epoch, rank, number) if child := self._ranks(epoch).get(rank):
                child.signal(number)
            case keeper.CollectStacks(epoch):
                return await self._collect_stacks(epoch)
            case keeper.Fence(epoch):
                return await self._fence(epoch)
            case keeper.ReleaseMemory():
                self._release_memory()
                await self._until_released()
            case keeper.PlayDead():
                for group in self._groups.values():
                    for child in group.ranks.values():
                        child.signal(signal.SIGSTOP)
            case keeper.Close():
                await asyncio.gather(*map(self._fence, list(self._groups)))
                await self._zygote.close(FENCE_SECONDS["cpu"])
                self._release_memory()
                await self._until_released()
        return None

    async def _ask_a_child(self, job: Survey | Calibrate, seconds: float) -> object:
        answers = []
        for attempt in range(FORK_ATTEMPTS):
            await asyncio.sleep(FORK_RETRY_SECONDS if attempt else 0)
            child = Child(lambda _child, message, _descriptors: answers.append(message))
            try:
                async with asyncio.timeout(seconds):
                    await self._zygote.fork(child, job, {})
                    await child.ended.wait()
            except TimeoutError:
                return f"no answer within {seconds:.0f} s"
            finally:
                child.kill()
            if answers and isinstance(answers[0], Reply):
                return job.decode_result(answers[0].value)
        return "every process that tried to use it died"

    def _open_rendezvous(self, epoch: int, address: str | None) -> tuple[str, int] | None:
        group = self._groups.setdefault(epoch, _LocalGroup())
        if address is None:
            group.rendezvous = memfd_create("rankguard-exchange")
            return None
        listener = socket.create_server((address, 0))
        port = listener.getsockname()[1]
        group.rendezvous = listener.detach()
        return address, port

    async def _start_rank(self, job: StartRank) -> int | str | None:
        launch, memory_id = job.launch, job.memory_id
        if memory_id not in (None, self._memory_id):
            self._release_memory()
            self._memory_id = memory_id
        group = self._groups.setdefault(launch.epoch, _LocalGroup())
        group.device = launch.deployment.device
        kept = {} if memory_id is None else self._memory[launch.rank]
        if launch.memory_share and "cache" in kept:
            self._close([kept.pop("cache")])  # This group will profile its memory, and choose a size anew.
        await self._until_released()  # The new rank needs the memory that is being released.
        if self._groups.get(launch.epoch) is not group:
            return None  # The group was fenced meanwhile.

        def keep(child: Child, _message: LocalMessage, descriptors: Descriptors) -> None:
            for name, descriptor in descriptors.items():
                if memory_id is None:
                    os.close(descriptor)
                elif child.is_abandoned or name in kept or memory_id != self._memory_id:
                    os.close(descriptor)
                    child.kill()  # The rank would go on with memory that no later group maps.
                else:
                    kept[name] = descriptor
            with suppress(OSError):
                keeper.send(child.link, Keep())

        descriptors = dict(kept)
        if group.rendezvous is not None and (launch.rank == 0 or not launch.rendezvous_address):
            descriptors["rendezvous"] = group.rendezvous
        child = group.ranks[launch.rank] = Child(keep)
        await self._zygote.fork(child, replace(job, layout_version=self._layout_version), descriptors)
        # The zygote of another release may not even understand the request.
        return child.pid or (None if layout_version() == self._layout_version else str(OutdatedError()))

    async def _collect_stacks(self, epoch: int) -> dict[int, str]:
        ranks = self._ranks(epoch)
        for child in ranks.values():
            child.signal(signal.SIGUSR1)
            child.signal(signal.SIGCONT)  # A frozen rank handles the first signal before it runs anything else.
        with suppress(TimeoutError):
            async with asyncio.timeout(STACK_SECONDS):
                while not all(_has_written_stacks(child) for child in ranks.values()):
                    await asyncio.sleep(POLL_SECONDS)
        return {rank: _main_thread_first(child.stacks()) for rank, child in ranks.items()}

    async def _fence(self, epoch: int) -> dict[int, int | None]:
        group = self._groups.pop(epoch, _LocalGroup())
        if group.rendezvous is not None:
            os.close(group.rendezvous)
        for child in group.ranks.values():
            child.kill()
        # A child with no pid yet needs no wait: it finds its lifeline cut before it maps anything.
        forked = {rank: child for rank, child in group.ranks.items() if child.pid}
        with suppress(TimeoutError):
            async with asyncio.timeout(FENCE_SECONDS[group.device]):
                for child in forked.values():
                    await child.ended.wait()
        return {rank: child.exit_code for rank, child in forked.items()}

    def _release_memory(self) -> None:
        self._close([descriptor for descriptors in self._memory.values() for descriptor in descriptors.values()])
        self._memory.clear()
        self._memory_id = None

    def _close(self, descriptors: Iterable[int]) -> None:
        """Closes them in a thread, since the last close of tens of gigabytes takes seconds."""
        for descriptor in descriptors:
            self._releasing = asyncio.wrap_future(self._close_thread.submit(os.close, descriptor))

    async def _until_released(self) -> None:
        if self._releasing and not self._releasing.done():
            await asyncio.shield(self._releasing)

    def _ranks(self, epoch: int) -> dict[int, Child]:
        return dict(self._groups[epoch].ranks) if epoch in self._groups else {}


async def _wait_for_exit(child: Child, device: DeviceKind) -> int | None:
    """A card takes long to release a dying process, so report the exit early. Its peers can be killed meanwhile."""
    while device == "cuda" and not child.ended.is_set():
        if code := child.coming_exit_code():
            return code
        with suppress(TimeoutError):
            await asyncio.wait_for(child.ended.wait(), DYING_POLL_SECONDS)
    await child.ended.wait()
    return child.exit_code


def _main_thread_first(stacks: str) -> str:
    return "\n\n".join(sorted(stacks.strip().split("\n\n"), key=lambda stack: " in _bootstrap" in stack))


def _has_written_stacks(child: Child) -> bool:
    """The main thread's stack comes last, and in every rank it starts from the zygote's module."""
    is_gone = not child.pid or child.ended.is_set() or bool(child.coming_exit_code())
    return is_gone or "in _run_module_as_main" in child.stacks()
