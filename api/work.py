"""Work that would hold up the event loop runs in threads, and ends early if nobody waits for it any more."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from threading import Event
from typing import TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_abandoned: ContextVar[Event | None] = ContextVar("abandoned", default=None)
_working: set[Event] = set()  # One for each job that a thread is running.
_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


class Workers:
    """Large jobs share one thread, so they never delay a small job, and only one of them fills memory at a time."""

    def __init__(self, name: str, threads: int, large_above: int) -> None:
        self._small = ThreadPoolExecutor(threads, name)
        self._large = ThreadPoolExecutor(1, f"large-{name}")
        self._large_above = large_above

    async def run(self, work: Callable[[], T], size: int) -> T:
        abandoned, job = Event(), [work]

        def call() -> T:
            _abandoned.set(abandoned)
            _working.add(abandoned)
            try:
                return job.pop()()
            finally:
                _working.remove(abandoned)

        threads = self._large if size > self._large_above else self._small
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, call)
        finally:
            abandoned.set()
            # A cancelled call stays in the executor's queue, and must not keep a request's body alive there.
            job.clear()


async def wait_for_turn() -> None:
    """Yields between two pieces of work on the event loop. Only one waiter continues in each turn of the loop."""
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)


def threads_are_working() -> bool:
    return bool(_working)


def stop_if_abandoned() -> None:
    """Raises if nobody waits for the running job any more. A job calls this between two pieces of its work."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise asyncio.CancelledError
