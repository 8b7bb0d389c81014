"""How soon the faults that kill nothing are found, and what the checks cost. Servers run at default settings.

python -m benchmarks.quiet_faults [faults] [weights] [throughput] [first_token]

`weights` needs 10 GB of free memory.
"""

import argparse
import os
import random
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from math import log
from pathlib import Path
from statistics import mean, median, stdev
from tempfile import TemporaryDirectory

from benchmarks.overhead import paused
from benchmarks.prefix_cache import first_token_seconds
from tests.support.checkpoints import write_tokenizer
from tests.support.prompts import prompt
from tests.support.server import REAL_MODEL, Server
from tests.support.shapes import QWEN_1_5B, write_config

SEVEN_GB = QWEN_1_5B | {"num_hidden_layers": 70}
# The server has no setting for this.
NO_CHECKS = """
import sys
if "zygote" in str(sys.orig_argv):
    from rankguard.runtime.process import rank
    rank.Rank._verify_in_background = rank.Starvation.begin = lambda *_: None
    rank.Starvation.end = lambda _: 0.0
elif "serve" in sys.orig_argv:
    from rankguard.supervisor import controller, engine
    controller.ArithmeticChecks.tick = controller.Slowness.note_step = engine.CacheChecksums = lambda *_: None
"""


def seconds_to_cure(server, fault, rank, **fields):
    """From the injection until a group serves again, under four streams. No stream may fail."""
    server.wait_for_status(lambda status: not status["set_aside"] and status["standby"] == "ready")
    last, streams = server.last_incident_id(), [server.stream(prompt(32, seed), 700) for seed in range(4)]
    streams[-1].wait_for_tokens(random.randint(1, 150))
    began = time.monotonic()
    server.chaos(fault, rank=rank, **fields)
    (incident,) = server.incidents_after(last)
    seconds = time.monotonic() - began
    assert all(len(stream.finish()) == 700 for stream in streams) and incident["rank"] == rank
    assert [device["full_rank"] for device in server.status()["set_aside"]] == [rank]
    print(f"{fault} on rank {rank}: {incident['cause']}, cured in {seconds:.1f} s: {incident['detail']}")


def faults():
    for rank in (0, 1):
        for fault in ("slow_device", "wrong_arithmetic"):
            with Server(REAL_MODEL, "-tp", 2, "--enable-chaos") as server:
                seconds_to_cure(server, fault, rank, factor=8)
    with Server(REAL_MODEL, "-tp", 2, "--enable-chaos") as server:
        for rank in (0, 1):
            server.wait_for_standby()
            ids, last = prompt(1000, rank), server.last_incident_id()
            server.complete(ids, 1)
            expected, usual = server.complete(ids, 8), first_token_seconds(server, ids)
            server.chaos("cache_flip", rank=rank)
            added = first_token_seconds(server, ids) - usual
            (incident,) = server.incidents_after(last)
            assert (incident["damage"], incident["rank"], server.complete(ids, 8)) == ("cache", rank, expected)
            print(f"cache_flip on rank {rank}: the first token came {added:.2f} s later")


def weights():
    with TemporaryDirectory() as name:
        write_tokenizer(folder := Path(write_config(Path(name) / "model", SEVEN_GB)))
        with Server(folder, "--load-format", "dummy", "--max-model-len", 2048, "--enable-chaos") as server:
            print(f"{server.wait_for_standby()['ranks'][0]['weight_bytes'] / 1e9:.1f} GB of weights")
            for is_busy in (False, True) * 2:
                last, began = server.last_incident_id(), time.time()
                stream = server.stream(prompt(8), 200) if is_busy else None
                server.chaos("bit_flip", rank=0)
                (incident,) = server.incidents_after(last)
                assert incident["damage"] == "weights" and (not stream or stream.running)
                print(f"{'busy' if is_busy else 'idle'}: found after {incident['time'] - began:.1f} s", flush=True)
                server.wait_for_standby()


@contextmanager
def with_and_without_checks(*flags):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        (folder / "sitecustomize.py").write_text(NO_CHECKS)
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        servers = [stack.enter_context(Server(REAL_MODEL, *flags, env=env)) for env in (None, {"PYTHONPATH": path})]
        for server in servers:
            server.wait_for_standby()
        yield servers
        checks = [server.metric("rankguard_arithmetic_checks_total") for server in servers]
        assert checks[0] and not checks[1]


def take_turns(servers, measure, turns):
    """Short turns, since the machine's speed drifts by more than the effect. The other server is stopped meanwhile."""
    pairs = []
    for turn in range(turns):
        pair = [0.0, 0.0]
        for own in (0, 1) if turn % 2 else (1, 0):
            with paused(servers[1 - own]):
                pair[own] = measure(servers[own], turn)
        pairs.append(pair)
    return pairs


def throughput():
    def seconds(clients, tokens, server, turn):
        began = time.monotonic()
        for stream in [server.stream(prompt(16, turn * clients + each), tokens) for each in range(clients)]:
            stream.finish()
        return time.monotonic() - began

    for clients, tokens, turns in ((1, 40, 16), (16, 20, 8)):
        costs = []
        for ranks in (1, 2) * 3:
            with with_and_without_checks("-tp", ranks) as servers:
                costs += [
                    log(checked / bare)
                    for checked, bare in take_turns(servers, partial(seconds, clients, tokens), turns)
                ]
        error = stdev(costs) / len(costs) ** 0.5
        print(f"{clients} client(s): the checks cost {mean(costs):.1%} ± {error:.1%} (standard error)", flush=True)


def first_token():
    """A prompt that ends just past a block has the least left to compute, so there the check weighs most."""
    ids, rng = prompt(4001), random.Random(0)
    pairs = {length: [] for length in (500, 513, 1000, 1025, 3984, 4001)}
    for _ in range(3):
        with with_and_without_checks() as servers:
            for server in servers:
                server.complete(ids, 1)
            for length in [*pairs] * 25:
                # No server is stopped here: its verification would catch up just as each turn began.
                seconds = {own: first_token_seconds(servers[own], ids[:length]) for own in rng.sample((0, 1), 2)}
                pairs[length].append((seconds[0], seconds[1]))
    for length, own in pairs.items():
        added, bare = median(checked - bare for checked, bare in own), median(bare for _, bare in own)
        print(f"{length} tokens: {1e3 * added:.1f} ms more than {1e3 * bare:.1f} ms, or {added / bare:.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (faults, weights, throughput, first_token)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
