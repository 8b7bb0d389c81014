"""What speculation and 8-bit weights give, each against the default server. The servers take turns.

python -m benchmarks.decoding
"""

import argparse
import inspect
import json
import textwrap
from contextlib import ExitStack
from statistics import median

from tests.support.server import REAL_MODEL, Server

DRAFTS = "--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 5})
SERVERS = {"default": (), "speculation": DRAFTS, "int8": ("--quantization", "int8")}
CODE = inspect.getsource(textwrap.dedent)
EDIT = f"```python\n{CODE}```\n\nThe same function, with `margin` renamed to `indent`:\n\n```python\ndef"
TOPICS = "rivers", "bread", "chess", "winter", "trains", "bees", "glass", "sleep"
ESSAYS = [f"Here is a short {kind} about {topic}.\n\n" for kind in ("story", "essay") for topic in TOPICS]
WORK = {"1 client edits code": [EDIT], "1 client writes freely": ESSAYS[:1], "16 clients write freely": ESSAYS}


def tokens_per_second(server: Server, prompts: list[str], tokens: int, seed: int) -> float:
    """After the first token. Free writing is sampled, since this model's greedy text soon repeats itself."""
    sampling = {} if prompts == [EDIT] else {"temperature": 0.8, "seed": seed}
    streams = [server.stream(prompt, tokens, **sampling) for prompt in prompts]
    assert all(len(stream.finish()) == tokens for stream in streams)
    seconds = max(stream.times[-1] for stream in streams) - min(stream.times[0] for stream in streams)
    return len(streams) * (tokens - 1) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with ExitStack() as stack:
        servers = [stack.enter_context(Server(args.model, *flags, "--no-standby")) for flags in SERVERS.values()]
        for work, prompts in WORK.items():
            rounds = [
                [tokens_per_second(server, prompts, args.tokens, seed) for server in servers]
                for seed in range(args.rounds)
            ]
            for name, speeds in zip(SERVERS, zip(*rounds, strict=True), strict=True):
                ratios = [speed / each[0] for speed, each in zip(speeds, rounds, strict=True)]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                print(f"{work}, {name}: {median(speeds):.1f} tokens/s, {median(ratios):.2f} times ({spread})")


if __name__ == "__main__":
    main()
