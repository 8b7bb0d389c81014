"""What `rankguard chaos` injects and when, and what the server should make of each fault."""

import difflib
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import yaml

from rankguard.spec.errors import SetupError
from rankguard.supervisor.interface import Fault, FaultName
from rankguard.supervisor.telemetry.status import Cause, Damage, Incident, Status
from rankguard.tools.terminal import one_line

FAULT_NAMES: tuple[FaultName, ...] = get_args(FaultName)
LARGEST_FILE = 2**20
SLOW_DEVICE_FACTOR = 8  # For a named scenario: slow enough that even one rank is faster without the device.

# The verdicts that prove a fault was found. Faults that are not here must cause no incident.
CAUSES: dict[str, set[Cause]] = {
    "kill": {"exited"},
    "freeze": {"unresponsive"},
    "hang": {"stalled"},
    "skip_collective": {"corrupt", "stalled"},
    "oom": {"out_of_memory"},
    "error": {"error"},
    "nan": {"corrupt"},
    "bit_flip": {"corrupt"},
    "cache_flip": {"corrupt"},
    "wrong_arithmetic": {"corrupt"},
    "slow_device": {"slow"},
    "poison": {"exited"},
    "bad_device": {"error"},
    "device_lost": {"device_lost"},
    "host_lost": {"host_lost"},
}
# The verdicts that may come first, before the server knows what was lost.
FIRST_SIGNS: dict[str, set[Cause]] = {
    "bad_device": {"error"},
    "device_lost": {"exited"},
    "host_lost": {"exited", "unresponsive", "stalled", "error"},
}
# The check that must find it. A flipped weight may make the ranks disagree before any check sees it.
DAMAGE: dict[str, set[Damage | None]] = {
    "bit_flip": {"weights", None},
    "cache_flip": {"cache"},
    "wrong_arithmetic": {"arithmetic"},
}
# These last until `device_back`. Each has the rank that it strikes by default. A device that fails again stays away
# for longer, so the ranks differ, and the last is the likeliest to be on another host than the front.
DEVICE_FAULTS = {"slow_device": 0, "wrong_arithmetic": -2, "bad_device": -1, "device_lost": -1, "host_lost": -1}
# These strike again and again, until they are cleared.
RECURRING = ("oom", "poison")


class Event(Fault, forbid_unknown_fields=True):
    """One line of a timeline. The event waits for its time, and for the server to recover from the one before."""

    at: Annotated[float, msgspec.Meta(ge=0, le=7 * 86400)] = 0.0
    wait_for_standby: bool = True

    def body(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Fault.__struct_fields__}


class Timeline(msgspec.Struct, forbid_unknown_fields=True):
    events: Annotated[list[Event], msgspec.Meta(min_length=1)]


def read_scenario(text: str) -> str | list[Event]:
    """Gives `all`, a fault's name, or a file's events."""
    name = _plain(text)
    names = ("all", *FAULT_NAMES)
    if name in names:
        return name
    path = Path(text)
    if not path.suffix and len(path.parts) == 1 and not path.exists():
        near = difflib.get_close_matches(name, names, 1)
        hint = f"did you mean {near[0]}?" if near else f"the names are {', '.join(names)}"
        raise SetupError(one_line(f"{text!r} is neither a scenario's name nor a file; {hint}"))
    return read_timeline(path)


def read_timeline(path: Path) -> list[Event]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
        if len(content) > LARGEST_FILE:
            raise SetupError(f"{path} is over the limit of {LARGEST_FILE:,} bytes")
        document = yaml.safe_load(content)
        if not isinstance(document, dict) or not isinstance(document.get("events"), list):
            raise SetupError(f"{path}: a timeline has the key `events`, with a list of faults under it")
        document["events"] = [_plain_event(event) for event in document["events"]]
        return msgspec.convert(document, Timeline, strict=False).events
    except (OSError, yaml.YAMLError, ValueError, msgspec.ValidationError, RecursionError) as error:
        raise SetupError(one_line(f"{path}: {error}")) from error


def named_events(name: str, status: Status, rank: int | None) -> list[Event]:
    """The events of `all` or of one fault, fitted to this server. Each lasting fault is followed by its cure."""
    if name == "all":
        names = ["kill", "freeze", "hang", "skip_collective", "error", "nan", "slow", "bit_flip", "cache_flip"]
        names += ["poison", "oom"]
        names += ["slow_device", "wrong_arithmetic", "bad_device", "device_lost"] * (len(status.ranks) > 1)
        names += ["host_lost"] * (len({each.host for each in status.ranks}) > 1)
    else:
        names = ["device_lost" if name == "device_back" else name]
    events = []
    for turn, fault in enumerate(names):
        default = DEVICE_FAULTS.get(fault, -1 - turn) if name == "all" else -1
        cures = ["clear"] if fault in RECURRING else ["device_back"] if fault in DEVICE_FAULTS else []
        for each in (fault, *cures):
            fields = {"fault": each, "rank": default % len(status.ranks) if rank is None else rank}
            if each == "slow_device":
                fields["factor"] = SLOW_DEVICE_FACTOR
            events.append(msgspec.convert(fields, Event))
    return events


def check_events(events: list[Event], status: Status, *, reuses_prefixes: bool) -> None:
    """Refuses events that this server cannot take, or could never find."""
    highest, faults = max(event.rank for event in events), {event.fault for event in events}
    if highest >= len(status.ranks):
        raise SetupError(f"there is no rank {highest}: the server has ranks 0 to {len(status.ranks) - 1}")
    if "slow_device" in faults and len(status.ranks) == 1:
        raise SetupError("slow_device needs 2 ranks or more, since a rank is slow only beside others")
    if "cache_flip" in faults and not reuses_prefixes:
        raise SetupError("cache_flip needs the prefix cache, and this server reused nothing of a repeated prompt")


def finding(event: Event, incidents: list[Incident]) -> Incident | None:
    """The first incident that is the right verdict on this fault."""
    return next((incident for incident in incidents if incident.cause in CAUSES.get(event.fault, ())), None)


def misjudgements(
    event: Event, incidents: list[Incident], before: Status, recurring: set[Cause], slow_ranks: Container[int] = ()
) -> list[str]:
    """What is wrong with the incidents that followed `event`.

    `recurring` are the causes of uncleared faults, and `slow_ranks` are on devices that are still slow.
    """
    problems = []
    found = finding(event, incidents)
    if found and found.rank not in _ranks_to_blame(event, before):
        blamed = "no rank" if found.rank is None else f"rank {found.rank}"
        problems.append(f"{blamed} was blamed instead of rank {event.rank}")
    if found and event.fault in DAMAGE and found.damage not in DAMAGE[event.fault]:
        problems.append(f"incident {found.id} names the wrong damage: {found.damage or 'none'}")
    # An `oom` may cause no incident, if an earlier one has left the steps too small to fail.
    if found is None and event.fault in CAUSES and event.fault != "oom":
        problems.append(f"no incident had the cause {' or '.join(sorted(CAUSES[event.fault]))}")
    allowed = recurring | (FIRST_SIGNS[event.fault] | CAUSES[event.fault] if event.fault in FIRST_SIGNS else set())
    for incident in incidents:
        is_slowed = incident.cause == "slow" and incident.rank is not None and incident.rank in slow_ranks
        if incident is not found and incident.cause not in allowed and not is_slowed:
            problems.append(one_line(f"unexpected incident {incident.id}, {incident.cause}: {incident.detail}"))
    return problems


def _ranks_to_blame(event: Event, before: Status) -> set[int | None]:
    if event.fault == "poison" or len(before.ranks) == 1:
        return {None, *(each.rank for each in before.ranks)}
    if event.fault == "host_lost":
        hosts = {each.host for each in before.ranks if each.rank == event.rank}
        return {None, *(each.rank for each in before.ranks if each.host in hosts)}
    return {event.rank}


def _plain_event(event: object) -> object:
    if not isinstance(event, dict):
        return event
    plain = {_plain(str(key)): value for key, value in event.items()}
    if isinstance(plain.get("fault"), str):
        plain["fault"] = _plain(plain["fault"])
    return plain


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")
