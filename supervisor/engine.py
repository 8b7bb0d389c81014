"""The step loop: keeps two steps in flight on the active group, and commits each one when all ranks agree."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from rankguard.rpc.messages import Result, Step
from rankguard.scheduler.request import FinishReason, Output, Request, RequestError
from rankguard.scheduler.scheduler import Plan, Scheduler
from rankguard.scheduler.suspects import Suspects
from rankguard.spec.deployment import BLOCK_TOKENS, Deployment
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.clock import RunClock
from rankguard.supervisor.detection import Verdict, judge_result, judge_step
from rankguard.supervisor.group import Group
from rankguard.supervisor.interface import Consumer
from rankguard.supervisor.pace import StallDeadline, StepBudget, Work, measure_work
from rankguard.supervisor.telemetry.metrics import Metrics

STEPS_IN_FLIGHT = 2
# The kernel's out-of-memory killer looks like any other kill, so a request's last chance comes in small steps.
LAST_CHANCE_TOKENS = 16


@dataclass(slots=True)
class Flight:
    id: int
    plan: Plan
    work: Work
    started_at: float
    results: dict[int, Result] = field(default_factory=dict)


@dataclass
class Lesson:
    repeated: bool  # It struck requests that had not yet got past an earlier fault, so one of them may be the cause.
    convicted: bool = False
    tokens_to_recompute: int = 0


class Engine:
    def __init__(
        self,
        settings: Settings,
        deployment: Deployment,
        clock: RunClock,
        metrics: Metrics,
        on_commit: Callable[[], None],
    ) -> None:
        self.scheduler = Scheduler(
            num_blocks=deployment.num_blocks,
            max_num_seqs=deployment.max_num_seqs,
            max_logit_rows=deployment.max_logit_rows,
            prefix_caching=settings.enable_prefix_caching,
        )
        self.max_model_len = deployment.max_model_len
        self.group: Group | None = None
        self.consumers: dict[Request, Consumer] = {}
        self._flights: deque[Flight] = deque()
        self._step_ids = count()
        self._suspects = Suspects()
        self._fatal_tokens = 0  # The size of the last step that a suspect died in.
        self._budget = StepBudget(deployment.max_step_tokens)
        self._deadline = StallDeadline(settings.stall_timeout)
        self._shape = deployment.shape
        self._clock = clock
        self._metrics = metrics
        self._on_commit = on_commit

    def attach(self, group: Group) -> None:
        self.group, group.on_result = group, self._hear
        self.advance()

    def detach(self) -> list[Plan]:
        """Rolls back to the last commit, and returns the steps that were lost."""
        self.group = None
        lost = [flight.plan for flight in self._flights]
        self._flights.clear()
        self.scheduler.roll_back()
        return lost

    def learn_from(self, verdict: Verdict, lost: list[Plan]) -> Lesson:
        """Changes the next steps so that the fault cannot come back for ever."""
        positions = {r: segment.stop for plan in lost for r, segment in zip(plan.requests, plan.segments, strict=True)}
        if verdict.bad_segments and lost[0].segments:
            positions = {lost[0].requests[index]: lost[0].segments[index].stop for index in verdict.bad_segments}
        lesson = Lesson(repeated=self._suspects.repeats(positions))
        largest_step = max((plan.tokens for plan in lost), default=0)
        if verdict.cause == "out_of_memory" and largest_step > 1:
            self._budget.shrink(largest_step, self._clock.now())
            return lesson
        self._fatal_tokens = largest_step or self._fatal_tokens
        if lesson.repeated and verdict.cause == "stalled":
            self._deadline.lengthen()
        may_be_a_request = lost and verdict.cause not in ("device_lost", "host_lost")
        if may_be_a_request and (guilty := self._suspects.note_death(positions)):
            message = f"this request was stopped because it fails every group that runs it ({verdict.cause})"
            self.finish(guilty, "error", RequestError(500, message, retry=False))
            lesson.convicted = True
        if verdict.cache_is_suspect:
            lesson.tokens_to_recompute = self.scheduler.replay(self.scheduler.running)
        elif lesson.repeated and verdict.bad_segments:
            lesson.tokens_to_recompute = self.scheduler.replay(positions)
        return lesson

    def use_empty_cache(self, deployment: Deployment) -> int:
        """Returns the tokens to recompute. A request that the new cache could never hold is failed."""
        recomputed = self.scheduler.resize(deployment.num_blocks)
        self.max_model_len = min(deployment.max_model_len, (deployment.num_blocks - 1) * BLOCK_TOKENS)
        for request in self.scheduler.unfinished():
            if error := self.refusal(request):
                self.finish(request, "error", error)
        return recomputed

    def finish(self, request: Request, reason: FinishReason, error: RequestError | None = None) -> None:
        if not request.finished:
            self.scheduler.finish(request)
            self._deliver(Output(request, finish_reason=reason, error=error))

    def _deliver(self, output: Output) -> None:
        request = output.request
        reason = "stop" if self.consumers[request].consume(output) else output.finish_reason
        if reason:
            self.scheduler.finish(request)
            del self.consumers[request]
            self._metrics.note_finish(request, reason)

    def refusal(self, request: Request) -> RequestError | None:
        length = request.prompt_length + request.max_tokens
        if length <= self.max_model_len:
            return None
        message = (
            f"this request needs room for {length} tokens, and the devices that still work hold {self.max_model_len}"
        )
        return RequestError(503, message, retry=True)

    def advance(self) -> None:
        group = self.group
        if not group or group.verdict:
            return
        if self._suspects.any:
            had_last_chance = self._suspects.is_last_chance
            self._suspects.clear_survivors()
            if had_last_chance and not self._suspects.is_last_chance and self._fatal_tokens > LAST_CHANCE_TOKENS:
                self._budget.shrink(self._fatal_tokens, self._clock.now())
            if not self._suspects.any:
                self._deadline.relax()
        # With suspects about, a death must point at one step.
        while len(self._flights) < (1 if self._suspects.any else STEPS_IN_FLIGHT) and (plan := self._plan()):
            self._send(group, plan)
        deadlines = (self._deadline.seconds_for(flight.work) for flight in self._flights)
        group.stall_seconds = max(deadlines, default=None)

    def _plan(self) -> Plan | None:
        if self._suspects.probe_next:
            return self.scheduler.plan_probe()
        budget = min(self._budget.tokens, LAST_CHANCE_TOKENS) if self._suspects.is_last_chance else self._budget.tokens
        return self.scheduler.plan(budget, self._suspects.on_trial)

    def _send(self, group: Group, plan: Plan) -> None:
        step_id, now = next(self._step_ids), self._clock.now()
        for request, segment in zip(plan.requests, plan.segments, strict=True):
            if request.constrained and segment.samples:
                segment.allowed = self.consumers[request].allowed_tokens()
        group.send(Step(group.epoch, step_id, plan.admissions, plan.segments))
        if not self._flights:
            group.moved_at = now
        work = measure_work(self._shape, plan.segments, plan.tokens, plan.logit_rows)
        self._flights.append(Flight(step_id, plan, work, now))
        if plan.admissions:
            self._metrics.note_scheduled(plan.requests, time.monotonic())

    def _hear(self, result: Result) -> None:
        flight = next((flight for flight in self._flights if flight.id == result.step), None)
        group = self.group
        if not flight or not group:
            return
        if verdict := judge_result(result, self._shape.collectives_per_step, flight.started_at):
            group.fail(verdict)
            return
        flight.results[result.rank] = result
        # Each rank answers in order, so the step that this completes is the oldest.
        if len(flight.results) == len(group.members):
            results = [flight.results[rank] for rank in range(len(group.members))]
            if verdict := judge_step(results, flight.started_at):
                group.fail(verdict)
            else:
                self._commit(results)

    def _commit(self, results: list[Result]) -> None:
        flight, now = self._flights.popleft(), self._clock.now()
        self._deadline.note_step(flight.work, now - flight.started_at)
        self._budget.note_step(now)
        if self._flights:
            self._flights[0].started_at = now
        if not flight.plan.segments:
            self._suspects.note_probe_passed()
        outputs = self.scheduler.commit(results[0])
        self._metrics.note_step(results, [each.request for each in outputs if each.token is not None], time.monotonic())
        for output in outputs:
            self._deliver(output)
        self._on_commit()
        self.advance()
