"""Blame: finds the request that kills every group that runs it, by elimination, while the others go on.

A suspect is a request that was in a step that died. A trial is a step that holds suspects alone. The control is a
request that the server makes up, to show that a group works without them.

    a suspect that                                           then
    dies for the first time                                  is retried as it was
    dies again at the same tokens                            runs in trials: the newest alone, the others in halves
    dies alone, in a small step                              waits for the control, and for the group to live a while
    dies there again after that wait                         gets a strike. The fourth convicts it, with a 500
    gets past the tokens where it died                       runs in ordinary steps again
    gets further than ever before, or ends                   is forgotten
    keeps dying, and gets no further for --recovery-timeout  gets a 503

Invariants:
1. A request is convicted only if it dies alone, in a small step, at one position, STRIKES_TO_CONVICT times, with the
   control passing before each. The control verifies the weights too.
2. A search for a culprit holds back only the suspects and the other choices of their HTTP requests, and leaves no
   limit behind.
3. While the control is due, no client's step is planned.
4. No request dies for ever: one that keeps dying and gets no further for --recovery-timeout gets a 503.
"""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from rankguard.scheduler.request import History, Request, RequestError
from rankguard.scheduler.scheduler import Plan, StepRule
from rankguard.supervisor import events as ev
from rankguard.supervisor.detection import Verdict

# A lone suspect's steps are this small, since the kernel's out-of-memory killer looks like any other kill, but spares
# small steps.
TRIAL_TOKENS = 16
STRIKES_TO_CONVICT = 4
DEATHS_TO_GIVE_UP = 3
# A signal from outside can come at any moment. So such a death is a strike only if the group had lived this many times
# as long as the suspect's step then lasted. The wait grows with each strike, so that no periodic killer can match it.
UPTIME_FACTOR, UPTIME_GROWTH, LEAST_UPTIME_SECONDS = 10, 1.25, 0.25
MAX_PATIENCE, MAX_PATIENCE_WITH_CONTROL = 4, 16


class Suspect(Struct, frozen=True, kw_only=True):
    # Where it died.
    start: int  # The request died computing the tokens in [start, stop).
    stop: int
    deaths: int = 0  # In that range. 0 once the request has got past it.

    # How long it has been stuck.
    furthest: int  # The request's `furthest` at `stuck_since`.
    stuck_since: float
    deaths_while_stuck: int = 1  # At any position.

    # Its trials.
    max_trial_batch_size: int = 0  # The most requests in a trial that it leads. 0 while it runs in ordinary steps.
    max_trial_tokens: int = TRIAL_TOKENS  # For a trial that holds it alone.
    leader: Request | None = None  # Another choice that died with it. The leader is tried first, being likely alike.
    min_uptime: float = 0.0  # Set once it has died alone: how long a group must live before the next trial.
    strikes: int = 0

    # The size of steps.
    failed_step_tokens: int = 0  # The size of the last large step that it died in.
    max_step_tokens: int = 0  # Set if small steps got it past what killed it in a large one. Lasts for its prompt.
    budget_before_oom: int = 0  # The token budget before it ran out of memory.


class Blame(Struct, kw_only=True):
    recovery_timeout: float
    suspects: Mapping[Request, Suspect] = {}  # In the order of their turns.
    trial_was_last: bool = False  # Trials take turns with ordinary steps.
    killed_from_outside: bool = False  # If so, no group may live long, and the next trial does not wait for one to.
    patience: int = 1  # Multiplies the stall deadline.
    control_due: bool = False
    control_passed: bool = False  # In the group that serves.

    @property
    def is_searching(self) -> bool:
        return bool(self.suspects) or self.control_due

    # What a step may hold

    def step_rules(self, budget: int, uptime: float, standby_is_coming: bool) -> list[StepRule]:
        """`budget` is the token budget, and `uptime` is how long the group has served."""
        if self.control_due:
            return [control_rule(budget, self.patience)]
        isolated = {request: suspect for request, suspect in self.suspects.items() if suspect.max_trial_batch_size}
        ordinary = StepRule(
            min([budget, *(suspect.max_step_tokens or budget for suspect in self.suspects.values())]),
            stop_at={request: suspect.start for request, suspect in isolated.items()},
            exclusive=any(suspect.deaths for suspect in self.suspects.values()),  # A death must point at one step.
            patience=self.patience,
        )
        if not (ready := _ready_for_trial(isolated)):
            return [ordinary]
        # Suspects that have never died alone go first, since most of them are innocent.
        first = min(ready, key=lambda request: isolated[request].min_uptime > 0)
        suspect = isolated[first]
        others = [request for request in ready if request is not first and isolated[request].max_trial_batch_size > 1]
        trial = StepRule(
            min(ordinary.tokens, suspect.max_trial_tokens) if suspect.max_trial_batch_size == 1 else ordinary.tokens,
            "trial",
            only=[first, *others][: suspect.max_trial_batch_size],
            exclusive=True,
            patience=self.patience,
        )
        if suspect.min_uptime and not self.killed_from_outside:
            # Another death is likely, so the trial also waits for the standby, which keeps the others' pause short.
            if standby_is_coming or uptime < suspect.min_uptime:
                return [ordinary]
            trial = trial if self.control_passed else control_rule(budget, self.patience)
        return [ordinary, trial] if self.trial_was_last else [trial, ordinary]

    # Steps that pass

    def note_commit(self, step: Plan) -> None:
        self.trial_was_last = step.rule.kind == "trial"

    def clear_survivors(self) -> int:
        """Forgets the suspects that have got through or ended. Returns the token budget to restore, or 0."""
        remaining, budget = {}, 0
        for request, suspect in self.suspects.items():
            if request.finished:
                if suspect.deaths and request.furthest < suspect.stop:
                    budget = max(budget, suspect.budget_before_oom)  # The need for that memory has ended with it.
                continue
            if suspect.deaths and request.computed >= suspect.stop:
                small_steps_helped = suspect.max_trial_batch_size == 1 and suspect.failed_step_tokens > 2 * TRIAL_TOKENS
                limit = suspect.failed_step_tokens // 2 if small_steps_helped else suspect.max_step_tokens
                suspect = replace(suspect, deaths=0, max_trial_batch_size=0, max_step_tokens=limit)
            limits_steps = suspect.max_step_tokens and request.computed < request.prompt_length
            if suspect.deaths or limits_steps or request.furthest <= suspect.furthest:
                remaining[request] = suspect
        self.suspects = remaining
        if not self.control_due and not any(suspect.deaths for suspect in remaining.values()):
            self.patience, self.killed_from_outside = 1, False
        return budget

    def forget_suspects(self) -> None:
        self.suspects = {}

    # The control

    def require_control(self) -> None:
        self.control_due = True

    def note_new_group(self) -> None:
        self.control_passed = False

    def note_passed_control(self) -> None:
        self.control_due, self.control_passed = False, True

    def note_failed_control(self, verdict: Verdict) -> None:
        """Groups fail without the suspects too, so their strikes prove nothing."""
        self.control_due = True
        self.suspects = {request: replace(suspect, strikes=0) for request, suspect in self.suspects.items()}
        if verdict.cause == "stalled":
            self.patience = min(2 * self.patience, MAX_PATIENCE_WITH_CONTROL)

    # Steps that die

    def note_failure(self, lost_steps: Sequence[Plan], verdict: Verdict) -> None:
        """The active group has failed, whatever it was running."""
        self.trial_was_last = bool(lost_steps) and lost_steps[0].rule.kind == "trial"
        if verdict.is_from_outside and not self.trial_was_last:
            self.killed_from_outside = True

    def accuse(
        self, fenced: ev.Fenced, verdict: Verdict, budget: int, serving_since: float, now: float
    ) -> list[ev.Action]:
        """Makes suspects of the clients' requests in the steps that died."""
        ranges = _fatal_ranges(fenced.lost_steps, verdict)
        accused = {
            request: _count_death(self.suspects.get(request), request, ranges[request], now) for request in ranges
        }
        repeated = [request for request, suspect in accused.items() if suspect.deaths > 1]
        if repeated and not verdict.is_from_outside:
            self.control_due = True
        if repeated and verdict.cause == "stalled":
            # The step may just be slow, and a false alarm costs as much as a fault.
            self.patience = min(2 * self.patience, MAX_PATIENCE)
        actions: list[ev.Action] = []
        if verdict.bad_segments and (twice := [request for request in repeated if accused[request].deaths == 2]):
            actions.append(ev.Replay(twice))  # The NaN may lie in these requests' caches.

        if is_lone_trial(fenced.lost_steps):
            for request, suspect in accused.items():
                accused[request] = self._count_lone_death(suspect, fenced, verdict, serving_since)
        else:
            accused = _split_into_trials(accused, repeated, max(step.tokens for step in fenced.lost_steps))
        if verdict.cause == "out_of_memory":
            for request, suspect in accused.items():
                accused[request] = replace(suspect, budget_before_oom=suspect.budget_before_oom or budget)
        self.suspects = {request: each for request, each in self.suspects.items() if request not in accused} | accused
        return actions + self._end_hopeless(accused, verdict, now)

    def _count_lone_death(self, suspect: Suspect, fenced: ev.Fenced, verdict: Verdict, serving_since: float) -> Suspect:
        self.killed_from_outside, step = False, fenced.lost_steps[0]
        if verdict.cause == "out_of_memory" and step.tokens > 1:
            return replace(suspect, max_trial_batch_size=1, max_trial_tokens=step.tokens // 2)
        died_at = {"exited": fenced.found_at, "unresponsive": verdict.since}.get(verdict.cause, step.started_at)
        needed = UPTIME_FACTOR * (died_at - step.started_at)
        strike = self.control_passed and suspect.min_uptime > 0 and step.started_at - serving_since >= needed
        min_uptime = max(suspect.min_uptime * (UPTIME_GROWTH if strike else 1), 1.5 * needed, LEAST_UPTIME_SECONDS)
        return replace(suspect, max_trial_batch_size=1, strikes=suspect.strikes + strike, min_uptime=min_uptime)

    def _end_hopeless(self, accused: Mapping[Request, Suspect], verdict: Verdict, now: float) -> list[ev.Action]:
        actions: list[ev.Action] = []
        for request, suspect in accused.items():
            seconds = now - suspect.stuck_since
            if suspect.strikes >= STRIKES_TO_CONVICT:
                message = f"this request was stopped because it fails every group that runs it ({verdict.cause})"
                actions.append(ev.Convict(request, RequestError(500, message, retry=False)))
            elif suspect.deaths_while_stuck >= DEATHS_TO_GIVE_UP and seconds >= self.recovery_timeout:
                message = f"every group has failed before it took this request further, for {seconds:.0f} s"
                actions.append(
                    ev.FailRequests(RequestError(503, f"{message}: {verdict.detail}", retry=True), [request])
                )
        return actions


def control_rule(budget: int = TRIAL_TOKENS, patience: int = 1) -> StepRule:
    return StepRule(min(budget, TRIAL_TOKENS), "control", exclusive=True, patience=patience)


def is_lone_trial(lost_steps: Sequence[Plan]) -> bool:
    """Whether the group died in a small trial of one request."""
    oldest, tokens = lost_steps[0], max(step.tokens for step in lost_steps)
    return oldest.rule.kind == "trial" and len(oldest.requests) == 1 and tokens <= TRIAL_TOKENS


def _ready_for_trial(isolated: Mapping[Request, Suspect]) -> list[Request]:
    """One choice stands for all of an HTTP request's, so that a poison request costs no more deaths for having many."""
    reached = {request: suspect for request, suspect in isolated.items() if request.computed >= suspect.start}
    died_alone = {request.history: request for request, suspect in reached.items() if suspect.min_uptime}
    return [
        request
        for request, suspect in reached.items()
        if (died_alone[request.history] is request if request.history in died_alone else suspect.leader not in reached)
    ]


def _fatal_ranges(lost_steps: Sequence[Plan], verdict: Verdict) -> dict[Request, range]:
    """Returns the tokens of each request that may have caused the death."""
    ranges: dict[Request, range] = {}
    for step in lost_steps[:1] if verdict.bad_segments else lost_steps:
        for index, (request, segment) in enumerate(zip(step.requests, step.segments, strict=True)):
            if not request.finished and (index in verdict.bad_segments or not verdict.bad_segments):
                ranges[request] = range(ranges.get(request, segment).start, segment.stop)
    return ranges


def _count_death(old: Suspect | None, request: Request, tokens: range, now: float) -> Suspect:
    new = Suspect(start=tokens.start, stop=tokens.stop, deaths=1, furthest=request.furthest, stuck_since=now)
    if not old:
        return new
    if old.furthest == request.furthest:
        new = replace(new, stuck_since=old.stuck_since, deaths_while_stuck=old.deaths_while_stuck + 1)
    if not old.deaths or new.stop <= old.start or new.start >= old.stop:  # A death elsewhere starts a new search.
        return replace(new, max_step_tokens=old.max_step_tokens)
    if new.start != old.start:  # Strikes count at one position only.
        old = replace(old, start=new.start, strikes=0, min_uptime=0)
    old = replace(old, furthest=new.furthest, stuck_since=new.stuck_since, deaths_while_stuck=new.deaths_while_stuck)
    return replace(old, stop=max(new.stop, old.stop), deaths=old.deaths + 1)


def _split_into_trials(accused: dict[Request, Suspect], repeated: list[Request], tokens: int) -> dict[Request, Suspect]:
    """Sizes the trials of those that died again: the newest HTTP request goes alone, and the others in halves."""
    leaders: dict[History, Request] = {}  # The choices of one HTTP request share a history.
    for request in (*repeated, *accused):
        leaders.setdefault(request.history, request)
    split = {}
    for request, suspect in accused.items():
        if request is not leaders[request.history]:
            leader, size = leaders[request.history], len(accused) // 2
        elif request.history is next(reversed(accused)).history:
            leader, size = None, 1
        else:
            leader, size = None, max(1, len(leaders) // 2)
        size = size if suspect.deaths > 1 else 0
        split[request] = replace(suspect, max_trial_batch_size=size, leader=leader, failed_step_tokens=tokens)
    return split
