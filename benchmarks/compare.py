"""Compares running OpenAI-compatible servers, taking turns between them, and writes a table and a chart.

    python benchmarks/compare.py rankguard=http://127.0.0.1:8000 llama.cpp=http://127.0.0.1:8080 --chart speed.svg

A server whose best settings differ by workload can be several: `NAME@WORKLOAD=URL` stands in for NAME on that one.
"""

import argparse
import random
import statistics
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

import uvloop

from rankguard.spec.errors import SetupError
from rankguard.tools.bench.load import measure, random_jobs
from rankguard.tools.client import Client, environment_api_key
from rankguard.tools.terminal import whole_number


@dataclass(frozen=True)
class Workload:
    title: str
    clients: int
    requests: int
    input_len: int
    output_len: int

    @property
    def unit(self) -> str:
        return "prompt tokens/s" if self.output_len == 1 else "tokens/s"


WORKLOADS = {
    "single": Workload("1 client, 128 in and 128 out", clients=1, requests=3, input_len=128, output_len=128),
    "batch": Workload("16 clients, 128 in and 128 out", clients=16, requests=32, input_len=128, output_len=128),
    "prefill": Workload("4,096 tokens in", clients=1, requests=1, input_len=4096, output_len=1),
}
COLOURS = ("#2563eb", "#8b95a7", "#d08a1d", "#2f9e6e", "#a855c8")

Speeds = dict[Workload, dict[str, list[float]]]  # By server: one figure for each round.


def read_servers(pairs: list[str], workload: str) -> dict[str, str]:
    """Each server's URL for this workload."""
    urls: dict[str, str] = {}
    for pair in pairs:
        label, _, url = pair.partition("=")
        name, _, only = label.partition("@")
        if not name or not url or label in urls or (only and only not in WORKLOADS):
            raise SetupError(f"{pair!r} is not a new NAME=URL, or NAME@WORKLOAD=URL with one of {', '.join(WORKLOADS)}")
        urls[label] = url
    names = dict.fromkeys(label.partition("@")[0] for label in urls)
    for name in names:
        if name not in urls and f"{name}@{workload}" not in urls:
            raise SetupError(f"{name} has no URL for the workload {workload}")
    return {name: urls.get(f"{name}@{workload}") or urls[name] for name in names}


async def speed(url: str, workload: Workload, seed: int) -> float:
    async with Client(url, environment_api_key()) as client:
        jobs = random_jobs(workload.requests, workload.input_len, seed)
        model = await client.model_name()
        report = await measure(client, model, jobs, workload.output_len, concurrency=workload.clients)
    if report.failed:
        raise SetupError(f"{url} failed {report.failed} requests: {next(iter(report.errors))}")
    if report.cached_tokens > report.prompt_tokens / 50:
        raise SetupError(f"{url} had {report.cached_tokens} of the prompt tokens cached, which is no fair measure")
    return report.prompt_tokens_per_second if workload.output_len == 1 else report.output_tokens_per_second


async def compare(servers: dict[Workload, dict[str, str]], rounds: int) -> Speeds:
    """In a round, all servers get the same new prompts. Who goes first rotates, so that drift favours nobody."""
    speeds: Speeds = {workload: {name: [] for name in urls} for workload, urls in servers.items()}
    for workload, urls in servers.items():
        warm_up = Workload("", workload.clients, workload.clients, min(workload.input_len, 512), output_len=8)
        for url in urls.values():
            await speed(url, warm_up, random.getrandbits(63))
    for turn in range(rounds):
        for workload, urls in servers.items():
            seed, names, first = random.getrandbits(63), list(urls), turn % len(urls)
            for name in names[first:] + names[:first]:
                speeds[workload][name].append(figure := await speed(urls[name], workload, seed))
                print(f"round {turn + 1}, {workload.title}, {name}: {figure:,.1f} {workload.unit}", file=sys.stderr)
    return speeds


def markdown_table(speeds: Speeds) -> str:
    """Each cell is the median of the rounds, with their range."""
    names = [name.replace("|", r"\|") for name in next(iter(speeds.values()))]
    rows = [["work", *names, *(f"{names[0]} ÷ {other}" for other in names[1:])], ["---"] * (2 * len(names))]
    for workload, by_name in speeds.items():
        cells = [f"{statistics.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})" for each in by_name.values()]
        ours, *others = map(statistics.median, by_name.values())
        rows.append([f"{workload.title}: {workload.unit}", *cells, *(f"{ours / other:.2f}" for other in others)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def svg_chart(speeds: Speeds) -> str:
    """One group of bars for each workload, on a scale of its own."""
    left = 32 + 8 * max(len(name) for name in next(iter(speeds.values())))
    parts, y = [], 8
    for workload, by_name in speeds.items():
        medians = {name: statistics.median(figures) for name, figures in by_name.items()}
        parts.append(f'<text x="16" y="{y + 22}" font-weight="600">{workload.title}: {workload.unit}</text>')
        y += 32
        for index, (name, median) in enumerate(medians.items()):
            length, colour = 460 * median / max(medians.values()), COLOURS[index % len(COLOURS)]
            parts += [
                f'<text x="{left - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{left}" y="{y}" width="{length:.1f}" height="19" rx="3" fill="{colour}"/>',
                f'<text x="{left + length + 8:.1f}" y="{y + 14}">{median:,.0f}</text>',
            ]
            y += 24
    size = f'width="{left + 540}" height="{y + 12}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#171b24">'
    return "\n".join([opening, f'<rect {size} rx="8" fill="#fff"/>', *parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL", help="the first is compared with the others")
    parser.add_argument("--rounds", type=whole_number(1, 100), default=3, help="(default: %(default)s)")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--table", type=Path, help="write the Markdown table here too")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    args = parser.parse_args()
    try:
        servers = {WORKLOADS[name]: read_servers(args.servers, name) for name in args.workloads}
        speeds = uvloop.run(compare(servers, args.rounds))
        print(markdown_table(speeds), end="")
        for path, write in ((args.table, markdown_table), (args.chart, svg_chart)):
            if path:
                path.write_text(write(speeds), encoding="utf-8")
    except (SetupError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
