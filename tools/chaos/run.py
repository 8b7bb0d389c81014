"""Plays a timeline of faults against a server under load, and judges each one."""

import asyncio
import bisect
import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable

import msgspec

from rankguard.spec.errors import SetupError
from rankguard.supervisor.telemetry.status import Cause, Incident, Status
from rankguard.tools.chaos.load import Load, Script
from rankguard.tools.chaos.scenario import CAUSES, RECURRING, Event, finding, misjudgements
from rankguard.tools.client import Answer, Client, ServerError
from rankguard.tools.terminal import one_line

POLL_SECONDS = 0.1


class Outcome(msgspec.Struct):
    fault: str
    rank: int
    cause: Cause | None = None
    blamed_rank: int | None = None
    detect_seconds: float | None = None
    recover_seconds: float | None = None
    pause_seconds: float | None = None
    incidents: int = 0
    tokens_recomputed: int = 0
    tensor_parallel_size: int | None = None
    streams: int = 0  # The streams under way between this fault and the next. One may count for several faults.
    streams_lost: int = 0
    problems: list[str] = []


class Verdict(msgspec.Struct):
    passed: bool
    streams: int
    streams_identical: int  # The streams that matched the baseline.
    streams_lost: int
    faults: list[Outcome]


class GaveUpError(Exception):
    """The server did not reach the state that the timeline needs next."""


class Experiment:
    def __init__(self, client: Client, load: Load, timeout: float, announce: Callable[[str], None]) -> None:
        self._client = client
        self._load = load
        self._timeout = timeout
        self._announce = announce
        self._outcomes: list[Outcome] = []
        self._injected: list[float] = []  # When each outcome's fault was sent.
        self._recurring: set[Cause] = set()
        self._poisons: set[int] = set()
        self._slow_ranks: set[int] = set()  # A slow device that still serves may be named again.
        self._damaged: list[tuple[float, float]] = []  # From each fault that spoils tokens until it was found.
        self._judged = -1  # The id of the newest incident that is accounted for.

    async def begin(self) -> Status:
        """Lifts whatever an earlier run left, and waits for the whole group."""
        await self._client.get("/status", Status)
        try:
            await self._inject(Event("clear"))
            return await self._wait("all of its ranks serve", _is_whole)
        except GaveUpError as error:
            raise SetupError(str(error)) from error
        except ServerError as error:
            if error.status == 404:
                raise SetupError(f"{self._client.url} takes no faults: start it with --enable-chaos") from error
            raise

    async def run(self, events: list[Event]) -> Verdict:
        self._new_incidents(await self._client.get("/status", Status))
        async with self._load.running(self._timeout):
            try:
                await self._play_all(events)
            finally:
                await self._lift_faults()  # The last streams may be waiting for a device to come back.
        with contextlib.suppress(GaveUpError, ServerError):
            status = await self._wait("all of its ranks serve", _is_whole)
            late, last = self._new_incidents(status), self._outcomes[-1]
            last.problems += misjudgements(Event("clear"), late, status, self._recurring, self._slow_ranks)
        return await self._judge_streams()

    async def _play_all(self, events: list[Event]) -> None:
        started = time.perf_counter()
        for event in events:
            await asyncio.sleep(started + event.at - time.perf_counter())
            self._outcomes.append(outcome := Outcome(event.fault, event.rank))
            self._injected.append(time.perf_counter())
            try:
                await self._play(self._completed(event), outcome)
            except (GaveUpError, ServerError) as error:
                if isinstance(error, ServerError) and error.status == 400:
                    raise SetupError(f"{event.fault} on rank {event.rank} was refused: {error}") from error
                outcome.problems.append(str(error))
                return

    async def _play(self, event: Event, outcome: Outcome) -> None:
        ready = self._injected[-1]
        needs_standby = event.wait_for_standby and event.fault in CAUSES
        before = await self._wait(
            "it serves, with its standby built",
            lambda s: s.state == "serving" and not (needs_standby and s.standby == "warming"),
        )
        await self._wait("every client gets tokens", lambda _: self._load.flowing_since(ready))
        self._announce(f"{event.fault} on rank {event.rank}" if event.fault != "clear" else "clear")
        if event.fault in RECURRING:
            self._recurring |= CAUSES[event.fault]
        if event.fault == "slow_device":
            self._slow_ranks.add(event.rank)
        await (self._flip_cached_block if event.fault == "cache_flip" else self._strike)(event)
        try:
            await self._await_effect(event, outcome, before)
            status = await self._wait("it serves again", lambda s: s.state in ("serving", "failed"))
            if status.state == "failed":
                raise GaveUpError(one_line(f"the server cannot serve: {status.reason}"))
            served = time.perf_counter()
            await self._wait("every client gets tokens again", lambda _: self._load.flowing_since(served))
        finally:
            outcome.pause_seconds = self._load.pause(self._injected[-1], time.perf_counter())
            self._record(event, outcome, before)
        if event.fault == "clear":
            self._recurring.clear()
            self._slow_ranks.clear()
        elif event.fault == "device_back":
            self._slow_ranks.discard(event.rank)

    async def _strike(self, event: Event) -> None:
        self._injected[-1] = time.perf_counter()
        await self._inject(event)

    async def _flip_cached_block(self, event: Event) -> None:
        """Under load the newest block is a running stream's own, which nobody reuses. So the load is held meanwhile."""
        with self._load.held():
            await self._wait("every client's stream ends", lambda _: self._load.is_idle())
            await self._load.cache_prompt()
            await self._strike(event)

    async def _await_effect(self, event: Event, outcome: Outcome, before: Status) -> None:
        injected, aside = time.perf_counter(), len(before.set_aside)
        if event.fault == "slow":
            await asyncio.sleep(event.seconds)
        elif event.fault == "cache_flip":
            await self._load.reuse_prompt()  # The damage must have been found when this answer ends.
        elif event.fault == "oom":
            await self._wait("new requests finish", lambda _: self._load.turned_over_since(injected))
        elif event.fault == "poison" and event.token_id is not None:
            self._poisons.add(event.token_id)
            try:
                answer = await asyncio.wait_for(self._load.send_poison(event.token_id), self._timeout)
            except TimeoutError as error:
                raise GaveUpError(f"the poison request had no end after {self._timeout:g} s") from error
            if not _ended_in_error_event(answer):
                outcome.problems.append("the poison request did not end with an error event and [DONE]")
        elif event.fault == "slow_device":
            await self._wait("it names the slow rank", lambda s: _is_settled(finding(event, self._unjudged(s))))
        elif event.fault in ("bad_device", "wrong_arithmetic"):
            await self._wait("it sets the device aside", lambda s: len(s.set_aside) > aside)
        elif event.fault == "clear":
            await self._wait("all of its ranks serve", _is_whole)
        elif event.fault == "device_back":
            await self._wait("it takes the device back", lambda s: _has_taken_back(s, event.rank))
        else:
            await self._wait("it finds the fault", lambda s: finding(event, self._unjudged(s)) is not None)
        if event.fault in ("bit_flip", "wrong_arithmetic"):
            self._damaged.append((self._injected[-1], time.perf_counter()))

    def _record(self, event: Event, outcome: Outcome, before: Status) -> None:
        incidents = self._new_incidents(self._status)
        outcome.problems += misjudgements(event, incidents, before, self._recurring, self._slow_ranks)
        outcome.incidents = len(incidents)
        outcome.tokens_recomputed = sum(incident.tokens_recomputed for incident in incidents)
        outcome.tensor_parallel_size = self._status.tensor_parallel_size
        if shown := finding(event, incidents) or next(iter(incidents), None):
            outcome.cause, outcome.blamed_rank = shown.cause, shown.rank
            outcome.detect_seconds, outcome.recover_seconds = shown.detect_seconds, shown.recover_seconds

    async def _judge_streams(self) -> Verdict:
        streams = self._load.streams()
        problems = [await self._problem(script, answer) for script, answer in streams]
        under_way: list[Counter[str | None]] = [Counter() for _ in self._outcomes]
        for (_, answer), problem in zip(streams, problems, strict=True):
            for counts in under_way[self._fault_at(answer.sent) : self._fault_at(answer.ended or math.inf) + 1]:
                counts[problem] += 1
        for outcome, counts in zip(self._outcomes, under_way, strict=True):
            outcome.streams = counts.total()
            outcome.streams_lost = outcome.streams - counts.pop(None, 0)
            outcome.problems += [f"{count} lost: {problem}" for problem, count in counts.most_common(5)]
        return Verdict(
            passed=not any(outcome.problems for outcome in self._outcomes),
            streams=len(streams),
            streams_identical=sum(answer.token_ids == script.baseline.token_ids for script, answer in streams),
            streams_lost=sum(problem is not None for problem in problems),
            faults=self._outcomes,
        )

    async def _problem(self, script: Script, answer: Answer) -> str | None:
        if self._drew_poison(script, answer):
            return None
        if any(answer.sent < found and (answer.ended or math.inf) > began for began, found in self._damaged):
            return answer.problem(script.length)  # Nothing is promised of tokens until such a fault is found.
        return await self._load.problem(script, answer)

    def _fault_at(self, moment: float) -> int:
        return max(0, bisect.bisect(self._injected, moment) - 1)

    def _drew_poison(self, script: Script, answer: Answer) -> bool:
        """A stream that holds the poison token is a poison request too, and is right to fail."""
        return _ended_in_error_event(answer) and not self._poisons.isdisjoint(script.prompt + answer.token_ids)

    def _completed(self, event: Event) -> Event:
        if event.fault == "oom" and event.above_tokens is None:
            shortest = min(len(script.prompt) for script in self._load.scripts)
            return msgspec.structs.replace(event, above_tokens=shortest - 1)
        if event.fault == "poison" and event.token_id is None:
            return msgspec.structs.replace(event, token_id=self._load.unused_token())
        return event

    def _unjudged(self, status: Status) -> list[Incident]:
        return [incident for incident in status.incidents if incident.id > self._judged]

    def _new_incidents(self, status: Status) -> list[Incident]:
        incidents = self._unjudged(status)
        self._judged = incidents[-1].id if incidents else self._judged
        return incidents

    async def _lift_faults(self) -> None:
        try:
            await self._inject(Event("clear"))
        except (GaveUpError, ServerError) as error:
            self._announce(f"could not lift the faults: {error}")
            if self._outcomes:
                self._outcomes[-1].problems.append(f"could not lift the faults: {error}")

    async def _inject(self, event: Event) -> None:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            try:
                await self._client.post("/chaos", event.body(), object)
                return
            except ServerError as error:
                if error.status != 409:
                    raise
            await asyncio.sleep(POLL_SECONDS)
        raise GaveUpError(f"the server had no group to take `{event.fault}` for {self._timeout:g} s")

    async def _wait(self, goal: str, reached: Callable[[Status], bool]) -> Status:
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            self._status = await self._client.get("/status", Status)
            if reached(self._status):
                return self._status
            await asyncio.sleep(POLL_SECONDS)
        raise GaveUpError(f"gave up after {self._timeout:g} s of waiting until {goal}; it is {self._status.state}")


def _is_whole(status: Status) -> bool:
    return status.state == "serving" and status.tensor_parallel_size == status.full_tensor_parallel_size


def _is_settled(incident: Incident | None) -> bool:
    """A slow group serves on until the server has moved, or has decided to stay."""
    return incident is not None and incident.recovery is not None


def _has_taken_back(status: Status, rank: int) -> bool:
    if any(device.full_rank == rank for device in status.set_aside):
        return False
    return status.tensor_parallel_size >= status.full_tensor_parallel_size - len(status.set_aside)


def _ended_in_error_event(answer: Answer) -> bool:
    return answer.error is not None and answer.done
