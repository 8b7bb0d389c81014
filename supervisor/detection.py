"""Whether a group has failed, why, and which rank is at fault. Pure functions of the evidence and a clock."""

import signal
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rankguard.rpc.messages import RankError, Result
from rankguard.scheduler.checksums import CacheDamage
from rankguard.supervisor.telemetry.status import Cause, Damage

# How long the other ranks get to report the same error, which would clear the first reporter.
ECHO_SECONDS = 0.1
# A process that died by one of these may have written anywhere first.
CRASH_SIGNALS = frozenset({signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT})
CAUSES: dict[str, Cause] = {"out_of_memory": "out_of_memory", "device": "device_lost"}
DAMAGES: dict[str, Damage] = {"damaged_weights": "weights", "wrong_arithmetic": "arithmetic"}
# A rank's stop signal is no fault if the front gets one within this time. A service manager sends them in turn.
STOP_SIGNAL_SECONDS = 0.25


@dataclass(slots=True)
class Observation:
    """All that the front knows about one rank."""

    heard_at: float
    ticks: int = 0  # The progress counter, which ticks on entering and on leaving each collective.
    answered: int = -1  # The last step that it reported.
    exit_code: int | None = None
    error: RankError | None = None
    error_at: float = 0.0
    stop_signal: int = 0
    signalled_at: float = 0.0
    proving: str = ""


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    rank: int | None
    detail: str
    since: float  # The last sign of health.
    may_corrupt_memory: bool = False  # A rank may have written anywhere that it maps, the KV cache included.
    crashed: bool = False  # The process ended by itself, and was not killed.
    bad_segments: tuple[int, ...] = ()  # The segments of the oldest step in flight whose logits were not finite.
    is_setup_error: bool = False
    is_outdated: bool = False  # The installed code is no longer the one that laid out the kept memory.
    damage: Damage | None = None
    damaged_since: float | None = None  # Unix time, from which answers may be wrong.
    cache_damage: CacheDamage | None = None
    cuts: tuple[tuple[str, str], ...] = ()  # Pairs of hosts that reach the front, but no longer each other.
    proving: str = ""  # The optional part that the starting group was proving. The next group can do without it.

    @property
    def is_from_outside(self) -> bool:
        """A kill or a freeze, which anyone can send at any moment."""
        return self.cause == "unresponsive" or (self.cause == "exited" and not self.crashed)


@dataclass(frozen=True)
class Wait:
    """A step is in flight, and no progress counter has moved since `since`."""

    since: float
    deadline: float


def judge(ranks: Sequence[Observation], now: float, heartbeat_timeout: float, wait: Wait | None) -> Verdict | None:
    return (
        _exited(ranks)
        or _reported(ranks, now)
        or _signalled(ranks, now)
        or _silent(ranks, now, heartbeat_timeout)
        or _broken_collective(ranks, now, heartbeat_timeout)
        or _stalled(ranks, wait)
    )


def judge_result(result: Result, expected_collectives: int, since: float) -> Verdict | None:
    """The first half of the commit gate. One result is enough, since the other ranks may never finish the step."""
    if result.collectives == expected_collectives:
        return None
    return Verdict("corrupt", result.rank, f"made {result.collectives} collectives of {expected_collectives}", since)


def judge_step(results: Sequence[Result], since: float) -> Verdict | None:
    """The second half: every rank's logits are finite, and all sampled the same tokens."""
    if any(result.non_finite for result in results):
        segments = tuple(sorted({index for result in results for index in result.non_finite}))
        first_bad = {result.rank: result.first_bad_tick for result in results if result.first_bad_tick}
        rank = 0 if len(results) == 1 else _sole_minimum(first_bad)
        return Verdict("corrupt", rank, "logits were not finite", since, bad_segments=segments)
    if any(result.tokens != results[0].tokens for result in results[1:]):
        votes = Counter(tuple(result.tokens) for result in results)
        rank = _sole_minimum({result.rank: votes[tuple(result.tokens)] for result in results})
        return Verdict("corrupt", rank, "the ranks sampled different tokens", since)
    return None


def judge_cache(damage: CacheDamage, since: float) -> Verdict:
    found = Verdict("corrupt", damage.rank, damage.detail, since)
    return replace(found, damage="cache", damaged_since=damage.since, cache_damage=damage)


def judge_cuts(cuts: Sequence[tuple[str, str]], since: float) -> Verdict:
    pairs = ", and between ".join(f"{first} and {second}" for first, second in cuts)
    detail = f"the network is cut between {pairs}, though each host reaches the front"
    return Verdict("stalled", None, detail, since, cuts=tuple(cuts))


def part_being_proven(ranks: Sequence[Observation], at_fault: int | None) -> str:
    """Returns the part that the rank at fault was proving.

    With no rank at fault, all must have reached the part. Otherwise they may just be waiting for a rank
    that is stuck before it.
    """
    parts = {seen.proving for seen in ranks} if at_fault is None else {ranks[at_fault].proving}
    return parts.pop() if len(parts) == 1 else ""


def may_corrupt_memory(exit_code: int | None) -> bool:
    return -(exit_code or 0) in CRASH_SIGNALS


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def _exited(ranks: Sequence[Observation]) -> Verdict | None:
    for rank, seen in enumerate(ranks):
        if seen.exit_code is not None:
            may_corrupt, detail = may_corrupt_memory(seen.exit_code), describe_exit(seen.exit_code)
            crashed = may_corrupt or seen.exit_code >= 0
            return Verdict("exited", rank, detail, seen.heard_at, may_corrupt_memory=may_corrupt, crashed=crashed)
    return None


def _reported(ranks: Sequence[Observation], now: float) -> Verdict | None:
    reports = [(s.error_at, s.error) for s in ranks if s.error and s.error.kind != "communicator"]
    if not reports:
        return None
    since, first = min(reports, key=lambda report: (report[1].kind not in DAMAGES, report[0]))
    everyone = len(reports) == len(ranks)
    if not everyone and now - since < ECHO_SECONDS:
        return None
    return Verdict(
        "corrupt" if first.kind in DAMAGES else CAUSES.get(first.kind, "error"),
        None if everyone and len(ranks) > 1 and first.kind not in ("device", *DAMAGES) else first.rank,
        first.summary,
        since,
        may_corrupt_memory=any(error.kind == "illegal_access" for _, error in reports),
        is_setup_error=first.kind in ("setup", "outdated"),
        is_outdated=first.kind == "outdated",
        damage=DAMAGES.get(first.kind),
        damaged_since=first.damaged_since,
    )


def _signalled(ranks: Sequence[Observation], now: float) -> Verdict | None:
    for rank, seen in enumerate(ranks):
        if seen.stop_signal and now - seen.signalled_at > STOP_SIGNAL_SECONDS:
            return Verdict("exited", rank, describe_exit(-seen.stop_signal), seen.signalled_at)
    return None


def _silent(ranks: Sequence[Observation], now: float, timeout: float) -> Verdict | None:
    since = min(seen.heard_at for seen in ranks)
    if now - since <= timeout:
        return None
    rank = min(range(len(ranks)), key=lambda rank: ranks[rank].heard_at)
    all_silent = len(ranks) > 1 and all(now - seen.heard_at > timeout / 2 for seen in ranks)
    return Verdict("unresponsive", None if all_silent else rank, f"no heartbeat for {now - since:.1f} s", since)


def _broken_collective(ranks: Sequence[Observation], now: float, timeout: float) -> Verdict | None:
    """A broken collective is usually the echo of another rank's fault, so that fault gets time to show first.

    A starting group's timeout is minutes long. So during a proof, the wait ends once every rank has sent a heartbeat
    since the error.
    """
    for seen in ranks:
        all_live = seen.proving and all(other.heard_at > seen.error_at + ECHO_SECONDS for other in ranks)
        if seen.error and (all_live or now - seen.error_at > timeout + ECHO_SECONDS):
            return Verdict("error", None, seen.error.summary, seen.error_at)
    return None


def _stalled(ranks: Sequence[Observation], wait: Wait | None) -> Verdict | None:
    # Only a heartbeat from after the deadline shows that a rank lives, and that its counter was still standing then.
    if not wait or any(seen.error or seen.heard_at < wait.since + wait.deadline for seen in ranks):
        return None
    rank = _sole_minimum({rank: (seen.ticks, seen.answered) for rank, seen in enumerate(ranks)})
    counters = ", ".join(str(seen.ticks) for seen in ranks)
    return Verdict("stalled", rank, f"no progress for {wait.deadline:.1f} s, with counters at {counters}", wait.since)


def _sole_minimum(values: dict[int, int] | dict[int, tuple[int, int]]) -> int | None:
    least = min(values.values(), default=None)
    ranks = [rank for rank, value in values.items() if value == least]
    return ranks[0] if len(ranks) == 1 else None
