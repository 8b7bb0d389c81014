"""Mixed load on a server that is starved or paused, at default settings. Any incident is a false alarm.

python -m benchmarks.false_alarms busy|quota|pauses [--seconds 600]

`quota` gives the server half a core, in a cgroup that it makes, so it needs root.
"""

import argparse
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.overhead import paused
from tests.support.prompts import prompt
from tests.support.server import REAL_MODEL, Server

CLIENTS = 6
SPIN = "import sys, time\nend = time.time() + float(sys.argv[1])\nwhile time.time() < end: pass"


def client(server, seed, end):
    rng, tokens = random.Random(seed), 0
    while time.monotonic() < end:
        fields = rng.choice([{}, {"temperature": 1, "top_p": 0.9}, {"logprobs": 5}, {"frequency_penalty": 0.5}])
        ids, count = prompt(rng.choice([8, 8, 100, 100, 1500]), rng.randrange(10**6)), rng.randint(1, 60)
        assert len(server.stream(ids, count, **fields).finish()) == count
        tokens += len(ids) + count
    return tokens


def busy(server, stack, seconds):
    for _ in range(10):
        stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", SPIN, str(seconds)])).kill)


def quota(server, stack, seconds):
    root = Path("/sys/fs/cgroup")
    root, limit = (root / "cpu", "cpu.cfs_quota_us") if (root / "cpu").is_dir() else (root, "cpu.max")
    (group := root / f"rankguard-benchmark-{server.process.pid}").mkdir()
    stack.callback(group.rmdir)
    (group / limit).write_text("50000")
    for process in server.family():
        (group / "cgroup.procs").write_text(str(process.pid))
    stack.callback(lambda: print(*(line for line in (group / "cpu.stat").read_text().splitlines() if "nr_" in line)))


def pauses(server, stack, seconds):
    rng, end, count = random.Random(0), time.monotonic() + seconds, 0
    while time.monotonic() < end:
        time.sleep(rng.uniform(0.05, 1))
        with paused(server):
            time.sleep(rng.choice([0.1, 0.4, 0.6, 3]))
        count += 1
    print(count, "pauses")


if __name__ == "__main__":
    kinds = {kind.__name__: kind for kind in (busy, quota, pauses)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    with ExitStack() as stack, Server(REAL_MODEL, "-tp", 2) as server, ThreadPoolExecutor(CLIENTS) as pool:
        before, end = server.wait_for_standby(), time.monotonic() + args.seconds
        clients = [pool.submit(client, server, seed, end) for seed in range(CLIENTS)]
        kinds[args.kind](server, stack, args.seconds)
        tokens, after = sum(each.result() for each in clients), server.status()
        print(f"{tokens} tokens; {len(after['incidents'])} incidents;", end=" ")
        print("the standby was", "kept" if after["standby_pids"] == before["standby_pids"] else "replaced")
        print(*(line for line in server.log().splitlines() if "WARNING" in line), sep="\n")
