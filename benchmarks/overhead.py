"""What the server costs beside its arithmetic, and one stream's speed beside transformers'.

python -m benchmarks.overhead [launch] [idle] [supervision] [ranks]
"""

import argparse
import time
from contextlib import ExitStack, contextmanager
from math import log
from statistics import mean, median, stdev

from tests.support.prompts import prompt
from tests.support.server import REAL_MODEL, Server

MIB = 2**20
IDLE_SECONDS = 10


def decode_rate(server, seed):
    stream = server.stream(prompt(128, seed), 128, cache_salt=str(seed))
    stream.finish()
    return 127 / (stream.times[-1] - stream.times[0])


def take_turns(rates, rounds):
    """Each contender's median, from rounds in which all take a turn."""
    table = [[rate(seed) for rate in rates.values()] for seed in range(rounds + 1)][1:]
    for name, column in zip(rates, zip(*table, strict=True), strict=True):
        print(f"{name}: {median(column):.1f} tokens/s (from {min(column):.1f} to {max(column):.1f})")


def launch():
    seconds = []
    for _ in range(6):
        began = time.monotonic()
        with Server(REAL_MODEL, "-tp", 2, wait=False) as server:
            server.client.get("/live").raise_for_status()
            live = time.monotonic() - began
            server.wait_until_healthy()
            seconds.append((live, time.monotonic() - began))
    live, healthy = map(median, zip(*seconds[1:], strict=True))
    print(f"launch with warm caches: /live after {live:.2f} s, healthy after {healthy:.2f} s")


def idle():
    with Server(REAL_MODEL, "-tp", 2) as server:
        for stream in [server.stream(prompt(128, seed), 128) for seed in range(16)]:
            stream.finish()
        status, family = server.wait_for_standby(), server.family()
        before = sum(sum(process.cpu_times()[:2]) for process in family)
        time.sleep(IDLE_SECONDS)
        used = sum(sum(process.cpu_times()[:2]) for process in family) - before
        print(f"idle: {used / IDLE_SECONDS:.1%} of one core, over {len(family)} processes")
        maps = [region for process in family for region in process.memory_maps()]
        kept = sum(region.pss for region in maps if region.path.split()[0] == "/memfd:rankguard")
        weights = sum(rank["weight_bytes"] for rank in status["ranks"])
        print(f"PSS: {kept / MIB:.0f} MiB of weights ({weights / MIB:.0f} MiB) and used cache, for both groups")
        print(f"PSS of everything else: {(sum(region.pss for region in maps) - kept) / MIB:.0f} MiB")


@contextmanager
def paused(server):
    family = server.family()
    for process in family:
        process.suspend()
    try:
        yield
    finally:
        for process in family:
            process.resume()


def supervision():
    """Short turns, since the machine's speed drifts by more than the effect. The other server is stopped meanwhile."""
    unwatched = "--no-standby", "--heartbeat-timeout", 1000, "--stall-timeout", 1000

    def seconds(server, other):
        with paused(other):
            stream = server.stream(prompt(4), 40)
            stream.finish()
        return stream.times[-1] - stream.times[8]

    costs = []
    for _ in range(6):
        with Server(REAL_MODEL, "-tp", 2) as default, Server(REAL_MODEL, "-tp", 2, *unwatched) as bare:
            default.wait_for_standby()
            costs.append(mean(log(seconds(default, bare) / seconds(bare, default)) for _ in range(25)))
    print(
        f"supervision and the standby cost {mean(costs):.1%} ± {stdev(costs) / len(costs) ** 0.5:.1%} (standard error)"
    )


def ranks():
    import torch
    from transformers import AutoModelForCausalLM

    def generate_rate(model, seed):
        def seconds(count):
            began = time.monotonic()
            model.generate(
                torch.tensor([prompt(128, seed)]), do_sample=False, min_new_tokens=count, max_new_tokens=count
            )
            return time.monotonic() - began

        return 127 / (seconds(128) - seconds(1))

    with ExitStack() as stack:
        rates = {}
        for size in (1, 2):
            server = stack.enter_context(Server(REAL_MODEL, "-tp", size))
            rates[f"rankguard on {size} rank(s)"] = lambda seed, server=server: decode_rate(server, seed)
        for dtype in (torch.float32, torch.bfloat16):
            model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=dtype)
            rates[f"transformers in {dtype}"] = lambda seed, model=model: generate_rate(model, seed)
        take_turns(rates, 3)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (launch, idle, supervision, ranks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()
