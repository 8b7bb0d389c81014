"""Devices that are set aside: when one is taken out of use, and when it returns.

A probe checks a device that is set aside: it surveys the device, tries the links from its host to the healthy ones, and
runs the control there in a group of its own.

    from       to         when
    healthy    set aside  it cannot be opened, its host is lost, or its rank would not die
    healthy    set aside  its rank failed to start or to run the control, twice in a row
    healthy    set aside  its arithmetic is wrong, or the group has left it for being slow
    healthy    set aside  the network is cut between its host and another, and this side costs fewer devices
    set aside  probing    its wait is over: 2 s, or four times the last wait if it had only just returned
    set aside  probing    the model fits on no other devices, and this one is only slow or cut off
    probing    set aside  the probe failed. The next comes in 1 to 15 s
    probing    healthy    the probe passed. A slow device must be fast again, unless the model needs it

Invariants:
1. A device is set aside only for the reasons above. So kills, freezes and clients' requests never count against it.
2. A device returns only when a probe passes.
3. Every device is either healthy or set aside. One that is set aside has exactly one probe, running or scheduled.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from logging import WARNING
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from rankguard.supervisor import events as ev
from rankguard.supervisor.cluster import Device
from rankguard.supervisor.recovery.backoff import back_off
from rankguard.supervisor.slowness import SLOW

FAILURES_TO_SET_ASIDE = 2
FAILURES_TO_REFUSE_REQUESTS = 3
RELAPSE_SECONDS = 600.0  # A device that fails this soon after its return has relapsed.


Kind = Literal["broken", "slow", "cut"]


class Exclusion(Struct, frozen=True):
    reason: str
    probe_at: float | None  # None while a probe runs.
    failed_probes: int = 0
    kind: Kind = "broken"


class Devices(Struct, kw_only=True):
    all: tuple[Device, ...]
    healthy: tuple[Device, ...]  # In the order of `all`.
    aside: Mapping[Device, Exclusion] = {}
    returns: Mapping[Device, tuple[float, int]] = {}  # When each last returned, and its relapses in a row.
    failures: tuple[Device | None, ...] = ()  # The device at fault, if known, in the latest failed starts and controls.

    @property
    def every_group_fails(self) -> bool:
        """Starts or controls keep failing, and no one device explains that."""
        return len(self.failures) == FAILURES_TO_REFUSE_REQUESTS

    def healthy_with(self, device: Device) -> list[Device]:
        return [other for other in self.all if other == device or other not in self.aside]

    def note_failure(self, at_fault: Device | None, detail: str, now: float) -> list[ev.Action]:
        """A group failed to start or to run the control, and not by a kill or a freeze."""
        self.failures = (*self.failures, at_fault)[-FAILURES_TO_REFUSE_REQUESTS:]
        if not at_fault or self.failures[-FAILURES_TO_SET_ASIDE:].count(at_fault) < FAILURES_TO_SET_ASIDE:
            return []
        self.failures = ()
        return self.set_aside(at_fault, detail, now)

    def note_working_group(self) -> None:
        self.failures = ()

    def note_fenced(self, fenced: ev.Fenced, now: float) -> list[ev.Action]:
        """Sets aside each device whose rank may still be alive, since that rank pins the device's memory."""
        alive = [fenced.devices[rank] for rank, code in fenced.exit_codes.items() if code is None]
        reasons = dict.fromkeys(alive, "its rank would not die")
        reasons |= {device: "its host does not answer" for device in fenced.devices if device.host in fenced.lost_hosts}
        return [action for device, reason in reasons.items() for action in self.set_aside(device, reason, now)]

    def note_cuts(self, cuts: Sequence[tuple[str, str]], now: float) -> list[ev.Action]:
        """Sets hosts aside until no cut is left: first the one in most cuts, then the smallest, then the last."""
        sizes, actions = Counter(device.host for device in self.healthy), []
        while cuts := [cut for cut in cuts if all(host in sizes for host in cut)]:
            host = max(reversed(sizes), key=lambda host: (sum(host in cut for cut in cuts), -sizes[host]))
            others = ", ".join(other for cut in cuts if host in cut for other in cut if other != host)
            for device in [device for device in self.healthy if device.host == host]:
                actions += self.set_aside(device, f"its host cannot reach {others}", now, "cut")
            del sizes[host]
        return actions

    def set_aside(self, device: Device, reason: str, now: float, kind: Kind = "broken") -> list[ev.Action]:
        """Each relapse keeps the device away four times as long, so that the group's size cannot flap."""
        if device in self.aside:
            return []
        returned_at, relapses = self.returns.get(device, (-RELAPSE_SECONDS, 0))
        relapses = relapses + 1 if now - returned_at < RELAPSE_SECONDS else 0
        probe_at = now + back_off(relapses + 1, 2, RELAPSE_SECONDS, growth=4)
        self.returns = {**self.returns, device: (returned_at, relapses)}
        self.aside = {**self.aside, device: Exclusion(reason, probe_at, kind=kind)}
        self.healthy = tuple(other for other in self.healthy if other != device)
        return [ev.SetAside(device, reason)]

    def note_no_room(self, now: float) -> None:
        """A device that is only slow, or cut off from hosts that may be gone, is better than none."""
        waiting = {device: each for device, each in self.aside.items() if each.kind != "broken" and each.probe_at}
        self.aside = {**self.aside, **{device: replace(each, probe_at=now) for device, each in waiting.items()}}

    def start_due_probes(self, now: float) -> list[Device]:
        """Returns the devices to probe now."""
        due = [device for device, entry in self.aside.items() if entry.probe_at is not None and now >= entry.probe_at]
        for device in due:
            self.aside = {**self.aside, device: replace(self.aside[device], probe_at=None)}
        return due

    def note_passed_probe(self, device: Device, slowdown: float, is_needed: bool, now: float) -> list[ev.Action]:
        if self.aside[device].kind == "slow" and slowdown >= SLOW and not is_needed:
            return self.note_failed_probe(device, f"it takes {slowdown:.1f} times as long as the others", now)
        self.healthy = tuple(self.healthy_with(device))
        self.aside = {other: entry for other, entry in self.aside.items() if other != device}
        self.returns = {**self.returns, device: (now, self.returns[device][1])}
        return [ev.TakeBack(device)]

    def note_failed_probe(self, device: Device, problem: str, now: float) -> list[ev.Action]:
        if not (entry := self.aside.get(device)):
            return self.set_aside(device, problem, now)  # A survey at launch, or before a move, found it.
        failures = entry.failed_probes + 1
        entry = replace(entry, probe_at=now + back_off(failures, 1, 15, 1.5), failed_probes=failures)
        self.aside = {**self.aside, device: entry}
        if failures > 1:
            return []
        return [ev.Log(WARNING, f"device {device.device_id} on {device.host} still fails: {problem}")]
