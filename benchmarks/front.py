"""How many steps a second the front sustains, with two ranks that do no arithmetic.

python -m benchmarks.front

The front's own time for a step is the CPU time of its whole process. It is taken with the ranks pausing in each step,
so that every token is written to its client by itself.
"""

import json
import selectors
import socket
import sys
import time
from contextlib import ExitStack

from benchmarks import idle_ranks
from tests.support.prompts import prompt
from tests.support.server import REAL_MODEL, Server

SECONDS = 2
POSITIONS = 65536
CASES = [(1, 128), (16, 128), (256, 128), (16, 15000), (256, 15000)]
# One layer makes a block small, so that 256 long contexts pass the memory plan. No rank here allocates any.
SHAPE = {"max_position_embeddings": POSITIONS, "num_hidden_layers": 1}
COLLECTIVES_PER_STEP = 4
FLAGS = "-tp", 2, "--no-standby", "--load-format", "dummy", "--hf-overrides", json.dumps(SHAPE)
SIZES = "--kv-cache-memory-bytes", "4GiB", "--max-num-batched-tokens", 65536


def open_stream(server, context, seed):
    body = {"prompt": prompt(context, seed), "max_tokens": POSITIONS - context, "ignore_eos": True, "stream": True}
    content = json.dumps(body | {"temperature": 0}).encode()
    connection = socket.create_connection((server.client.base_url.host, server.client.base_url.port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(content) + content
    )
    return connection


def discard_answers(selector, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.02)  # Few large reads keep this process off the cores.
        for key, _ in selector.select(0):
            assert key.fileobj.recv(1 << 22), "a stream ended"


def measure(server, streams, context):
    """Steps a second, and the front's CPU seconds for a step."""
    front = server.family()[0]

    def reading():
        steps = server.status()["ranks"][0]["collectives"] / COLLECTIVES_PER_STEP
        return steps, time.monotonic(), sum(front.cpu_times()[:2])

    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for seed in range(streams):
            selector.register(stack.enter_context(open_stream(server, context, seed)), selectors.EVENT_READ)
        while server.status()["requests_running"] < streams:
            discard_answers(selector, 0.05)
        discard_answers(selector, 0.2)
        before = reading()
        discard_answers(selector, SECONDS)
        steps, seconds, cpu = (after - earlier for after, earlier in zip(reading(), before, strict=True))
        assert server.status()["requests_running"] == streams
    server.wait_for_status(lambda status: not status["requests_running"])
    return steps / seconds, cpu / steps


def run(step_seconds):
    environment = {idle_ranks.STEP_SECONDS: str(step_seconds)}
    with Server(REAL_MODEL, *FLAGS, *SIZES, env=environment, command=[sys.executable, idle_ranks.__file__]) as server:
        return [measure(server, *case) for case in CASES]


if __name__ == "__main__":
    print("| streams | context | steps a second | the front's time for a step |\n| --- | --- | --- | --- |")
    for (streams, context), (rate, _), (_, cpu) in zip(CASES, run(0), run(0.012), strict=True):
        print(f"| {streams} | {context:,} | {rate:,.0f} | {1000 * cpu:.2f} ms |")
