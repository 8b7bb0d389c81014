"""Every recovery decision. `decide` takes the state and an event, and returns the next state and the actions to take.
`step_rules` says what the next step may hold. Both are pure: they do no I/O, read no clock and change no argument.

Every fault has one cure: fence the group, let another take over, and go on from the last commit.

Invariants:
1. Steps go to one group at most, and only in SERVING.
2. A group is activated only once the one before it is fenced. That is what makes the kept KV cache safe.
3. No group is started, and no memory is let go, while any group is being fenced.
4. A cache that a crashed rank could write is never read again.
5. A request is convicted only if it dies alone, in a small step, at one position, STRIKES_TO_CONVICT times, with the
   weights verified and the control passing before each. The control is a request that the server makes up.
6. A device is set aside only if it cannot be reached, or if it fails to start a rank or to run the control, twice in
   a row. Kills and freezes never count. It returns only when the control passes on it.
7. A search for a culprit holds back only the suspects and their fellow choices, and leaves no limit behind.
8. Damaged weights are loaded again, and only from the files that the first group read.
9. Every request ends: one that no group takes further for --recovery-timeout gets a 503.
10. CUDA graphs are proven only on an empty cache.
11. A part that fails its proof (a family of graphs, NVLS or the small all-reduce) is left out by every rank of every
    later group, in any placement. No device or request takes the blame for it.
"""

from collections.abc import Iterator, Mapping
from copy import copy
from enum import Enum, auto
from logging import ERROR, INFO, WARNING

from msgspec import Struct
from msgspec.structs import replace

from rankguard.scheduler.request import History, Request, RequestError
from rankguard.scheduler.scheduler import Plan, StepRule
from rankguard.spec.kernel_choices import NVLS, SMALL_ALL_REDUCE, Fallback, KernelChoices, SmallAllReduce
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor import events as ev
from rankguard.supervisor.cluster import Device, Placement
from rankguard.supervisor.detection import Verdict
from rankguard.supervisor.telemetry.status import RecoveryKind

Actions = Iterator[ev.Action]


class Phase(Enum):
    DOWN = auto()  # No group has the turn. → STARTING, or PLACING if the devices have changed.
    PLACING = auto()  # The model is being fitted onto the devices that work. → DOWN, or NO_ROOM.
    NO_ROOM = auto()  # It fits nowhere. → DOWN, when a device returns.
    STARTING = auto()  # The group whose turn it is is not ready yet. → SERVING, or FENCING.
    SERVING = auto()  # → FENCING, on a verdict or to grow.
    FENCING = auto()  # Its ranks are being killed. → DOWN.


FIRST_START_ATTEMPTS = 5
# Failures with no commit before restarts back off, and the longest wait. Whoever sends kills sets their pace.
BACK_OFF_AFTER_FAULTS, BACK_OFF_AFTER_KILLS = (4, 10), (20, 1)
IDLE_RECOVERY_SECONDS = 1.0  # With no step to commit, a group proves itself by living this long.
STANDBY_DELAY_SECONDS = 0.25  # Forking at once would take the cores from the first steps after a failover.

TRIAL_TOKENS = 16  # The kernel's out-of-memory killer looks like any other kill, and spares small steps.
STRIKES_TO_CONVICT = 4
SETBACKS_TO_GIVE_UP = 3
# A signal from outside strikes at any moment. So such a death is a strike only if the group had lived this many times
# as long as the suspect's step then lasted. The wait grows with each strike, so that no periodic killer can match it.
QUIET_FACTOR, QUIET_GROWTH, LEAST_QUIET_SECONDS = 10, 1.25, 0.25
MOST_PATIENCE, MOST_PATIENCE_WITH_CONTROL = 4, 16  # Multiples of the stall deadline.

CONTROL_FAILURES_TO_SET_ASIDE = 2
CONTROL_FAILURES_TO_REFUSE = 3
RELAPSE_SECONDS = 600.0

REGROWTH, FIRST_REGROWTH_SECONDS, LONGEST_REGROWTH_SECONDS = 1.25, 10.0, 600.0


class Suspect(Struct, frozen=True, kw_only=True):
    """A request that was in a step that died. It is forgotten once it has got past that step, and further than ever."""

    start: int  # It died computing tokens in [start, stop).
    stop: int
    deaths: int = 0  # In that range. 0 once it has got past it.
    furthest: int  # How far it had ever come at `stuck_since`.
    stuck_since: float
    setbacks: int = 1  # Its deaths since then, wherever they were.
    company: int = 0  # The most requests that may share its trial. 0 while it runs in ordinary steps.
    follows: Request | None = None  # A fellow choice that died with it, and is tried first. They are likely alike.
    trial_tokens: int = TRIAL_TOKENS
    quiet_seconds: float = 0.0  # Set when it has died alone: how long a group must live before it is tried again.
    strikes: int = 0
    fatal_tokens: int = 0  # The size of the last large step that it died in.
    step_cap: int = 0  # Set when it survived in small steps what killed it in a large one. It ends with its prompt.
    step_tokens_before: int = 0  # The size of steps before it ran out of memory.


class Absence(Struct, frozen=True):
    reason: str
    examine_at: float | None  # None while it is being examined.
    failed_examinations: int = 0


class State(Struct, kw_only=True):
    """Its mappings are replaced and never changed, so a shallow copy is a snapshot."""

    settings: Settings
    devices: tuple[Device, ...]
    phase: Phase = Phase.DOWN
    placement: Placement | None
    outgrown: bool = False  # A device has returned that makes a larger group.
    cache_of: int | None = None  # The placement whose memory the scheduler's blocks stand for.
    files_checksum: int | None = None  # Of the checkpoint that the first group read.
    reloading: bool = False  # The placement was given up only for its damaged weights.
    left_out: Mapping[str, str] = {}  # The parts that groups failed to prove, and why.

    last_epoch: int = 0
    active: int | None = None  # The group whose turn it is.
    kind: RecoveryKind = "restart"
    served_epoch: int = 0
    serving_since: float = 0.0
    fencing: frozenset[int] = frozenset()
    standby: int | None = None
    standby_ready: ev.GroupReady | None = None
    standby_at: float = 0.0
    standby_failures: int = 0

    failures: int = 0  # Since the last commit.
    down_since: float | None = None  # The first of those.
    start_at: float = 0.0
    last_detail: str = "it is still starting"
    refusal: str | None = None  # Why no working group is to be expected soon. New requests are refused meanwhile.

    suspects: Mapping[Request, Suspect] = {}  # In the order of their turns.
    trial_was_last: bool = False
    killed_from_outside: bool = False  # No group may live long, so the next trial does not wait for that.
    patience: int = 1
    control_due: bool = False
    control_passed: bool = False  # In this group.
    control_failures: tuple[Device | None, ...] = ()  # Who was at fault in each, since it last passed.

    aside: Mapping[Device, Absence] = {}
    returns: Mapping[Device, tuple[float, int]] = {}  # When each came back, and after how many quick relapses.

    most_step_tokens: int
    step_tokens: int
    resized_at: float = 0.0
    regrowth_seconds: float = FIRST_REGROWTH_SECONDS
    regrowing: bool = False

    @property
    def sound(self) -> list[Device]:
        return [device for device in self.devices if device not in self.aside]


def first_state(settings: Settings, devices: list[Device], placement: Placement) -> State:
    tokens = placement.deployment.max_step_tokens
    return State(
        settings=settings, devices=tuple(devices), placement=placement, most_step_tokens=tokens, step_tokens=tokens
    )


def decide(state: State, event: ev.Event, now: float) -> tuple[State, list[ev.Action]]:
    s = copy(state)
    return s, [*_react(s, event, now), *_proceed(s, now)]


def step_rules(s: State, now: float) -> list[StepRule]:
    """What the next step may hold. The first rule that finds any work counts."""
    if not s.suspects and not s.control_due:
        return [StepRule(s.step_tokens)]
    control = StepRule(min(s.step_tokens, TRIAL_TOKENS), "control", exclusive=True, patience=s.patience)
    if s.control_due:
        return [control]
    tokens = min(suspect.step_cap or s.step_tokens for suspect in s.suspects.values())
    isolated = {request: suspect for request, suspect in s.suspects.items() if suspect.company}
    ordinary = StepRule(
        min(tokens, s.step_tokens),
        stop_at={request: suspect.start for request, suspect in isolated.items()},
        exclusive=any(suspect.deaths for suspect in s.suspects.values()),  # A death must point at one step.
        patience=s.patience,
    )
    # Those that have never died alone go first, since most of them are innocent.
    reached = _ready_for_trial(isolated)
    first = min(reached, key=lambda request: isolated[request].quiet_seconds > 0, default=None)
    if first is None:
        return [ordinary]
    suspect = isolated[first]
    trial = StepRule(
        min(ordinary.tokens, suspect.trial_tokens) if suspect.company == 1 else ordinary.tokens,
        "trial",
        only=[first, *(r for r in reached if r is not first and isolated[r].company > 1)][: suspect.company],
        exclusive=True,
        patience=s.patience,
    )
    if suspect.quiet_seconds and not s.killed_from_outside:
        # The next death is likely, so it waits for the standby that keeps the bystanders' pause short.
        standby_is_coming = _wants_standby(s) and not s.standby_ready and not s.standby_failures
        if standby_is_coming or now - s.serving_since < suspect.quiet_seconds:
            return [ordinary]
        trial = trial if s.control_passed else control
    return [ordinary, trial] if s.trial_was_last else [trial, ordinary]


def _ready_for_trial(isolated: Mapping[Request, Suspect]) -> list[Request]:
    """One choice stands for its fellows, so that a poison request costs no more deaths for having many."""
    reached = {request: suspect for request, suspect in isolated.items() if request.computed >= suspect.start}
    accused = {request.history: request for request, suspect in reached.items() if suspect.quiet_seconds}
    return [
        request
        for request, suspect in reached.items()
        if (accused[request.history] is request if request.history in accused else suspect.follows not in reached)
    ]


def _react(s: State, event: ev.Event, now: float) -> Actions:
    match event:
        case ev.Committed(plan):
            s.failures, s.down_since, s.trial_was_last = 0, None, plan.rule.kind == "trial"
            _regrow_steps(s, now)
        case ev.Tick(idle):
            if (
                idle
                and s.phase is Phase.SERVING
                and not s.control_due
                and now - s.serving_since > IDLE_RECOVERY_SECONDS
            ):
                s.failures, s.down_since = 0, None
        case ev.ControlPassed():
            s.control_due, s.control_passed, s.control_failures = False, True, ()
            s.failures, s.down_since, s.refusal = 0, None, None
        case ev.Placed(str(reason)):
            s.phase, s.refusal = Phase.NO_ROOM, reason
            yield ev.Log(ERROR, f"cannot serve until a device returns: {reason}")
        case ev.Placed(Placement() as placement):
            s.phase, s.placement = Phase.DOWN, _without(placement, s.left_out)
        case ev.GroupReady(s.standby):
            s.standby_ready, s.standby_failures = event, 0
        case ev.GroupReady(s.active):
            yield from _activate(s, event, now)
        case ev.GroupFailed(s.standby, verdict):
            yield from _handle_standby_failure(s, verdict, now)
        case ev.GroupFailed(s.active, verdict):
            yield from _fence_active(s, verdict, now)
        case ev.Fenced():
            s.fencing -= {event.epoch}
            if event.epoch == s.active:
                yield from _handle_failure(s, event, now)
            if event.crashed_wildly:
                s.control_due = True
                yield ev.Replay()
        case ev.Examined():
            yield from _note_examination(s, event, now)
    if s.suspects:
        _clear_survivors(s)


def _proceed(s: State, now: float) -> Actions:
    """Does whatever has become due, whichever event came."""
    if s.outgrown and s.phase in (Phase.STARTING, Phase.SERVING):
        yield from _fence_active(s, None, now)
    if s.outgrown and s.phase is Phase.NO_ROOM:
        s.phase = Phase.DOWN
    if s.phase is Phase.DOWN:
        yield from _find_next_group(s, now)
    if s.phase is Phase.SERVING:
        if s.placement and _wants_standby(s) and not s.standby and not s.fencing and now >= s.standby_at:
            s.standby = _new_epoch(s)
            yield ev.StartGroup(s.standby, s.placement)
    elif s.down_since is not None and now - s.down_since >= s.settings.recovery_timeout:
        s.down_since = None
        s.refusal = s.refusal or f"no group has worked for {s.settings.recovery_timeout:g} s: {s.last_detail}"
        yield ev.Log(ERROR, f"failing the waiting requests: {s.refusal}")
        yield ev.FailRequests(RequestError(503, s.refusal, retry=True))
    for device, absence in s.aside.items():
        if absence.examine_at is not None and now >= absence.examine_at:
            s.aside = {**s.aside, device: replace(absence, examine_at=None)}
            yield ev.Examine(device, _new_epoch(s))


# Groups


def _find_next_group(s: State, now: float) -> Actions:
    if s.outgrown or (s.placement and any(device in s.aside for device in s.placement.devices)):
        s.placement, s.outgrown = None, False
    if s.standby and not s.placement:
        yield _fence_standby(s)
    elif s.standby:
        ready = s.standby_ready
        s.phase, s.active, s.kind, s.standby, s.standby_ready = Phase.STARTING, s.standby, "standby", None, None
        if ready:
            yield from _activate(s, ready, now)
    elif s.fencing or now < s.start_at:
        return
    elif not s.placement:
        s.phase = Phase.PLACING
        yield ev.Place(s.sound)
    else:
        s.phase, s.active = Phase.STARTING, _new_epoch(s)
        s.kind = "restart" if s.placement.id == s.cache_of or s.reloading else "resize"
        yield ev.StartGroup(s.active, s.placement)


def _activate(s: State, ready: ev.GroupReady, now: float) -> Actions:
    assert s.placement
    if chosen := ready.small_all_reduce:
        s.placement = _with_kernels(s.placement, replace(s.placement.deployment.kernels, small_all_reduce=chosen))
        if chosen.has_failed:
            s.left_out = {**s.left_out, SMALL_ALL_REDUCE: chosen.reason}
        yield ev.Log(INFO, str(chosen))
    empty_cache = None
    if s.placement.id != s.cache_of or not ready.kept_cache:
        kernels = replace(s.placement.deployment.kernels, graphs_proven=True)
        empty_cache = replace(s.placement.deployment, num_blocks=ready.num_blocks, kernels=kernels)
        s.placement, s.cache_of = replace(s.placement, deployment=empty_cache, memory_share=0), s.placement.id
        if not s.served_epoch and s.settings.max_model_len and ready.num_blocks <= empty_cache.blocks_per_row:
            asked = s.settings.max_model_len
            yield ev.Exit(f"measured on the device, the KV cache has no room for --max-model-len {asked}")
            return
        if reason := _check_files(s, ready.files_checksums):
            yield ev.Exit(reason)
            return
    s.phase, s.served_epoch, s.serving_since, s.control_passed = Phase.SERVING, ready.epoch, now, False
    s.standby_at, s.standby_failures, s.reloading = now + STANDBY_DELAY_SECONDS, 0, False
    if not s.control_due:
        s.refusal, s.control_failures = None, ()
    yield ev.Activate(ready.epoch, s.kind, empty_cache)


def _check_files(s: State, checksums: Mapping[str, int | None]) -> str | None:
    if hosts := ", ".join(host for host, checksum in checksums.items() if checksum is None):
        return f"the checkpoint's files on {hosts} changed while the ranks were loading them; restart the server"
    if s.files_checksum is None:
        s.files_checksum = next(iter(checksums.values()))
    if not (hosts := ", ".join(host for host, checksum in checksums.items() if checksum != s.files_checksum)):
        return None
    if s.served_epoch:
        return f"the checkpoint's files on {hosts} have changed since this server started; restart it"
    return f"the checkpoint's files on {hosts} differ from those on {next(iter(checksums))}"


def _fence_active(s: State, verdict: Verdict | None, now: float) -> Actions:
    assert s.active
    if s.phase is Phase.SERVING and s.down_since is None:
        s.down_since = now  # A group that starts but commits nothing does not restart the requests' wait.
    s.phase, s.fencing = Phase.FENCING, s.fencing | {s.active}
    yield ev.FenceGroup(s.active, verdict)


def _fence_standby(s: State) -> ev.FenceGroup:
    assert s.standby
    epoch, s.standby, s.standby_ready = s.standby, None, None
    s.fencing |= {epoch}
    return ev.FenceGroup(epoch)


def _handle_standby_failure(s: State, verdict: Verdict, now: float) -> Actions:
    s.standby_failures += not s.standby_ready and not _is_failed_proof(verdict)
    # It maps the live cache, so each wild crash costs a replay. Long prompts must get to finish between two.
    longest, growth = (600, 8) if verdict.cache_is_suspect else (30, 2)
    s.standby_at = now + back_off(max(1, s.standby_failures), STANDBY_DELAY_SECONDS, longest, growth)
    who = "the standby" if verdict.rank is None else f"standby rank {verdict.rank}"
    if _is_failed_proof(verdict):
        yield _leave_out(s, verdict)
    else:
        yield ev.Log(WARNING, f"{who} failed ({verdict.cause}: {verdict.detail}); building another", "standby_failed")
    yield _fence_standby(s)
    if verdict.cache_is_suspect:
        yield ev.Replay()


def _handle_failure(s: State, fenced: ev.Fenced, now: float) -> Actions:
    s.phase, s.active, verdict = Phase.DOWN, None, fenced.verdict
    if verdict and _is_failed_proof(verdict):
        yield _leave_out(s, verdict)
        verdict = None
    if verdict:
        s.failures, s.last_detail = s.failures + 1, verdict.detail
        free, longest = BACK_OFF_AFTER_KILLS if verdict.is_from_outside else BACK_OFF_AFTER_FAULTS
        s.start_at = now + back_off(s.failures - free, 0.25, longest)
        if reason := _reason_to_exit(s, verdict):
            yield ev.Exit(reason)
            return
        yield ev.RecordIncident(fenced)
    for device, reason in fenced.survivors.items():
        yield from _set_aside(s, device, reason, now)  # A rank that may still write pins the device's memory.
    if not verdict or verdict.cause == "host_lost":
        return
    assert s.placement
    named = None if verdict.rank is None or verdict.is_setup_error else s.placement.devices[verdict.rank]
    step = fenced.lost[0] if fenced.lost else None
    s.trial_was_last = step is not None and step.rule.kind == "trial"
    if verdict.is_from_outside and not s.trial_was_last:
        s.killed_from_outside = True
    if verdict.damaged_since is not None:
        s.placement, s.reloading, s.suspects = None, True, {}  # The deaths so far prove nothing.
    elif verdict.cause == "device_lost" and named:
        yield from _set_aside(s, named, verdict.detail, now)
    elif fenced.epoch != s.served_epoch or (step and step.rule.kind == "control"):
        yield from _blame_device(s, verdict, named, step, now)
    elif step:
        yield from _blame_requests(s, fenced, verdict, now)
    elif not verdict.is_from_outside:
        s.control_due = True


def _is_failed_proof(verdict: Verdict) -> bool:
    """A capture or torch's rendezvous may hang with the GIL held, which looks like a freeze. NCCL lets go of it."""
    was_killed = verdict.cause == "exited" and not verdict.crashed
    is_outside_fault = verdict.is_from_outside if verdict.proving == NVLS else was_killed
    return bool(verdict.proving) and not is_outside_fault and verdict.cause not in ("device_lost", "host_lost")


def _leave_out(s: State, verdict: Verdict) -> ev.Log:
    assert s.placement
    s.left_out = {**s.left_out, verdict.proving: verdict.detail}
    s.placement = _without(s.placement, s.left_out)
    if verdict.proving == SMALL_ALL_REDUCE:  # It is only a candidate, so doing without it is no fault.
        return ev.Log(INFO, str(s.placement.deployment.kernels.small_all_reduce))
    return ev.Log(WARNING, str(_fallback(verdict.proving, verdict.detail)))


def _without(placement: Placement, parts: Mapping[str, str]) -> Placement:
    kernels = placement.deployment.kernels
    for part, reason in parts.items():
        if part == SMALL_ALL_REDUCE:
            kernels = replace(kernels, small_all_reduce=SmallAllReduce(reason=reason, has_failed=True))
        else:
            kernels = kernels.falling_back(_fallback(part, reason))
    return _with_kernels(placement, kernels)


def _fallback(part: str, reason: str) -> Fallback:
    if part == NVLS:
        return Fallback(part, "nccl", f"a group could not connect with it ({reason})")
    return Fallback(part, "eager", reason)


def _with_kernels(placement: Placement, kernels: KernelChoices) -> Placement:
    return replace(placement, deployment=replace(placement.deployment, kernels=kernels))


def _reason_to_exit(s: State, verdict: Verdict) -> str | None:
    """A fault that no retry cures is the operator's to fix, or a service manager's."""
    if verdict.is_outdated or (verdict.is_setup_error and not s.served_epoch):
        return verdict.detail
    if s.served_epoch:
        return None
    if s.failures >= FIRST_START_ATTEMPTS or verdict.cause == "out_of_memory":
        who = "the ranks" if verdict.rank is None else f"rank {verdict.rank}"
        return f"{who} could not start ({verdict.cause}): {verdict.detail}"
    return None


def _wants_standby(s: State) -> bool:
    return bool(s.placement and s.placement.deployment.standby)


def _new_epoch(s: State) -> int:
    s.last_epoch += 1
    return s.last_epoch


# Requests


def _blame_requests(s: State, fenced: ev.Fenced, verdict: Verdict, now: float) -> Actions:
    """A first death is retried as it was. After a second, the requests run apart from the rest, in trials: the
    newest alone, and the others in halves."""
    step, tokens = fenced.lost[0], max(plan.tokens for plan in fenced.lost)
    ranges = _ranges_of(fenced, verdict)
    lone_trial = step.rule.kind == "trial" and len(step.requests) == 1 and tokens <= TRIAL_TOKENS
    suspects = {request: _note_death(s, request, *ranges[request], now) for request in ranges}
    repeated = [request for request, suspect in suspects.items() if suspect.deaths > 1]
    if repeated and not verdict.is_from_outside:
        s.control_due = True
    if repeated and verdict.cause == "stalled":
        s.patience = min(2 * s.patience, MOST_PATIENCE)  # The step may just be slow, and a false alarm is a fault too.
    if verdict.bad_segments and (twice := [request for request in repeated if suspects[request].deaths == 2]):
        yield ev.Replay(twice)  # The NaN may lie in its cache.

    leaders: dict[History, Request] = {}
    for request in (*repeated, *suspects):
        leaders.setdefault(request.history, request)
    for request, suspect in suspects.items():
        if lone_trial:
            suspect = _note_lone_death(s, suspect, step, verdict, fenced.found_at)
        elif request is leaders[request.history]:
            company = 1 if request.history is next(reversed(suspects)).history else max(1, len(leaders) // 2)
            suspect = replace(suspect, company=company * (suspect.deaths > 1), follows=None, fatal_tokens=tokens)
        else:
            company, leader = len(suspects) // 2 * (suspect.deaths > 1), leaders[request.history]
            suspect = replace(suspect, company=company, follows=leader, fatal_tokens=tokens)
        if verdict.cause == "out_of_memory":
            suspect = replace(suspect, step_tokens_before=suspect.step_tokens_before or s.step_tokens)
        suspects[request] = suspect
    s.suspects = {request: suspect for request, suspect in s.suspects.items() if request not in suspects} | suspects
    if verdict.cause == "out_of_memory" and tokens > 1 and not lone_trial:
        _halve_steps(s, tokens, now)

    for request, suspect in suspects.items():
        if suspect.strikes >= STRIKES_TO_CONVICT:
            message = f"this request was stopped because it fails every group that runs it ({verdict.cause})"
            yield ev.Convict(request, RequestError(500, message, retry=False))
        elif suspect.setbacks >= SETBACKS_TO_GIVE_UP and now - suspect.stuck_since >= s.settings.recovery_timeout:
            message = (
                f"every group has failed before it took this request further, for {now - suspect.stuck_since:.0f} s"
            )
            yield ev.FailRequests(RequestError(503, f"{message}: {verdict.detail}", retry=True), [request])


def _ranges_of(fenced: ev.Fenced, verdict: Verdict) -> dict[Request, tuple[int, int]]:
    """The tokens of each request that may have caused the death."""
    ranges: dict[Request, tuple[int, int]] = {}
    for plan in fenced.lost[:1] if verdict.bad_segments else fenced.lost:
        for index, (request, segment) in enumerate(zip(plan.requests, plan.segments, strict=True)):
            if not request.finished and (index in verdict.bad_segments or not verdict.bad_segments):
                ranges[request] = ranges.get(request, (segment.start,))[0], segment.stop
    return ranges


def _note_death(s: State, request: Request, start: int, stop: int, now: float) -> Suspect:
    fresh = Suspect(start=start, stop=stop, deaths=1, furthest=request.furthest, stuck_since=now)
    if not (old := s.suspects.get(request)):
        return fresh
    stuck = fresh if old.furthest != request.furthest else replace(old, setbacks=old.setbacks + 1)
    if not old.deaths or stop <= old.start or start >= old.stop:
        new = replace(fresh, step_cap=old.step_cap)
    else:
        new = replace(old, start=start, stop=max(stop, old.stop), deaths=old.deaths + 1)
        new = new if start == old.start else replace(new, strikes=0, quiet_seconds=0)
    return replace(new, furthest=stuck.furthest, stuck_since=stuck.stuck_since, setbacks=stuck.setbacks)


def _note_lone_death(s: State, suspect: Suspect, step: Plan, verdict: Verdict, found_at: float) -> Suspect:
    s.killed_from_outside = False
    if verdict.cause == "out_of_memory" and step.tokens > 1:
        return replace(suspect, company=1, trial_tokens=step.tokens // 2)
    died_at = {"exited": found_at, "unresponsive": verdict.since}.get(verdict.cause, step.started_at)
    needed = QUIET_FACTOR * (died_at - step.started_at)
    strike = s.control_passed and suspect.quiet_seconds > 0 and step.started_at - s.serving_since >= needed
    quiet = max(suspect.quiet_seconds * (QUIET_GROWTH if strike else 1), 1.5 * needed, LEAST_QUIET_SECONDS)
    return replace(suspect, company=1, strikes=suspect.strikes + strike, quiet_seconds=quiet)


def _clear_survivors(s: State) -> None:
    remaining = {}
    for request, suspect in s.suspects.items():
        if request.finished:
            if suspect.deaths and request.furthest < suspect.stop:
                s.step_tokens = max(s.step_tokens, suspect.step_tokens_before)  # The shortage has left with it.
            continue
        if suspect.deaths and request.computed >= suspect.stop:
            small_steps_helped = suspect.company == 1 and suspect.fatal_tokens > 2 * TRIAL_TOKENS
            cap = suspect.fatal_tokens // 2 if small_steps_helped else suspect.step_cap
            suspect = replace(suspect, deaths=0, company=0, step_cap=cap)
        capped = suspect.step_cap and request.computed < request.prompt_length
        if suspect.deaths or capped or request.furthest <= suspect.furthest:
            remaining[request] = suspect
    s.suspects = remaining
    if not s.control_due and not any(suspect.deaths for suspect in remaining.values()):
        s.patience, s.killed_from_outside = 1, False


# The size of steps


def _halve_steps(s: State, failed_tokens: int, now: float) -> None:
    if s.regrowing:
        s.regrowth_seconds = min(2 * s.regrowth_seconds, LONGEST_REGROWTH_SECONDS)
    s.step_tokens, s.resized_at, s.regrowing = min(s.step_tokens, failed_tokens // 2), now, False


def _regrow_steps(s: State, now: float) -> None:
    if s.step_tokens == s.most_step_tokens:
        s.regrowth_seconds, s.regrowing = FIRST_REGROWTH_SECONDS, False
    elif now - s.resized_at >= s.regrowth_seconds:
        s.step_tokens = min(s.most_step_tokens, int(s.step_tokens * REGROWTH) + 1)
        s.resized_at, s.regrowing = now, True


# Devices


def _blame_device(s: State, verdict: Verdict, named: Device | None, control: Plan | None, now: float) -> Actions:
    """No client's request was involved: the group failed to start, or to run the control."""
    if verdict.is_from_outside or not s.served_epoch:
        return
    if control and verdict.cause == "out_of_memory" and control.tokens > 1:
        _halve_steps(s, control.tokens, now)
        return
    if control:
        s.control_due = True
        s.suspects = {request: replace(suspect, strikes=0) for request, suspect in s.suspects.items()}
    if control and verdict.cause == "stalled":
        s.patience = min(2 * s.patience, MOST_PATIENCE_WITH_CONTROL)
    s.control_failures = (*s.control_failures, named)[-CONTROL_FAILURES_TO_REFUSE:]
    if named and s.control_failures[-CONTROL_FAILURES_TO_SET_ASIDE:].count(named) == CONTROL_FAILURES_TO_SET_ASIDE:
        s.control_failures = ()
        yield from _set_aside(s, named, verdict.detail, now)
    elif len(s.control_failures) == CONTROL_FAILURES_TO_REFUSE:
        s.refusal = f"every group fails, even with no client's request: {verdict.detail}"


def _set_aside(s: State, device: Device, reason: str, now: float) -> Actions:
    """A device that fails again soon after its return stays away four times as long, so the server cannot flap."""
    if device in s.aside:
        return
    returned_at, relapses = s.returns.get(device, (-RELAPSE_SECONDS, 0))
    relapses = relapses + 1 if now - returned_at < RELAPSE_SECONDS else 0
    s.returns = {**s.returns, device: (returned_at, relapses)}
    s.aside = {**s.aside, device: Absence(reason, now + back_off(relapses + 1, 2, RELAPSE_SECONDS, growth=4))}
    s.failures, s.start_at = 0, now  # The cause is found, so the next group need not wait.
    yield ev.SetAside(device, reason)


def _note_examination(s: State, event: ev.Examined, now: float) -> Actions:
    device = event.device
    if not event.problem:
        s.aside = {other: absence for other, absence in s.aside.items() if other != device}
        s.returns = {**s.returns, device: (now, s.returns[device][1])}
        s.outgrown = s.outgrown or event.ranks_that_fit > (len(s.placement.devices) if s.placement else 0)
    elif device in s.aside:
        failures = s.aside[device].failed_examinations + 1
        if failures == 1:
            yield ev.Log(WARNING, f"device {device.device_id} on {device.host} still fails: {event.problem}")
        s.aside = {**s.aside, device: Absence(s.aside[device].reason, now + back_off(failures, 1, 15, 1.5), failures)}
    else:
        yield from _set_aside(s, device, event.problem, now)


def back_off(failures: int, first: float, longest: float, growth: float = 2) -> float:
    """Seconds to wait after this many failures in a row."""
    return float(min(longest, first * growth ** min(failures - 1, 30))) if failures > 0 else 0.0
