"""Inject faults into a server under load, and judge the outcome."""

import argparse
import asyncio
import signal

import uvloop
from rich.text import Text

from rankguard.spec.errors import SetupError
from rankguard.tools import terminal
from rankguard.tools.chaos.load import Load
from rankguard.tools.chaos.run import Experiment, Verdict
from rankguard.tools.chaos.scenario import FAULT_NAMES, Event, check_events, named_events, read_scenario
from rankguard.tools.client import Client, add_server_arguments
from rankguard.tools.terminal import number, seconds, whole_number


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("scenario", metavar="SCENARIO", help=f"all, a YAML timeline, or one of: {', '.join(FAULT_NAMES)}")
    add_server_arguments(parser)
    add("--rank", type=whole_number(0, 2**16), help="the rank to strike (default: the last; each in turn for `all`)")
    add("--concurrency", type=whole_number(1, 1024), default=8, help="streams at once (default: %(default)s)")
    add("--output-len", type=whole_number(2, 2**20), default=64, help="most tokens an answer (default: %(default)s)")
    add(
        "--tolerance",
        type=number(0, 100),
        default=1.0,
        help="how far below the best log-probability rounding may put a token; 0 demands the baseline's very tokens "
        "(default: %(default)g)",
    )
    add("--timeout", type=number(0.1, 86400), default=180.0, help="longest wait in seconds (default: %(default)g)")


def run(args: argparse.Namespace) -> int:
    scenario = read_scenario(args.scenario)
    if isinstance(scenario, list) and args.rank is not None:
        raise SetupError("--rank does not apply to a timeline: give `rank` in its events")
    try:
        verdict = uvloop.run(_run(args, scenario))
    except asyncio.CancelledError:
        return 128 + signal.SIGTERM
    if args.json:
        terminal.print_json(verdict)
    else:
        _print_verdict(verdict)
    return 0 if verdict.passed else 1


async def _run(args: argparse.Namespace, scenario: str | list[Event]) -> Verdict:
    # These signals unwind as Ctrl-C does, so that the faults are lifted.
    if task := asyncio.current_task():
        for ending in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, task.cancel)
    announce = terminal.console(stderr=True).print
    async with Client(args.url, args.api_key, args.timeout) as client:
        load = Load(client, args.tolerance)
        experiment = Experiment(client, load, args.timeout, announce)
        status = await experiment.begin()
        events = scenario if isinstance(scenario, list) else named_events(scenario, status, args.rank)
        reuses_prefixes = any(event.fault == "cache_flip" for event in events) and await load.reuses_prefixes()
        if scenario == "all" and not reuses_prefixes:
            events = [event for event in events if event.fault != "cache_flip"]
        check_events(events, status, reuses_prefixes=reuses_prefixes)
        announce(f"recording a baseline of {args.concurrency} streams")
        await load.prepare(args.concurrency, args.output_len)
        return await experiment.run(events)


def _print_verdict(verdict: Verdict) -> None:
    table = terminal.table("fault", "rank", "cause", "blamed", "detect", "pause", "size", "streams", "result")
    for outcome in verdict.faults:
        table.add_row(
            outcome.fault,
            "-" if outcome.fault in ("clear", "poison") else str(outcome.rank),
            outcome.cause or "-",
            "-" if outcome.blamed_rank is None else str(outcome.blamed_rank),
            seconds(outcome.detect_seconds),
            seconds(outcome.pause_seconds),
            str(outcome.tensor_parallel_size or "-"),
            f"{outcome.streams - outcome.streams_lost}/{outcome.streams}",
            Text("FAILED", "bold red") if outcome.problems else Text("ok", "green"),
        )
    console = terminal.console()
    console.print("", table, "")
    for outcome in verdict.faults:
        for problem in outcome.problems:
            console.print(f"{outcome.fault}: {problem}", soft_wrap=True)
    console.print(
        f"{'Passed' if verdict.passed else 'FAILED'}: {verdict.streams} streams, {verdict.streams_lost} lost, "
        f"{verdict.streams_identical} with the baseline's very tokens."
    )
