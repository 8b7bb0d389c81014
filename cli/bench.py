"""Load any OpenAI-compatible server, and report its speed."""

import argparse
import random
from functools import partial
from pathlib import Path

import msgspec
import uvloop
from rich.progress import MofNCompleteColumn, Progress

from rankguard.spec.errors import SetupError
from rankguard.tools import terminal
from rankguard.tools.bench.load import LONGEST, Job, Report, measure, random_jobs, read_jobs
from rankguard.tools.client import Client, add_server_arguments
from rankguard.tools.terminal import number, whole_number

MOST_REQUESTS = 1_000_000
MOST_PROMPT_TOKENS = 100_000_000


def configure(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    length, count = whole_number(1, LONGEST), whole_number(1, MOST_REQUESTS)
    add = parser.add_argument
    add("--model", help="the model to ask for (default: the first that the server lists)")
    add("--input-len", type=length, default=128, help="tokens in each random prompt (default: %(default)s)")
    add("--output-len", type=length, default=128, help="tokens in each answer (default: %(default)s)")
    add("--prompts", type=Path, metavar="FILE", help='JSONL in place of random prompts: {"prompt", "max_tokens"}')
    add("--num-prompts", type=count, help="requests to send (default: 4 for each client, 32 at a rate, or the file)")
    add("--concurrency", type=count, help="most requests at once (default: 1, or no limit with --request-rate)")
    add("--request-rate", type=number(0.001), help="mean requests a second, arriving as a Poisson process")
    add("--warmup", type=whole_number(0, 1000), default=1, help="unmeasured requests first (default: %(default)s)")
    add("--seed", type=whole_number(0, 2**63), help="for prompts and arrivals (default: a new one, so no cache helps)")
    add("--timeout", type=number(0.1, 86400), default=600.0, help="longest silence in seconds (default: %(default)g)")


def run(args: argparse.Namespace) -> int:
    seed = random.randrange(2**31) if args.seed is None else args.seed
    model, report = uvloop.run(_bench(args, _jobs(args, seed), seed))
    if args.json:
        terminal.print_json({"model": model, "seed": seed, **msgspec.structs.asdict(report)})
    else:
        _print_report(model, seed, report)
    for problem, count in list(report.errors.items())[:10]:
        terminal.console(stderr=True).print(f"{count} of {report.requests} failed: {problem}", soft_wrap=True)
    return 1 if report.failed else 0


def _jobs(args: argparse.Namespace, seed: int) -> list[Job]:
    if args.prompts:
        jobs = read_jobs(args.prompts)
        if args.num_prompts and args.num_prompts > len(jobs):
            raise SetupError(f"--num-prompts is {args.num_prompts}, but {args.prompts} holds only {len(jobs)}")
        return jobs[: args.num_prompts]
    count = args.num_prompts or (32 if args.request_rate else 4 * (args.concurrency or 1))
    if (count + args.warmup) * args.input_len > MOST_PROMPT_TOKENS:
        raise SetupError(f"--num-prompts times --input-len is over the limit of {MOST_PROMPT_TOKENS:,} tokens")
    return random_jobs(count, args.input_len, seed)


async def _bench(args: argparse.Namespace, jobs: list[Job], seed: int) -> tuple[str, Report]:
    concurrency = args.concurrency or (len(jobs) if args.request_rate else 1)
    console = terminal.console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)
    async with Client(args.url, args.api_key, args.timeout) as client:
        model = args.model or await client.model_name()
        send = partial(measure, client, model, output_len=args.output_len, concurrency=concurrency)
        with bar:
            task = bar.add_task("warming up", total=len(jobs))
            report = await send(random_jobs(args.warmup, args.input_len, f"warm-up {seed}"))
            if not report.failed:
                bar.reset(task, description="measuring")
                report = await send(jobs, rate=args.request_rate, seed=seed, on_finish=lambda: bar.advance(task))
    return model, report


def _print_report(model: str, seed: int, report: Report) -> None:
    totals = terminal.table("", "total", "a second")
    totals.add_row("requests", f"{report.requests - report.failed:,}", f"{report.requests_per_second:,.2f}")
    totals.add_row("prompt tokens", f"{report.prompt_tokens:,}", f"{report.prompt_tokens_per_second:,.1f}")
    totals.add_row("output tokens", f"{report.output_tokens:,}", f"{report.output_tokens_per_second:,.1f}")
    times = terminal.table("milliseconds", "mean", "p50", "p90", "p99", "max")
    for name, spread in (
        ("to first token", report.time_to_first_token_seconds),
        ("between tokens", report.inter_token_seconds),
        ("whole request", report.request_seconds),
    ):
        if spread:
            times.add_row(name, *(f"{1000 * value:,.1f}" for value in msgspec.structs.astuple(spread)))
    for column in (*totals.columns[1:], *times.columns[1:]):
        column.justify = "right"
    console = terminal.console()
    console.print(f"{terminal.one_line(model)}, seed {seed}: {report.seconds:.1f} s, {report.failed} failed")
    console.print("", totals, "", times)
    if report.cached_tokens:
        console.print(f"\nThe server's prefix cache supplied {report.cached_tokens:,} of the prompt tokens.")
