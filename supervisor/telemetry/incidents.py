"""The record of each fault: a log line, an entry in `/status`, and a file. None of them holds any user's text."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Literal

import msgspec
from msgspec import Struct

from rankguard.spec.errors import SetupError
from rankguard.supervisor.clock import RunClock
from rankguard.supervisor.events import Fenced
from rankguard.supervisor.group import Group
from rankguard.supervisor.telemetry.metrics import Metrics
from rankguard.supervisor.telemetry.status import Incident, RecoveryKind

logger = logging.getLogger("rankguard")

FILE_VERSION = 1
KEPT_INCIDENTS = 100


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
    steps: list[StepShape]  # Those in flight, oldest first.


class Incidents:
    def __init__(self, folder: str | None, clock: RunClock, metrics: Metrics) -> None:
        self.recent: deque[Incident] = deque(maxlen=KEPT_INCIDENTS)
        self._open: deque[tuple[IncidentFile, float]] = deque(maxlen=KEPT_INCIDENTS)
        self._ids = count(1)
        self._clock = clock
        self._metrics = metrics
        self._folder = _writable_folder(folder) if folder else None
        self._writer = ThreadPoolExecutor(1, "incident-writer")

    def record(self, group: Group, event: Fenced) -> None:
        verdict, found_at, stacks, lost = event.verdict, event.found_at, event.stacks, event.lost
        assert verdict
        fenced = self._clock.now() - found_at
        incident = Incident(
            id=next(self._ids),
            time=time.time() - fenced,
            epoch=group.epoch,
            cause=verdict.cause,
            rank=verdict.rank,
            detail=verdict.detail,
            stack=stacks.get(verdict.rank or 0, ""),
            detect_seconds=round(found_at - verdict.since, 4),
            damaged_since=verdict.damaged_since,
        )
        timeline = [Moment("last_healthy", -incident.detect_seconds), Moment("verdict", 0), Moment("fenced", fenced)]
        steps = [
            StepShape(len(p.segments), p.tokens, max((segment.stop for segment in p.segments), default=0)) for p in lost
        ]
        file = IncidentFile(FILE_VERSION, incident, timeline, _evidence(group, found_at, stacks), steps)
        self.recent.append(incident)
        self._open.append((file, found_at))
        self._metrics.note_incident(incident)
        logger.warning("incident %d: %s", incident.id, _describe(group, incident))
        self._write(file)

    def resolve(self, kind: RecoveryKind, resumed: int, recomputed: int) -> None:
        """A group serves again. The work that this took is put down to the last incident before it."""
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

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, file: IncidentFile) -> None:
        if self._folder:
            stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(file.incident.time))
            path = self._folder / f"incident-{stamp}-{file.incident.id}.json"
            self._writer.submit(_replace_file, path, msgspec.json.encode(file))


def _describe(group: Group, incident: Incident) -> str:
    who = "no single rank"
    if incident.rank is not None:
        member = group.members[incident.rank]
        who = f"rank {incident.rank} (pid {member.pid} on {member.slot.host})"
    return f"{incident.cause}, {who}: {incident.detail}; found in {incident.detect_seconds:.2f} s"


def _evidence(group: Group, now: float, stacks: Mapping[int, str]) -> list[RankEvidence]:
    evidence = []
    for rank, member in enumerate(group.members):
        seen, code = member.seen, member.seen.exit_code
        evidence.append(
            RankEvidence(
                rank=rank,
                pid=member.pid,
                host=member.slot.host,
                device_id=member.slot.device_id,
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
        logger.warning("could not write %s: %s", path, error.strerror)
