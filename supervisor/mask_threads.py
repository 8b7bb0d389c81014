"""The threads that make grammar masks, and the order in which they take requests.

A mask takes from microseconds to many seconds, and cannot be interrupted. So requests are sorted into lanes by what
their recent masks cost, and a thread whose mask takes too long for its lane is replaced by a new thread. Within a lane,
requests get equal time. A request's choices share a lexer and its lock, so they use one thread at a time.
"""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from threading import Condition
from weakref import WeakKeyDictionary

from rankguard.scheduler.request import History

LANE_SECONDS = (0.004, 0.04, inf)  # The longest mask that belongs in each lane.
MOST_THREADS = 64  # This includes threads that were replaced, and still work on their last mask.

Outcome = list[bytes] | Exception


@dataclass(slots=True)
class Job:
    work: Callable[[], list[bytes]]
    done: Callable[[Outcome], None]  # Called on the event loop.


@dataclass(eq=False, slots=True)
class _JobQueue:
    """One HTTP request's jobs. While there are any, the queue waits in a lane, or a thread works on its first job."""

    jobs: deque[Job] = field(default_factory=deque)
    seconds: float = 0.0  # A moving average of its masks' processor time.


@dataclass(eq=False, slots=True)
class _Lane:
    longest: float
    waiting: list[tuple[float, int, _JobQueue]] = field(default_factory=list)  # A heap.
    busy_since: dict[object, float] = field(default_factory=dict)  # For each of its threads.


class MaskThreads:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pool = ThreadPoolExecutor(MOST_THREADS, "masks")
        # More threads would only wait for the GIL.
        self._threads_per_lane = min(4, max(1, len(os.sched_getaffinity(0)) // 8))
        self._queues: WeakKeyDictionary[History, _JobQueue] = WeakKeyDictionary()
        self._timer: asyncio.TimerHandle | None = None
        self._lock = Condition()  # Guards the fields below, and those of each job queue.
        self._lanes = [_Lane(longest) for longest in LANE_SECONDS]
        self._arrivals = count()
        self._finished: list[tuple[Job, Outcome]] = []

    def submit(self, jobs: list[tuple[History, Job]]) -> None:
        with self._lock:
            for history, job in jobs:
                queue = self._queues.get(history) or self._queues.setdefault(history, _JobQueue())
                queue.jobs.append(job)
                if len(queue.jobs) == 1:
                    self._enqueue(queue)
        self._start_threads()

    def collect(self, wait_seconds: float = 0) -> None:
        """Calls `done` for the jobs that have finished. First waits up to `wait_seconds` for the quickest lane."""
        with self._lock:
            self._lock.wait_for(lambda: not self._lanes[0].busy_since, wait_seconds)
            finished, self._finished = self._finished, []
        for job, outcome in finished:
            job.done(outcome)
        self._start_threads()

    def _enqueue(self, queue: _JobQueue) -> None:
        """Fair queuing: a queue is due when its mask would be done if twice as many as now wait shared a thread."""
        lane = next(lane for lane in self._lanes if queue.seconds <= lane.longest)
        due = time.monotonic() + 2 * queue.seconds * len(lane.waiting)
        heappush(lane.waiting, (due, next(self._arrivals), queue))

    def _start_threads(self) -> None:
        now, new_threads = time.monotonic(), []
        with self._lock:
            for lane in self._lanes:
                if lane.waiting:
                    lane.busy_since = {key: at for key, at in lane.busy_since.items() if now - at <= lane.longest}
                    for _ in range(min(len(lane.waiting), self._threads_per_lane - len(lane.busy_since))):
                        lane.busy_since[thread := object()] = inf  # A thread is not replaced before it starts.
                        new_threads.append((lane, thread))
            watched = [lane.longest for lane in self._lanes[:-1] if lane.waiting]
        for lane, thread in new_threads:
            self._pool.submit(self._serve, lane, thread)
        if watched and not self._timer:
            self._timer = self._loop.call_later(LANE_SECONDS[0] / 2, self._watch)

    def _watch(self) -> None:
        self._timer = None
        self._start_threads()

    def _serve(self, lane: _Lane, thread: object) -> None:
        while queue := self._take(lane, thread):
            job, started = queue.jobs[0], time.thread_time()
            try:
                outcome: Outcome = job.work()
            except Exception as error:
                outcome = error
            seconds = time.thread_time() - started
            with self._lock:
                queue.seconds = (queue.seconds + seconds) / 2
                queue.jobs.popleft()
                if queue.jobs:
                    self._enqueue(queue)
                self._finished.append((job, outcome))
                is_first = len(self._finished) == 1
            if is_first and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(self.collect)

    def _take(self, lane: _Lane, thread: object) -> _JobQueue | None:
        with self._lock:
            if thread in lane.busy_since and lane.waiting and not self._loop.is_closed():
                lane.busy_since[thread] = time.monotonic()
                return heappop(lane.waiting)[2]
            lane.busy_since.pop(thread, None)
            self._lock.notify()
            return None
