"""Time to the first token of a long prompt, when it is new and when it is cached.

python -m benchmarks.prefix_cache
"""

import argparse
import random
import statistics
import time

from tests.support.server import REAL_MODEL, Server


def first_token_seconds(server: Server, prompt: list[int]) -> float:
    sent = time.monotonic()
    stream = server.stream(prompt, 1)
    assert len(stream.finish()) == 1, stream.error
    return stream.times[0] - sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    new, cached = [], []
    with Server(args.model) as server:
        server.wait_for_standby()
        for seed in range(args.rounds):
            prompt = random.Random(seed).choices(range(3, 500), k=args.tokens)
            new.append(first_token_seconds(server, prompt))
            cached.append(first_token_seconds(server, prompt))
    slow, fast = statistics.median(new), statistics.median(cached)
    print(f"{args.model}, {args.tokens} tokens, medians of {args.rounds}")
    print(f"new {slow:.3f} s, cached {fast:.3f} s: {slow / fast:.1f} times sooner")


if __name__ == "__main__":
    main()
