"""Gets each step its grammar masks, which threads make while the device works. A step waits only briefly for them.

A request whose mask is late sits out: the step samples for it with no mask, the commit drops that sample, and the
request joins no step until the mask has come. Its consumer thus gets no token while a thread is asking it for a mask.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

from rankguard.scheduler.request import Request
from rankguard.scheduler.scheduler import Plan
from rankguard.supervisor.interface import Consumer
from rankguard.supervisor.mask_threads import Job, MaskThreads, Outcome
from rankguard.supervisor.telemetry.metrics import Metrics

LEAST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.003, 0.025
# The event loop blocks this long for masks. A few ordinary masks are done by then, and so reach the ranks before the
# writes to clients, which would otherwise keep a card waiting.
BLOCKING_SECONDS = 0.001
LATE_TO_LAG = 2  # After so many late masks in a row, no step waits for a request until one of its masks is timely.


@dataclass(slots=True)
class _MaskOrder:
    length: int  # The request's length when the masks were asked for.
    drafts: tuple[int, ...]
    due: float
    late_before: int  # How many masks in a row were late before these.
    masks: list[bytes] | None = None
    is_late: bool = False


class MaskSupply:
    def __init__(
        self,
        consumers: Mapping[Request, Consumer],
        metrics: Metrics,
        fail: Callable[[Request, Exception], None],
        advance: Callable[[], None],
    ) -> None:
        self._consumers = consumers
        self._metrics = metrics
        self._fail = fail
        self._advance = advance
        self._loop = asyncio.get_running_loop()
        self._threads = MaskThreads()
        self._orders: dict[Request, _MaskOrder] = {}  # Each request's latest.
        self._sitting_out: set[Request] = set()
        self._wait_seconds = LEAST_WAIT_SECONDS
        self._awaited: set[Request] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._then: Callable[[], None] = lambda: None

    def are_in_hand(self, plan: Plan) -> bool:
        return not any(plan.segments[index].drafts for index in plan.constrained) and all(
            self._ready_masks(plan.requests[index]) for index in plan.constrained
        )

    def drop_slow_drafts(self, plan: Plan) -> None:
        for index in plan.constrained:
            if plan.segments[index].drafts and self._lags(plan.requests[index]):
                plan.keep_drafts(plan.requests[index], plan.segments[index], 0)

    def gather(self, plan: Plan, step_seconds: float, then: Callable[[], None]) -> None:
        """Starts the oldest step's masks. Calls `then` when all are ready, or the device is about to need them."""
        self._wait_seconds = min(max(LEAST_WAIT_SECONDS, step_seconds / 2), LONGEST_WAIT_SECONDS)
        wanted = {plan.requests[index]: plan.segments[index].drafts for index in plan.constrained}
        wanted = {r: drafts for r, drafts in wanted.items() if not r.finished and (drafts or not self._ready_masks(r))}
        if not wanted:
            then()
            return
        self._awaited, self._then = set(wanted), then
        self._timer = self._loop.call_later(self._wait_seconds, self._time_out)
        self._order({request: drafts for request, drafts in wanted.items() if not self._is_being_made(request)})
        self._threads.collect(BLOCKING_SECONDS)

    def take(self, plan: Plan) -> dict[int, bytes]:
        """Returns the masks by segment index. Drops drafts that lack one, and notes segments that have none."""
        taken = {}
        for index in plan.constrained:
            request, segment = plan.requests[index], plan.segments[index]
            masks = self._ready_masks(request)
            if masks and self._orders[request].drafts != segment.drafts:
                masks = masks[:1]
            if segment.drafts:
                plan.keep_drafts(request, segment, max(0, len(masks) - 1))
            if masks:
                taken[index] = b"".join(masks)
            elif not request.finished:
                plan.unmasked.add(request)
            if not request.finished and (not masks or self._lags(request)):
                request.sits_out = True
                self._sitting_out.add(request)
        return taken

    def review(self, requests: Iterable[Request] | None = None) -> None:
        """After a commit or a roll-back, a request that sits out rejoins if its mask is ready, or else orders it."""
        wanted: dict[Request, tuple[int, ...]] = {}
        for request in list(self._sitting_out if requests is None else requests):
            if request.samples_in_flight or self._is_being_made(request):
                continue
            if request.constrained and not self._ready_masks(request):
                wanted[request] = ()
            else:
                request.sits_out = False
                self._sitting_out.discard(request)
        self._order(wanted)

    def stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._awaited = None, set()

    def forget(self, request: Request) -> None:
        self._orders.pop(request, None)
        self._sitting_out.discard(request)

    def _ready_masks(self, request: Request) -> list[bytes]:
        order = self._orders.get(request)
        return order.masks if order and order.masks and order.length == len(request.tokens) else []

    def _is_being_made(self, request: Request) -> bool:
        return (order := self._orders.get(request)) is not None and order.masks is None

    def _lags(self, request: Request) -> bool:
        return (order := self._orders.get(request)) is not None and _late_in_a_row(order) >= LATE_TO_LAG

    def _order(self, wanted: Mapping[Request, tuple[int, ...]]) -> None:
        jobs, due = [], self._loop.time() + self._wait_seconds
        for request, drafts in wanted.items():
            late = _late_in_a_row(self._orders[request]) if request in self._orders else 0
            self._orders[request] = _MaskOrder(len(request.tokens), drafts, due, late)
            work = partial(_make, request, self._consumers[request], drafts)
            jobs.append((request.history, Job(work, partial(self._receive, request))))
        if jobs:
            self._threads.submit(jobs)

    def _receive(self, request: Request, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            if not request.finished:
                self._fail(request, outcome)
        elif order := self._orders.get(request):
            order.masks = outcome
            order.is_late = request not in self._awaited and self._loop.time() > order.due
            self._metrics.late_masks += order.is_late
        if request in self._awaited:
            self._awaited.remove(request)
            if not self._awaited:
                self.stop_waiting()
                self._then()
        elif request in self._sitting_out:
            self.review([request])
            self._advance()

    def _time_out(self) -> None:
        timer = self._timer
        self._threads.collect()  # Masks may have finished while the loop was too busy to notice.
        if self._timer is timer:
            self.stop_waiting()
            self._then()


def _late_in_a_row(order: _MaskOrder) -> int:
    return order.late_before + 1 if order.is_late else 0


def _make(request: Request, consumer: Consumer, drafts: tuple[int, ...]) -> list[bytes]:
    if request.finished:
        return []
    return [consumer.allowed_tokens(), *(consumer.allowed_after(drafts) if drafts else ())]
