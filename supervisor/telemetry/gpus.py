"""The front's view of every card, from NVML: for `/status`, the metrics, events and incidents.

All of this is evidence. No verdict depends on it, and every question is answered from memory.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf
from typing import Protocol

from rankguard.rpc.keeper import HostLostError, ReadGpus
from rankguard.rpc.nvml import KEPT_XIDS, GpuReport, Sample
from rankguard.supervisor.cluster import Cluster, Device
from rankguard.supervisor.telemetry.log import counted
from rankguard.supervisor.telemetry.status import EventKind, Gpu, Incident, Xid

POLL_SECONDS = 0.5
STALE_SECONDS = 5.0
KEPT_SAMPLES = 256  # Enough to look back to a verdict, from the end of the longest fence.
RECENT_SECONDS = 30.0  # An error this long before a verdict is named with the incident.
LATE_SECONDS = 10.0  # An error this long after the incident's record is added to it.
REPEAT_SECONDS = 60.0  # A card that repeats an error gets one event in this time.

Note = Callable[[EventKind, str, int], object]


class HasGpu(Protocol):
    gpu: Gpu | None


class _Card:
    """One card's recent past. Times are Unix times."""

    def __init__(self, uuid: str) -> None:
        self.uuid = uuid
        self._samples: deque[tuple[float, Sample]] = deque(maxlen=KEPT_SAMPLES)
        self._xids: deque[Xid] = deque(maxlen=KEPT_XIDS)
        self._xid_count = 0
        self._uncorrected: int | None = None  # The last count that could be read.
        self._uncorrected_rises: deque[tuple[float, int]] = deque(maxlen=KEPT_SAMPLES)
        self._noted_at: dict[int | None, float] = {}  # By Xid code, and None for ECC errors.

    def update(self, report: GpuReport, now: float) -> bool:
        """Returns whether the report holds a new error. ECC errors from before the first report are not new."""
        self._samples.append((now - report.age_seconds, report.sample))
        self._xids.extend(Xid(round(now - age, 3), code) for age, code in report.new_xids)
        self._xid_count += report.new_xid_count
        rise = 0
        if (uncorrected := report.sample.ecc_uncorrected) is not None:
            rise = 0 if self._uncorrected is None else max(0, uncorrected - self._uncorrected)
            self._uncorrected = uncorrected
        if rise:
            self._uncorrected_rises.append((now, rise))
        return bool(rise or report.new_xids)

    def status(self, at: float) -> Gpu:
        """The sensors as they were at that time, and the errors up to now."""
        past = (entry for entry in reversed(self._samples) if entry[0] <= at)
        (read_at, sample), latest = next(past, self._samples[0]), self._samples[-1][1]
        return Gpu(
            name=sample.name,
            uuid=sample.uuid,
            temperature_celsius=sample.temperature_celsius,
            sm_clock_mhz=sample.sm_clock_mhz,
            throttle_reasons=sample.throttle_reasons,
            ecc_corrected=latest.ecc_corrected,
            ecc_uncorrected=latest.ecc_uncorrected,
            xids=list(self._xids),
            xid_count=self._xid_count,
            age_seconds=round(max(0.0, at - read_at), 3),
            stale=at - read_at > STALE_SECONDS,
        )

    def errors_since(self, since: float) -> list[str]:
        codes = [xid.code for xid in self._xids if xid.time >= since]
        return _error_words(codes, sum(rise for at, rise in self._uncorrected_rises if at >= since))

    def errors_to_note(self, report: GpuReport, now: float) -> list[str]:
        """The errors of the latest update, less those that have had an event lately."""
        codes = [code for _, code in report.new_xids if self._is_due(code, now)]
        rise = sum(rise for at, rise in self._uncorrected_rises if at == now)
        return _error_words(codes, rise if rise and self._is_due(None, now) else 0)

    def _is_due(self, code: int | None, now: float) -> bool:
        if is_due := now - self._noted_at.get(code, -inf) > REPEAT_SECONDS:
            self._noted_at[code] = now
        return is_due


@dataclass
class _Evidence:
    """An incident, and where each of its ranks' cards is written down."""

    incident: Incident
    ranks: list[tuple[HasGpu, _Card | None]]
    on_change: Callable[[str], None]
    open_until: float
    findings: str = ""

    def fill(self) -> None:
        incident, findings = self.incident, []
        for rank, (evidence, card) in enumerate(self.ranks):
            if not card:
                continue
            gpu = evidence.gpu = card.status(incident.time)
            words = card.errors_since(incident.time - RECENT_SECONDS)
            if rank == incident.rank:
                incident.gpu = gpu
                # Busy cards are often at their power cap, so the others' throttling is left to the file.
                if gpu.throttle_reasons and not gpu.stale:
                    words.append(f"throttling ({', '.join(gpu.throttle_reasons)})")
            if words:
                findings.append(f"{_joined(words)} on rank {rank}")
        self.findings = f"NVML reports {', '.join(findings)}" if findings else ""


class Gpus:
    def __init__(self) -> None:
        self._cards: dict[Device, _Card] = {}
        self._open: list[_Evidence] = []

    @contextmanager
    def watching(self, cluster: Cluster, name: Callable[[Device], str], note: Note) -> Iterator[None]:
        """Asks each host's keeper for news meanwhile. Enter this once the devices have been surveyed."""
        hosts: dict[str, list[Device]] = {}
        for device in cluster.devices:
            hosts.setdefault(device.host, []).append(device)
        tasks = [asyncio.create_task(self._poll(cluster, devices, name, note)) for devices in hosts.values()]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def status(self, device: Device) -> Gpu | None:
        return card.status(time.time()) if (card := self._cards.get(device)) else None

    def all(self) -> dict[Device, Gpu]:
        """Spares and cards that are set aside too, so that no series of the metrics has a gap in a recovery."""
        return {device: card.status(time.time()) for device, card in self._cards.items()}

    def add_evidence(
        self, incident: Incident, ranks: Sequence[HasGpu], devices: Sequence[Device], on_change: Callable[[str], None]
    ) -> str:
        """Sets `gpu` on the incident and its ranks, and returns NVML's findings in words, if there are any.

        An error that comes soon afterwards sets them again, and calls `on_change` with the findings if they differ.
        """
        now, cards = time.time(), map(self._cards.get, devices)
        evidence = _Evidence(incident, list(zip(ranks, cards, strict=True)), on_change, now + LATE_SECONDS)
        evidence.fill()
        self._open = [each for each in (*self._open, evidence) if each.open_until >= now]
        return evidence.findings

    async def _poll(self, cluster: Cluster, devices: list[Device], name: Callable[[Device], str], note: Note) -> None:
        has_cards = False
        while True:
            with suppress(HostLostError):
                reports = await cluster.keeper(devices[0].host).call(ReadGpus())
                if reports is None and not has_cards:
                    return  # The host has CPU ranks, or no NVML.
                has_cards = True  # A keeper that takes this one's place has none until they are surveyed again.
                for device, errors in self._update(devices, reports or {}):
                    note("gpu_error", f"NVML reports {errors} on {name(device)} of {device.host}", logging.WARNING)
            await asyncio.sleep(POLL_SECONDS)

    def _update(self, devices: list[Device], reports: dict[int, GpuReport]) -> list[tuple[Device, str]]:
        """Returns the errors that deserve an event."""
        now, errors = time.time(), []
        for device in devices:
            if device.device_id not in reports:
                self._cards.pop(device, None)  # The card was on a host whose place another has taken.
        for device_id, report in reports.items():
            sharing = [device for device in devices if device.device_id == device_id]
            card = self._cards.get(sharing[0])
            if not card or card.uuid != report.sample.uuid:
                card = _Card(report.sample.uuid)
            self._cards |= dict.fromkeys(sharing, card)
            if card.update(report, now):
                self._amend_incidents(now)
                if words := card.errors_to_note(report, now):
                    errors.append((sharing[0], _joined(words)))
        return errors

    def _amend_incidents(self, now: float) -> None:
        for evidence in self._open:
            if evidence.open_until >= now:
                before = evidence.findings
                evidence.fill()
                if evidence.findings != before:
                    evidence.on_change(evidence.findings)


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _error_words(xid_codes: list[int], uncorrected: int) -> list[str]:
    words = [f"Xid {code}" for code in dict.fromkeys(xid_codes)]
    return [*words, counted(uncorrected, "new uncorrected ECC error")] if uncorrected else words
