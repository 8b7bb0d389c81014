"""One host's keeper: it starts, kills and reaps that host's ranks, and holds the memory that outlasts them."""

import asyncio
import os
import signal
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from rankguard.rpc import keeper_link
from rankguard.rpc.keeper_link import Descriptors, Keep, Message, RunRank, RunSurvey, Surveyed
from rankguard.rpc.messages import Launch
from rankguard.spec.layout_version import layout_version
from rankguard.spec.memory.memfd import memfd_create
from rankguard.supervisor.keeper.processes import POLL_SECONDS, Child, Zygote

FORK_ATTEMPTS = 3
FORK_RETRY_SECONDS = 1.0
STACK_SECONDS = 0.2
FENCE_SECONDS = 10.0
SURVEY_SECONDS = 120.0


class HostLostError(Exception):
    """A keeper on another host does not answer."""


class Keeper(Protocol):
    """Its arguments and results are plain data, so that it can be on another host. Any call may raise HostLostError."""

    async def survey(self, job: RunSurvey) -> Surveyed:
        """Examines a device in a throwaway process."""

    async def open_rendezvous(self, epoch: int, address: str | None) -> tuple[str, int] | None:
        """Makes the place where a group's ranks find each other: a socket for rank 0 to listen on, or shared memory."""

    async def start_rank(self, launch: Launch, memory_id: int) -> int | None:
        """The rank's pid, or None if it could not be forked. Memory kept under another id is let go."""

    async def wait_for_exit(self, epoch: int, rank: int) -> int | None:
        """The exit code, or None if the rank was not started or has been fenced."""

    async def signal_rank(self, epoch: int, rank: int, number: int) -> None: ...

    async def collect_stacks(self, epoch: int) -> dict[int, str]: ...

    async def fence(self, epoch: int) -> list[int]:
        """Kills a group's ranks and waits until none can write. Returns the ranks that would not die."""

    async def release_memory(self) -> None: ...

    async def close(self) -> None: ...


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

    async def survey(self, job: RunSurvey) -> Surveyed:
        answers = []
        for attempt in range(FORK_ATTEMPTS):
            await asyncio.sleep(FORK_RETRY_SECONDS if attempt else 0)
            child = Child(lambda _child, message, _descriptors: answers.append(message))
            try:
                async with asyncio.timeout(SURVEY_SECONDS):
                    await self._zygote.fork(child, job, {})
                    await child.ended.wait()
            except TimeoutError:
                return Surveyed(None, f"no answer within {SURVEY_SECONDS:.0f} s")
            finally:
                child.kill()
            if answers and isinstance(answers[0], Surveyed):
                return answers[0]
        return Surveyed(None, "every process that tried to use it died")

    async def open_rendezvous(self, epoch: int, address: str | None) -> tuple[str, int] | None:
        group = self._groups.setdefault(epoch, _LocalGroup())
        if address is None:
            group.rendezvous = memfd_create("rankguard-exchange")
            return None
        listener = socket.create_server((address, 0))
        port = listener.getsockname()[1]
        group.rendezvous = listener.detach()
        return address, port

    async def start_rank(self, launch: Launch, memory_id: int) -> int | None:
        if memory_id != self._memory_id:
            await self.release_memory()
            self._memory_id = memory_id
        group = self._groups.setdefault(launch.epoch, _LocalGroup())
        kept = self._memory[launch.rank]
        if launch.memory_share and "cache" in kept:
            os.close(kept.pop("cache"))  # The group is yet to agree on a size.

        def keep(child: Child, _message: Message, descriptors: Descriptors) -> None:
            for name, descriptor in descriptors.items():
                if child.is_abandoned or name in kept or memory_id != self._memory_id:
                    os.close(descriptor)
                    child.kill()  # It would go on with memory that no later group maps.
                else:
                    kept[name] = descriptor
            with suppress(OSError):
                keeper_link.send(child.link, Keep())

        descriptors = dict(kept)
        if group.rendezvous is not None and (launch.rank == 0 or not launch.rendezvous_address):
            descriptors["rendezvous"] = group.rendezvous
        child = group.ranks[launch.rank] = Child(keep)
        await self._zygote.fork(child, RunRank(launch, self._layout_version), descriptors)
        return child.pid

    async def wait_for_exit(self, epoch: int, rank: int) -> int | None:
        child = self._ranks(epoch).get(rank)
        if not child:
            return None
        await child.ended.wait()
        return child.exit_code

    async def signal_rank(self, epoch: int, rank: int, number: int) -> None:
        if child := self._ranks(epoch).get(rank):
            child.signal(number)

    async def collect_stacks(self, epoch: int) -> dict[int, str]:
        ranks = self._ranks(epoch)
        for child in ranks.values():
            child.signal(signal.SIGUSR1)
            child.signal(signal.SIGCONT)  # A frozen rank handles the first signal before it runs anything else.
        with suppress(TimeoutError):
            async with asyncio.timeout(STACK_SECONDS):
                while not all(_has_written_stacks(child) for child in ranks.values()):
                    await asyncio.sleep(POLL_SECONDS)
        return {rank: _main_thread_first(child.stacks()) for rank, child in ranks.items()}

    async def fence(self, epoch: int) -> list[int]:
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
        return [rank for rank, child in forked.items() if not child.ended.is_set()]

    async def release_memory(self) -> None:
        for descriptors in self._memory.values():
            for descriptor in descriptors.values():
                os.close(descriptor)
        self._memory.clear()
        self._memory_id = None

    async def close(self) -> None:
        await asyncio.gather(*(self.fence(epoch) for epoch in list(self._groups)))
        await self._zygote.close(FENCE_SECONDS)
        await self.release_memory()

    def _ranks(self, epoch: int) -> dict[int, Child]:
        return dict(self._groups[epoch].ranks) if epoch in self._groups else {}


def _main_thread_first(stacks: str) -> str:
    return "\n\n".join(sorted(stacks.strip().split("\n\n"), key=lambda stack: " in _beat" in stack))


def _has_written_stacks(child: Child) -> bool:
    """The main thread's stack comes last, and every rank's begins in the zygote's module."""
    return not child.pid or child.ended.is_set() or "in _run_module_as_main" in child.stacks()
