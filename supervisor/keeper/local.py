"""One host's keeper: it starts, kills and reaps that host's ranks, and holds the memory that outlasts them."""

import asyncio
import os
import signal
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from rankguard.rpc import keeper
from rankguard.rpc.keeper import Call, Descriptors, Keep, LocalMessage, Reply, StartRank, Survey
from rankguard.spec.deployment import DeviceReport
from rankguard.spec.layout_version import OutdatedError, layout_version
from rankguard.spec.memory.memfd import memfd_create
from rankguard.supervisor.keeper.processes import POLL_SECONDS, Child, Zygote

FORK_ATTEMPTS = 3
FORK_RETRY_SECONDS = 1.0
STACK_SECONDS = 0.2
FENCE_SECONDS = 10.0
SURVEY_SECONDS = 120.0


@dataclass
class _LocalGroup:
    ranks: dict[int, Child] = field(default_factory=dict)
    rendezvous: int | None = None


class LocalKeeper:
    def __init__(self) -> None:
        self._zygote = Zygote()
        self._layout_version = layout_version()
        self._groups: dict[int, _LocalGroup] = {}
        self._memory_id: int | None = None
        self._memory: defaultdict[int, Descriptors] = defaultdict(dict)

    async def call(self, call: Call[Any]) -> Any:
        match call:
            case Survey():
                return await self._survey(call)
            case keeper.OpenRendezvous(epoch, address):
                return self._open_rendezvous(epoch, address)
            case StartRank():
                return await self._start_rank(call)
            case keeper.WaitForExit(epoch, rank) if child := self._ranks(epoch).get(rank):
                await child.ended.wait()
                return child.exit_code
            case keeper.SignalRank(epoch, rank, number) if child := self._ranks(epoch).get(rank):
                child.signal(number)
            case keeper.CollectStacks(epoch):
                return await self._collect_stacks(epoch)
            case keeper.Fence(epoch):
                return await self._fence(epoch)
            case keeper.ReleaseMemory():
                self._release_memory()
            case keeper.PlayDead():
                for group in self._groups.values():
                    for child in group.ranks.values():
                        child.signal(signal.SIGSTOP)
            case keeper.Close():
                await asyncio.gather(*map(self._fence, list(self._groups)))
                await self._zygote.close(FENCE_SECONDS)
                self._release_memory()
        return None

    async def _survey(self, job: Survey) -> DeviceReport | str:
        answers = []
        for attempt in range(FORK_ATTEMPTS):
            await asyncio.sleep(FORK_RETRY_SECONDS if attempt else 0)
            child = Child(lambda _child, message, _descriptors: answers.append(message))
            try:
                async with asyncio.timeout(SURVEY_SECONDS):
                    await self._zygote.fork(child, job, {})
                    await child.ended.wait()
            except TimeoutError:
                return f"no answer within {SURVEY_SECONDS:.0f} s"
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
        kept = {} if memory_id is None else self._memory[launch.rank]
        if launch.memory_share and "cache" in kept:
            os.close(kept.pop("cache"))  # The group is yet to agree on a size.

        def keep(child: Child, _message: LocalMessage, descriptors: Descriptors) -> None:
            for name, descriptor in descriptors.items():
                if memory_id is None:
                    os.close(descriptor)
                elif child.is_abandoned or name in kept or memory_id != self._memory_id:
                    os.close(descriptor)
                    child.kill()  # It would go on with memory that no later group maps.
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
        # A child with no pid yet finds its lifeline cut before it maps anything.
        forked = {rank: child for rank, child in group.ranks.items() if child.pid}
        with suppress(TimeoutError):
            async with asyncio.timeout(FENCE_SECONDS):
                for child in forked.values():
                    await child.ended.wait()
        return {rank: child.exit_code for rank, child in forked.items()}

    def _release_memory(self) -> None:
        for descriptors in self._memory.values():
            for descriptor in descriptors.values():
                os.close(descriptor)
        self._memory.clear()
        self._memory_id = None

    def _ranks(self, epoch: int) -> dict[int, Child]:
        return dict(self._groups[epoch].ranks) if epoch in self._groups else {}


def _main_thread_first(stacks: str) -> str:
    return "\n\n".join(sorted(stacks.strip().split("\n\n"), key=lambda stack: " in _bootstrap" in stack))


def _has_written_stacks(child: Child) -> bool:
    """The main thread's stack comes last, and every rank's begins in the zygote's module."""
    return not child.pid or child.ended.is_set() or "in _run_module_as_main" in child.stacks()
