"""Mixed load on a server that is starved, paused or uneven, at default settings. Any incident is a false alarm.

python -m benchmarks.false_alarms busy|quota|pauses|uneven|experts [--seconds 600]

`quota` gives the server half a core, in a cgroup that it makes, so it needs root.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.overhead import paused
from tests.support.prompts import prompt
from tests.support.server import REAL_MIXTURE, REAL_MODEL, Server

CLIENTS = 6
FOUR_KV_HEADS = json.dumps({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})
LAUNCHES = {
    "uneven": (REAL_MODEL, "-tp", 3, "--load-format", "dummy", "--hf-overrides", FOUR_KV_HEADS),
    "experts": (REAL_MIXTURE, "-tp", 2, "--max-model-len", 8192),
}
SPIN = "import sys, time\nend = time.time() + float(sys.argv[1])\nwhile time.time() < end: pass"


def client(server, seed, end):
    rng, tokens = random.Random(seed), 0
    while time.monotonic() < end:
        fields = rng.choice([{}, {"temperature": 1, "top_p": 0.9}, {"logprobs": 5}, {"frequency_penalty": 0.5}])
        text = rng.randrange(rng.choice([3, 10**6]))  # Half of the prompts come from the prefix cache.
        ids, count = prompt(rng.choice([8, 8, 100, 100, 1500]), text), rng.randint(1, 60)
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


def uneven(server, stack, seconds):
    """One of three ranks has half of the heads. The standby is killed every 20 s, so that one is often warming up."""
    for _ in range(int(seconds / 20)):
        os.kill(server.wait_for_standby()["standby_pids"][0], signal.SIGKILL)
        time.sleep(19)


def experts(server, stack, seconds):
    pass


def slowdowns(server, end):
    """Each second's largest. This is how near the ranks came to being named."""
    seen = []
    while time.monotonic() < end:
        time.sleep(1)
        seen.append(max((rank["slowdown"] for rank in server.status()["ranks"]), default=1))
    return seen


if __name__ == "__main__":
    kinds = {kind.__name__: kind for kind in (busy, quota, pauses, uneven, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    model, *flags = LAUNCHES.get(args.kind, (REAL_MODEL, "-tp", 2))
    with ExitStack() as stack, Server(model, *flags) as server, ThreadPoolExecutor(CLIENTS + 1) as pool:
        before, end = server.wait_for_standby(), time.monotonic() + args.seconds
        clients = [pool.submit(client, server, seed, end) for seed in range(CLIENTS)]
        seen = pool.submit(slowdowns, server, end)
        kinds[args.kind](server, stack, args.seconds)
        tokens, after = sum(each.result() for each in clients), server.status()
        print(f"{tokens} tokens; {len(after['incidents'])} incidents;", end=" ")
        print("the standby was", "kept" if after["standby_pids"] == before["standby_pids"] else "replaced")
        print(f"the largest slowdown had a median of {median(seen.result()):.2f}, and reached {max(seen.result()):.2f}")
        print(
            *(
                f"{server.metric(f'rankguard_{kind}_checks_total'):.0f} {kind} checks"
                for kind in ("arithmetic", "cache")
            )
        )
        print(
            *(line for line in server.log().splitlines() if "WARNING" in line and "standby rank" not in line), sep="\n"
        )
