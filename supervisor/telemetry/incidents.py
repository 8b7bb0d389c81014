"""The record of each fault: log lines, an entry in `/status`, and a file. None holds a user's text, only ids.

A server event gets the log lines and the entry, but no file.
"""

import logging
import re
import time
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

import msgspec
from msgspec import Struct

from rankguard.scheduler.request import Request
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.clock import RunClock
from rankguard.supervisor.detection import Verdict
from rankguard.supervisor.events import Fenced
from rankguard.supervisor.group import Group
from rankguard.supervisor.telemetry.log import counted, listed
from rankguard.supervisor.telemetry.metrics import Metrics
from rankguard.supervisor.telemetry.status import KEPT_ENTRIES, EventKind, Incident, RecoveryKind, ServerEvent

logger = logging.getLogger("rankguard")

FILE_VERSION = 1
_FILE_NAME = re.compile(r"incident-(\d{8}T\d{6}Z)-(\d+)\.json")


class Moment(Struct):
    event: Literal["last_healthy", "verdict", "fenced", "serving"]
    seconds: float  # Since the verdict.


class RankEvidence(Struct):
    rank: int
    pid: int | None
    host: str
    device_id: int
    ticks: int
    last_step: int
    heartbeat_age_seconds: float
    exit_code: int | None
    exit_signal: int | None
    error: str | None
    stack: str


class StepShape(Struct):
    requests: int
    tokens: int
    longest_context: int


class IncidentFile(Struct):
    version: int
    incident: Incident
    timeline: list[Moment]
    ranks: list[RankEvidence]
    steps: list[StepShape]  # The steps in flight, oldest first.


class Incidents:
    def __init__(self, settings: Settings, clock: RunClock, metrics: Metrics) -> None:
        self.events: deque[ServerEvent] = deque(maxlen=KEPT_ENTRIES)
        self._files: dict[int, IncidentFile] = {}  # The newest, by id.
        self._open: deque[tuple[IncidentFile, float]] = deque(maxlen=KEPT_ENTRIES)
        self._ids, self._event_ids = count(1), count(1)
        self._full_size = settings.tensor_parallel_size
        self._clock = clock
        self._metrics = metrics
        self._folder = _writable_folder(settings.incident_dir) if settings.incident_dir else None
        self._most_files = settings.max_incident_files
        self._writer = ThreadPoolExecutor(1, "incident-writer")

    @property
    def recent(self) -> list[Incident]:
        return [file.incident for file in self._files.values()]

    def record(self, group: Group, event: Fenced, verdict: Verdict) -> Incident:
        file = self._new_file(group, verdict, event.found_at, event.stacks)
        file.timeline.append(Moment("fenced", self._clock.now() - event.found_at))
        for plan in event.lost_steps:
            longest = max((segment.stop for segment in plan.segments), default=0)
            file.steps.append(StepShape(len(plan.segments), plan.tokens, longest))
            for request, segment in zip(plan.requests, plan.segments, strict=True):
                request.history.deaths.append((file.incident.id, range(segment.start, segment.stop)))
        self._open.append((file, event.found_at))
        self._write(file)
        return file.incident

    def record_slow(self, group: Group, verdict: Verdict) -> None:
        """The group serves on, so there is nothing to recover from."""
        file = self._new_file(group, verdict, self._clock.now(), {})
        file.incident.recover_seconds, file.incident.recovery = 0.0, "none"
        self._write(file)

    def _new_file(self, group: Group, verdict: Verdict, found_at: float, stacks: Mapping[int, str]) -> IncidentFile:
        incident = Incident(
            id=next(self._ids),
            time=time.time() - (self._clock.now() - found_at),
            epoch=group.epoch,
            cause=verdict.cause,
            rank=verdict.rank,
            detail=verdict.detail,
            stack=stacks.get(verdict.rank or 0, ""),
            detect_seconds=round(found_at - verdict.since, 4),
            damage=verdict.damage,
            damaged_since=verdict.damaged_since,
            cuts=list(verdict.cuts),
        )
        timeline = [Moment("last_healthy", -incident.detect_seconds), Moment("verdict", 0)]
        file = IncidentFile(FILE_VERSION, incident, timeline, _evidence(group, found_at, stacks), [])
        self._files[incident.id] = file
        self._files.pop(incident.id - KEPT_ENTRIES, None)
        self._metrics.note_incident(incident)
        _log(logging.WARNING, incident, _describe(group, incident), "cause", "rank", "detect_seconds")
        return file

    def note(self, kind: EventKind, detail: str, level: int = logging.INFO, **fields: object) -> ServerEvent:
        self.events.append(event := ServerEvent(next(self._event_ids), time.time(), kind, detail))
        logger.log(level, "%s", detail, extra={"fields": {"event": event.id, "kind": kind} | fields})
        return event

    def note_resize(self, before: int, after: int) -> ServerEvent:
        change = f"{'shrank' if after < before else 'grew'} from {counted(before, 'rank')} to {after}"
        change = "moved to other devices" if before == after else change
        detail = f"the group {change}, and is serving on {after} of {counted(self._full_size, 'rank')}"
        event = self.note("resized", detail, ranks_before=before, ranks_after=after)
        event.ranks_before, event.ranks_after = before, after
        return event

    def convict(self, request: Request) -> None:
        """Names the request as the culprit of incidents where it died at the same tokens. Elsewhere it was a victim."""
        deaths = request.history.deaths
        fatal = deaths[-1][1]
        ids = sorted({id for id, tokens in deaths if tokens.start < fatal.stop and fatal.start < tokens.stop})
        for file in filter(None, map(self._files.get, ids)):
            file.incident.culprit_request_id = request.id
            self._write(file)
        detail = f"request {request.id!r} is convicted: it failed every group that ran it, in incidents {listed(ids)}"
        self.note("conviction", detail, logging.ERROR, request_id=request.id, incidents=ids)

    def report(self, updates: Iterable[tuple[Incident | ServerEvent, bool]]) -> None:
        """Logs the changes from `Outages.updates`, and rewrites their incidents' files."""
        for entry, is_final in updates:
            if not is_final:
                text = f"{counted(entry.requests_failed, 'request')} failed: {listed(entry.failed_request_ids)}"
                _log(logging.WARNING, entry, text, "requests_failed", "failed_request_ids")
            elif entry.pause_seconds:
                _log(logging.INFO, entry, f"clients waited up to {entry.pause_seconds:.2f} s", "pause_seconds")
            if isinstance(entry, Incident) and entry.id in self._files:
                self._write(self._files[entry.id])

    def resolve(self, kind: RecoveryKind, resumed: int, recomputed: int) -> None:
        """Closes the open incidents, since a group serves again. The recovery's work is charged to the last of them."""
        if not self._open:
            return
        now = self._clock.now()
        self._metrics.note_recovery(now - self._open[0][1])
        last = self._open[-1][0].incident
        last.requests_resumed, last.tokens_recomputed = resumed, recomputed
        while self._open:
            file, found_at = self._open.popleft()
            file.incident.recover_seconds, file.incident.recovery = round(now - found_at, 4), kind
            file.timeline.append(Moment("serving", now - found_at))
            self._write(file)
        text = f"recovered by {kind} in {last.recover_seconds:.2f} s, with {counted(resumed, 'request')} resumed"
        fields = "recovery", "recover_seconds", "requests_resumed", "tokens_recomputed"
        _log(logging.INFO, last, f"{text} and {counted(recomputed, 'token')} to compute again", *fields)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, file: IncidentFile) -> None:
        if self._folder:
            stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(file.incident.time))
            path = self._folder / f"incident-{stamp}-{file.incident.id}.json"
            self._writer.submit(_replace_file, path, msgspec.json.encode(file))
            if self._most_files:
                self._writer.submit(_delete_oldest_files, self._folder, self._most_files)


def _log(level: int, entry: Incident | ServerEvent, text: str, *names: str) -> None:
    """In a JSON log, the line also carries these fields of the entry."""
    noun, title = ("incident", "incident") if isinstance(entry, Incident) else ("event", f"{entry.kind}, event")
    fields = {noun: entry.id} | {name: getattr(entry, name) for name in names}
    logger.log(level, "%s %d: %s", title, entry.id, text, extra={"fields": fields})


def _describe(group: Group, incident: Incident) -> str:
    who = "no single rank"
    if incident.rank is not None:
        member = group.members[incident.rank]
        who = f"rank {incident.rank} (pid {member.pid} on {member.device.host})"
    text = f"{incident.cause}, {who}: {incident.detail}; found in {incident.detect_seconds:.2f} s"
    if incident.damaged_since is None:
        return text
    since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(incident.damaged_since))
    return f"{text}; answers since {since} may be wrong"


def _evidence(group: Group, now: float, stacks: Mapping[int, str]) -> list[RankEvidence]:
    evidence = []
    for rank, member in enumerate(group.members):
        seen, code = member.seen, member.seen.exit_code
        evidence.append(
            RankEvidence(
                rank=rank,
                pid=member.pid,
                host=member.device.host,
                device_id=member.device.device_id,
                ticks=seen.ticks,
                last_step=seen.answered,
                heartbeat_age_seconds=now - seen.heard_at,
                exit_code=code if code is not None and code >= 0 else None,
                exit_signal=-code if code is not None and code < 0 else None,
                error=seen.error.summary if seen.error else None,
                stack=stacks.get(rank, ""),
            )
        )
    return evidence


def _writable_folder(name: str) -> Path:
    folder = Path(name).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"--incident-dir {name!r} cannot be written: {error.strerror}") from None
    return folder


def _replace_file(path: Path, content: bytes) -> None:
    """A reader never sees half a file, and a full disk costs only the file."""
    draft = path.with_name(f".{path.name}.tmp")
    try:
        draft.write_bytes(msgspec.json.format(content) + b"\n")
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        logger.warning("could not write %s: %s", path, error.strerror)


def _delete_oldest_files(folder: Path, most: int) -> None:
    """Earlier runs' files count too. A file that is not named as an incident is never touched."""
    try:
        names = filter(None, (_FILE_NAME.fullmatch(path.name) for path in folder.iterdir()))
        for name in sorted(names, key=lambda name: (name[1], int(name[2])))[:-most]:
            (folder / name[0]).unlink(missing_ok=True)
    except OSError as error:
        logger.warning("could not delete old files in %s: %s", folder, error.strerror)
