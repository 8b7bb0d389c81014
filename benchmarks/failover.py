"""What each fault adds to the gap between a client's tokens, at default settings.

python -m benchmarks.failover [kill] [stuck] [naming] [resize] [storm] [damage]
"""

import argparse
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from statistics import median

from tests.support.prompts import prompt
from tests.support.server import REAL_MODEL, Server

ANSWER_TOKENS = 60


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


def strike(server, context, fault, rank):
    """The longest gap less the usual one, and the incident."""
    pid, before = server.wait_for_standby()["ranks"][rank]["pid"], server.last_incident_id()
    stream = server.stream(prompt(context), ANSWER_TOKENS)
    stream.wait_for_tokens(10)
    usual = median(gaps(stream.times))
    if fault == "hang":
        server.chaos(fault, rank=rank)
    else:
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    assert len(stream.finish()) == ANSWER_TOKENS
    (incident,) = server.incidents_after(before)
    assert incident["requests_resumed"] == 1, "the stream ended before the fault"
    return max(gaps(stream.times)) - usual, incident


def report(server, context, fault, rounds, ranks):
    failovers = [(rank, *strike(server, context, fault, rank)) for _ in range(rounds) for rank in range(ranks)]
    added = [seconds for _, seconds, _ in failovers]
    named = sum(incident["rank"] == rank for rank, _, incident in failovers)
    print(
        f"{fault:6} at {context:4} tokens on {ranks} ranks:"
        f" adds {median(added):.3f} s (median), {max(added):.3f} s (worst);"
        f" named rightly {named} of {len(failovers)};"
        f" {sum(incident['tokens_recomputed'] for _, _, incident in failovers)} tokens recomputed;"
        f" verdict to serving {median(incident['recover_seconds'] for _, _, incident in failovers):.3f} s",
        flush=True,
    )


def kill():
    with Server(REAL_MODEL, "-tp", 2) as server:
        for context in (256, 4000):
            report(server, context, "kill", rounds=5, ranks=2)


def stuck(ranks=2):
    with Server(REAL_MODEL, "-tp", ranks, "--enable-chaos") as server:
        for fault in ("freeze", "hang"):
            report(server, 256, fault, rounds=3, ranks=ranks)


def naming():
    stuck(ranks=3)


def resize():
    with Server(REAL_MODEL, "-tp", 3, "--enable-chaos") as server:
        streams = [server.stream(prompt(16, seed), 4000) for seed in range(8)]
        for fault, rank, size in [("device_lost", 2, 2), ("device_lost", 1, 1), ("clear", 0, 3)]:
            server.wait_for_standby()
            streams[0].wait_for_tokens(len(streams[0].tokens) + 5)
            seen = [len(stream.tokens) for stream in streams]
            server.chaos(fault, rank=rank)
            server.wait_for_status(lambda status, size=size: len(status["ranks"]) == size)
            for stream, count in [(stream, len(stream.tokens)) for stream in streams]:
                stream.wait_for_tokens(count + 3)
            pause = max(max(gaps(stream.times[count - 1 :])) for stream, count in zip(streams, seen, strict=True))
            print(f"to {size} ranks under 8 streams of {16 + seen[0]} tokens: the longest pause is {pause:.2f} s")


def storm(kills=1000):
    """SIGKILL every 50 to 300 ms, for a rank of the active group or the standby, under prompts of 1,500 tokens."""

    def kill_at_random(rng):
        done = 0
        while done < kills:
            time.sleep(rng.uniform(0.05, 0.3))
            status = server.status()
            with suppress(ProcessLookupError, IndexError):
                os.kill(rng.choice([rank["pid"] for rank in status["ranks"]] + status["standby_pids"]), signal.SIGKILL)
                done += 1

    with Server(REAL_MODEL, "-tp", 2) as server, ThreadPoolExecutor(1) as pool:
        killing, streams = pool.submit(kill_at_random, random.Random(0)), []
        while not killing.done():
            streams.append(server.stream(prompt(1500, len(streams)), 8))
            streams[-1].finish()
        killing.result()
        failed = sum(bool(stream.error) for stream in streams)
        print(f"{kills} kills, {server.last_incident_id()} incidents: {failed} of {len(streams)} requests failed")


def damage():
    for ranks, clients in [(1, 0), (1, 8), (2, 0), (2, 8)]:
        with Server(REAL_MODEL, "-tp", ranks, "--enable-chaos") as server:
            streams, seconds = [server.stream(prompt(16, seed), 4000) for seed in range(clients)], []
            for turn in range(3):
                server.wait_for_standby()
                before, began = server.last_incident_id(), time.monotonic()
                server.chaos("bit_flip", rank=turn % ranks)
                (incident,) = server.incidents_after(before)
                assert (incident["cause"], incident["rank"]) == ("corrupt", turn % ranks)
                seconds.append(round(time.monotonic() - began, 1))
            assert all(stream.running for stream in streams)
            print(
                f"a flipped bit on {ranks} ranks under {clients} streams is found and cured in {seconds} s", flush=True
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kill, stuck, naming, resize, storm, damage)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
