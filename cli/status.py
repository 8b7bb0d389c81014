"""Show a server's ranks and incidents, or a gateway's replicas."""

import argparse
from datetime import datetime
from typing import Any

import uvloop
from rich.table import Table
from rich.text import Text

from rankguard.gateway.status import GatewayStatus
from rankguard.spec.errors import SetupError
from rankguard.supervisor.telemetry.log import listed
from rankguard.supervisor.telemetry.status import Cost, Incident, Status
from rankguard.tools import terminal
from rankguard.tools.client import Client, add_server_arguments
from rankguard.tools.terminal import one_line, seconds, whole_number

NEWEST_ENTRIES = 10
COLOURS = {"serving": "green", "failed": "red", "down": "red"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    parser.add_argument("--incident", type=whole_number(0, 2**63), metavar="ID", help="show one, with its stack")


def run(args: argparse.Namespace) -> int:
    status = uvloop.run(_fetch(args))
    if isinstance(status, GatewayStatus):
        if args.incident is not None:
            raise SetupError("this is a gateway, and incidents are its replicas': give --url one of theirs")
        (terminal.print_json if args.json else _print_gateway)(status)
        return 0 if status.state == "serving" else 1
    incident = next((each for each in status.incidents if each.id == args.incident), None)
    if incident is None and args.incident is not None:
        raise SetupError(f"incident {args.incident} is not among the {len(status.incidents)} that the server remembers")
    if args.json:
        terminal.print_json(incident or status)
    elif incident:
        _print_incident(incident)
    else:
        _print_status(status)
    return 0 if status.state in ("serving", "recovering") else 1


async def _fetch(args: argparse.Namespace) -> Status | GatewayStatus:
    async with Client(args.url, args.api_key, timeout=10.0) as client:
        is_gateway = "replicas" in await client.get("/status", dict[str, Any])
        return await (client.get("/status", GatewayStatus) if is_gateway else client.get("/status", Status))


def _print_gateway(status: GatewayStatus) -> None:
    console = terminal.console()
    serving = sum(replica.state == "serving" for replica in status.replicas)
    console.print(_state(status.state) + f": a gateway, with {serving} of {len(status.replicas)} replicas serving")
    console.print(
        f"{status.requests_waiting} requests waiting, {status.streams_moved} moved, {status.requests_failed} failed"
    )
    table = terminal.table("replica", "state", "streams", "fingerprint")
    for replica in status.replicas:
        fingerprint = one_line(replica.fingerprint or "-")
        table.add_row(one_line(replica.url), _state(replica.state), str(replica.streams), fingerprint)
    console.print("", table)
    for replica in status.replicas:
        if replica.reason:
            console.print(one_line(f"{replica.url} is down: {replica.reason}"))


def _state(state: str, *, degraded: bool = False) -> Text:
    return Text(state, f"bold {'yellow' if degraded else COLOURS.get(state, 'yellow')}")


def _print_status(status: Status) -> None:
    console = terminal.console()
    degraded = 0 < len(status.ranks) < status.full_tensor_parallel_size
    size = f"{len(status.ranks)} of {status.full_tensor_parallel_size} ranks{' (degraded)' if degraded else ''}"
    # A standby is built only beside a group that serves.
    standby = "none" if status.standby == "warming" and not (status.ranks or status.standby_pids) else status.standby
    console.print(_state(status.state, degraded=degraded) + f": {size}, standby {standby}, epoch {status.epoch}")
    if status.model:
        console.print(one_line(f"{status.model}, on rankguard {status.version}"))
    if status.reason:
        console.print(one_line(status.reason))
    for fallback in status.fallbacks:
        console.print(one_line(str(fallback)))
    console.print(
        f"{status.requests_running} requests running, {status.requests_waiting} waiting, "
        f"{status.requests_failed} failed, {status.requests_refused} refused, "
        f"KV cache {status.kv_cache_usage:.0%} used"
    )
    for table in (_ranks(status), _set_aside(status), _events(status), _incidents(status)):
        if table.row_count:
            console.print("", table)
    console.print("\n`--incident ID` shows one with its stack." if status.incidents else "\nNo incidents.")


def _ranks(status: Status) -> Table:
    table = terminal.table("rank", "state", "host", "device", "pid", "heartbeat", "lag", "weights", "cache")
    for rank in status.ranks:
        table.add_row(
            str(rank.rank),
            Text(rank.state, "red" if rank.state == "silent" else ""),
            one_line(rank.host),
            one_line(rank.device),
            str(rank.pid),
            seconds(rank.heartbeat_age_seconds),
            seconds(rank.lag_seconds),
            f"{rank.weight_bytes / 2**20:,.0f} MiB",
            f"{rank.cache_bytes / 2**20:,.0f} MiB",
        )
    return table


def _set_aside(status: Status) -> Table:
    table = terminal.table("set aside", "host", "was", "since", "reason")
    for device in status.set_aside:
        role = "a spare" if device.full_rank is None else f"rank {device.full_rank}"
        table.add_row(
            one_line(device.device), one_line(device.host), role, _when(device.since), one_line(device.reason)
        )
    return table


def _events(status: Status) -> Table:
    table = terminal.table("event", "time", "waited", "failed", "detail")
    for event in status.events[-NEWEST_ENTRIES:]:
        table.add_row(event.kind, _when(event.time), *_cost(event), one_line(event.detail))
    return table


def _cost(entry: Cost) -> tuple[str, Text]:
    return seconds(entry.pause_seconds or None), Text(
        str(entry.requests_failed), "red" if entry.requests_failed else ""
    )


def _incidents(status: Status) -> Table:
    columns = "id", "time", "cause", "rank", "detect", "recover", "by", "resumed", "waited", "failed"
    table = terminal.table(*columns)
    for incident in status.incidents[-NEWEST_ENTRIES:]:
        table.add_row(
            str(incident.id),
            _when(incident.time),
            incident.cause,
            "-" if incident.rank is None else str(incident.rank),
            seconds(incident.detect_seconds),
            seconds(incident.recover_seconds),
            incident.recovery or "-",
            str(incident.requests_resumed),
            *_cost(incident),
        )
    return table


def _print_incident(incident: Incident) -> None:
    blamed = "no rank named" if incident.rank is None else f"rank {incident.rank}"
    print(f"Incident {incident.id} at {_when(incident.time)}: {incident.cause}, {blamed}")
    print(terminal.printable(incident.detail))
    print(f"Found in {seconds(incident.detect_seconds)}.", end=" ")
    if incident.recover_seconds is None:
        print("Not recovered yet.")
    else:
        print(
            f"Recovered by {incident.recovery} in {seconds(incident.recover_seconds)}: "
            f"{incident.requests_resumed} requests resumed, {incident.tokens_recomputed} tokens recomputed."
        )
    print(f"Clients waited up to {seconds(incident.pause_seconds)}." if incident.pause_seconds else "No client waited.")
    if incident.requests_failed:
        print(f"{incident.requests_failed} requests failed: {listed(incident.failed_request_ids)}.")
    if incident.culprit_request_id is not None:
        print(f"It was caused by the request {incident.culprit_request_id!r}.")
    print("\n" + terminal.printable(incident.stack or "No stack was obtained."))


def _when(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time).strftime("%b %d %H:%M:%S")
