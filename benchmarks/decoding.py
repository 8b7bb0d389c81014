"""What speculation and 8-bit weights give, each against the default server. The servers take turns.

python -m benchmarks.decoding [NAME=URL ...]
"""

import argparse
import asyncio
import inspect
import json
import textwrap
from contextlib import ExitStack
from statistics import median

import uvloop

from rankguard.tools.client import Client, exact_request
from tests.support.server import REAL_MODEL, Server

DRAFTS = "--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 5})
SERVERS = {"default": (), "speculation": DRAFTS, "int8": ("--quantization", "int8")}
CODE = inspect.getsource(textwrap.dedent)
EDIT = f"```python\n{CODE}```\n\nThe same function, with `margin` renamed to `indent`:\n\n```python\ndef"
TOPICS = "rivers", "bread", "chess", "winter", "trains", "bees", "glass", "sleep"
ESSAYS = [f"Here is a short {kind} about {topic}.\n\n" for kind in ("story", "essay") for topic in TOPICS]
WORK = {"1 client edits code": [EDIT], "1 client writes freely": ESSAYS[:1], "16 clients write freely": ESSAYS}


async def tokens_per_second(url: str, prompts: list[str], tokens: int, seed: int) -> float:
    """After the first token. Free writing is sampled, since this model's greedy text soon repeats itself."""
    sampling = {} if prompts == [EDIT] else {"temperature": 0.8, "seed": seed}
    async with Client(url, None) as client:
        model = await client.model_name()
        bodies = [exact_request(model, prompt, tokens) | sampling for prompt in prompts]
        answers = await asyncio.gather(*map(client.stream, bodies))
    assert not any(problems := [answer.problem(tokens) for answer in answers]), problems
    seconds = max(answer.times[-1] for answer in answers) - min(answer.times[0] for answer in answers)
    return len(answers) * (tokens - 1) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", metavar="NAME=URL", help="running servers, which take part in the edit")
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with ExitStack() as stack:
        ours = {
            name: stack.enter_context(Server(args.model, *flags, "--no-standby")) for name, flags in SERVERS.items()
        }
        for work, prompts in WORK.items():
            urls = {name: server.url for name, server in ours.items()}
            urls |= dict(other.split("=", 1) for other in args.others if prompts == [EDIT])
            speeds: dict[str, list[float]] = {name: [] for name in urls}
            for seed in range(args.rounds):
                for name in reversed(urls) if seed % 2 else urls:  # So that drift favours nobody.
                    speeds[name].append(uvloop.run(tokens_per_second(urls[name], prompts, args.tokens, seed)))
            for name, own in speeds.items():
                ratios = [speed / default for speed, default in zip(own, speeds["default"], strict=True)]
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                print(f"{work}, {name}: {median(own):.1f} tokens/s, {median(ratios):.2f} times ({spread})", flush=True)


if __name__ == "__main__":
    main()
