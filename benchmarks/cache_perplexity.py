"""Perplexity with a 16-bit and an int8 KV cache, on the Python language reference that ships as `pydoc_data.topics`.

python -m benchmarks.cache_perplexity
"""

import argparse
import math
import platform
from pydoc_data.topics import topics

from tests.support.server import REAL_MODEL, Server

WINDOW_TOKENS = 2048


def perplexity(server: Server, windows: int) -> float:
    """Over windows that are spread evenly through the text."""
    text = "\n".join(topics[name] for name in sorted(topics))
    scores = []
    for start in range(0, len(text) - windows + 1, len(text) // windows):
        excerpt = {"prompt": text[start : start + 8 * WINDOW_TOKENS]}
        tokens = server.client.post("/tokenize", json=excerpt).raise_for_status().json()["tokens"][:WINDOW_TOKENS]
        body = {"prompt": tokens, "max_tokens": 0, "echo": True, "logprobs": 0}
        (choice,) = server.client.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        scores += choice["logprobs"]["token_logprobs"][1:]
    assert len(scores) == windows * (WINDOW_TOKENS - 1)
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--windows", type=int, default=4)
    args = parser.parse_args()
    print(f"{args.model}: {args.windows} windows of {WINDOW_TOKENS} tokens, from Python {platform.python_version()}")
    results = {}
    for cache in ("auto", "int8"):
        with Server(args.model, "--kv-cache-dtype", cache, "--no-standby") as server:
            results[cache] = perplexity(server, args.windows)
        print(f"--kv-cache-dtype {cache}: {results[cache]:.4f} ({results[cache] / results['auto'] - 1:+.2%})")


if __name__ == "__main__":
    main()
