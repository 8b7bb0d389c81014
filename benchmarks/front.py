"""How many steps a second the front sustains, with two ranks that do no arithmetic.

python -m benchmarks.front [--against COMMIT_OR_FOLDER] [--rounds 5] [--streams 256]

The front's own time for a step is the CPU time of its whole process. It is taken with the ranks pausing in each step,
so that every token is written to its client by itself. The packets that arrive show whether that held.
With --against, the two fronts take turns in each case. Every figure is the median of the rounds.
"""

import argparse
import json
import random
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import idle_ranks
from tests.support.prompts import prompt
from tests.support.server import REAL_MODEL, Server

ROOT = Path(__file__).parent.parent
SECONDS = 2
PAUSE_SECONDS = 0.012
POSITIONS = 65536
# One layer makes a block small, so that 256 long contexts pass the memory plan. No rank here allocates any.
SHAPE = {"max_position_embeddings": POSITIONS, "num_hidden_layers": 1}
FLAGS = "-tp", 2, "--no-standby", "--load-format", "dummy", "--hf-overrides", json.dumps(SHAPE)
SIZES = "--kv-cache-memory-bytes", "4GiB", "--max-num-batched-tokens", 65536
WORDS = ["the", "house", "water", "green", "walks", "under", "small", "river", "stone", "light"]  # A token each.
SEEDS = count()
DATA_SEGS_IN = slice(152, 156)  # In Linux's struct tcp_info.


class Case(NamedTuple):
    streams: int
    context: int
    answer: int | None = None  # With a length, each stream that ends is replaced, over a new connection.


class Figures(NamedTuple):
    steps_a_second: float
    requests_a_second: float
    step_ms: float
    writes_a_token: float


CASES = [Case(1, 128), Case(16, 128), Case(256, 128), Case(16, 15000), Case(256, 15000), Case(256, 128, 128)]


class Clients:
    """Keeps a case's streams open, and discards their answers."""

    def __init__(self, server, case):
        self.ended = self._packets_of_ended = 0
        self._server, self._case = server, case
        self._selector = selectors.DefaultSelector()

    def __enter__(self):
        streams, context, answer = self._case
        for index in range(streams):
            # The first answers differ in length, so that the same number end in each step.
            self._open(answer + index % answer if answer else POSITIONS - context)
        return self

    def __exit__(self, *_):
        for key in self._selector.get_map().values():
            key.fileobj.close()
        self._selector.close()

    @property
    def packets(self):
        """Those with data. On loopback, each of the front's writes makes one."""
        return self._packets_of_ended + sum(packets_of(key.fileobj) for key in self._selector.get_map().values())

    def read_for(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(0.02)  # Few large reads keep this process off the cores.
            for key, _ in self._selector.select(0):
                data = key.fileobj.recv(1 << 22)
                assert data and b'"error"' not in data, f"a stream failed: {data[-300:]}"
                if data.endswith(b"\r\n0\r\n\r\n"):
                    assert self._case.answer, "a stream ended"
                    self.ended += 1
                    self._packets_of_ended += packets_of(key.fileobj)
                    self._selector.unregister(key.fileobj).fileobj.close()
                    self._open(self._case.answer)

    def _open(self, max_tokens):
        context, seed = self._case.context, next(SEEDS)
        given = " ".join(random.Random(seed).choices(WORDS, k=context)) if self._case.answer else prompt(context, seed)
        self._selector.register(open_stream(self._server, given, max_tokens), selectors.EVENT_READ)


def open_stream(server, given, max_tokens):
    body = {"prompt": given, "max_tokens": max_tokens, "ignore_eos": True, "stream": True, "temperature": 0}
    return send_completion(server, body)


def send_completion(server, body):
    """Over a bare socket, which costs the cores less than a client does."""
    content = json.dumps(body).encode()
    connection = socket.create_connection((server.client.base_url.host, server.client.base_url.port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(content) + content
    )
    return connection


def packets_of(connection):
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, DATA_SEGS_IN.stop)
    return int.from_bytes(info[DATA_SEGS_IN], sys.byteorder)


def measure(server, case):
    front = server.family()[0]

    def reading():
        status = server.status()
        steps, tokens = status["ranks"][0]["collectives"] / idle_ranks.COLLECTIVES_PER_STEP, status["generation_tokens"]
        return steps, tokens, clients.ended, time.monotonic(), sum(front.cpu_times()[:2]), clients.packets

    with Clients(server, case) as clients:
        while not clients.ended if case.answer else server.status()["requests_running"] < case.streams:
            clients.read_for(0.05)
        clients.read_for(0.2)
        before = reading()
        clients.read_for(SECONDS)
        steps, tokens, ended, seconds, cpu, writes = (now - then for now, then in zip(reading(), before, strict=True))
    server.wait_for_status(lambda status: not status["requests_running"] + status["requests_waiting"])
    full_steps = tokens / case.streams  # A front that is slow to replace streams has smaller steps.
    return Figures(steps / seconds, ended / seconds, 1000 * cpu / full_steps, writes / tokens)


def front_of(tree, pause):
    environment = {idle_ranks.STEP_SECONDS: str(pause), "PYTHONPATH": str(tree / "src")}
    command = [sys.executable, tree / "benchmarks/idle_ranks.py"]
    return Server(REAL_MODEL, *FLAGS, *SIZES, env=environment, command=command)


def run(trees, cases, rounds, pause):
    """For each case, each tree's figures."""
    with ExitStack() as stack:
        servers, results = [stack.enter_context(front_of(tree, pause)) for tree in trees], []
        for case in cases:
            taken = {server: [] for server in servers}
            for turn in range(rounds):
                for server in reversed(servers) if turn % 2 else servers:
                    taken[server].append(measure(server, case))
            results.append([Figures(*map(median, zip(*each, strict=True))) for each in taken.values()])
        return results


def tree_of(name, folder):
    """Unpacks a commit into `folder`. A checkout is used where it is."""
    if Path(name, "src").is_dir():
        return Path(name).resolve()
    archive = subprocess.run(["git", "archive", name], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Path(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--against", help="a commit, or the folder of another checkout")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--streams", type=int, choices=sorted({case.streams for case in CASES}), help="only these")
    options = parser.parse_args()
    cases = [case for case in CASES if options.streams in (None, case.streams)]
    with tempfile.TemporaryDirectory() as folder:
        trees = [ROOT, tree_of(options.against, folder)] if options.against else [ROOT]
        flat_out, paused = (run(trees, cases, options.rounds, pause) for pause in (0, PAUSE_SECONDS))
    print("| streams | context | answer | front | steps a second | requests a second | time for a step | ratio", end="")
    print(" | writes a token |\n" + "| --- " * 9 + "|")
    for case, rates, costs in zip(cases, flat_out, paused, strict=True):
        for name, rate, cost in zip(["this", options.against], rates, costs, strict=False):
            print(
                f"| {case.streams} | {case.context:,} | {case.answer or 'endless'} | {name}"
                f" | {rate.steps_a_second:,.0f} | {rate.requests_a_second:,.0f} | {cost.step_ms:.2f} ms"
                f" | {cost.step_ms / costs[-1].step_ms:.2f} | {cost.writes_a_token:.2f} |"
            )


if __name__ == "__main__":
    main()
