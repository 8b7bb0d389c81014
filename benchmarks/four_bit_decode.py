"""One stream's decode speed with 4-bit and 16-bit dummy weights, in the shape of Qwen2.5-1.5B. The servers take turns.

python -m benchmarks.four_bit_decode
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.checkpoints import quantization_config, write_tokenizer
from tests.support.server import Server
from tests.support.shapes import QWEN_1_5B, write_config

CONFIGS = {"16-bit": QWEN_1_5B, "4-bit": QWEN_1_5B | {"quantization_config": quantization_config("awq", 128)}}


def tokens_per_second(server: Server, tokens: int) -> float:
    stream = server.stream(list(range(3, 35)), tokens)
    assert len(stream.finish()) == tokens, stream.error
    return (tokens - 1) / (stream.times[-1] - stream.times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with ExitStack() as stack:
        root, servers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for name, config in CONFIGS.items():
            write_tokenizer(Path(write_config(root / name, config)))
            flags = ["--load-format", "dummy", "--dtype", args.dtype, "--max-model-len", 4096, "--no-standby"]
            servers[name] = stack.enter_context(Server(root / name, *flags, "--gpu-memory-utilization", 0.4))
        rounds = [[tokens_per_second(server, args.tokens) for server in servers.values()] for _ in range(args.rounds)]
        speeds = [statistics.median(column) for column in zip(*rounds, strict=True)]
        for (name, server), speed in zip(servers.items(), speeds, strict=True):
            gigabytes = server.status()["ranks"][0]["weight_bytes"] / 1e9
            print(f"{name}: {gigabytes:.2f} GB of weights, {speed:.1f} tokens/s, {speed / speeds[0]:.2f} times 16-bit")


if __name__ == "__main__":
    main()
