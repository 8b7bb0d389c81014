"""What `--enable-log-requests` costs, as a share of the CPU time that short requests take on a real model.

python -m benchmarks.request_log

Two servers would differ by more through chance than through their logs. So one server's CPU time for a request is set
against the CPU time of all that logging adds to it: making the line, and the thread that writes it to a file.
"""

import logging
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from rankguard.api.generation.backend import Backend
from rankguard.api.generation.choice import Choice
from rankguard.api.generation.params import make_choice_params
from rankguard.api.http.access import Access, Exchange
from rankguard.api.query import Query
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.supervisor import Supervisor
from rankguard.supervisor.telemetry.log import LOG
from tests.support.prompts import prompt
from tests.support.server import REAL_MODEL, Server

CLIENTS, REQUESTS, LINES = 16, 48, 2000
CASES = [(16, 1), (32, 16)]  # Tokens in, and out.


def request_seconds(server, prompt_tokens, answer_tokens):
    def used():
        return sum(sum(process.cpu_times()[:2]) for process in server.family())

    before = used()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(lambda seed: server.complete(prompt(prompt_tokens, seed), answer_tokens), range(REQUESTS)))
    return (used() - before) / REQUESTS


def finished_exchange():
    settings = Settings(model=REAL_MODEL)
    backend = Backend(Supervisor(settings))
    backend.load(settings, open_checkpoint(settings, weights=False))
    (params,) = make_choice_params(Query(id="0" * 32, source=[prompt(16)]), backend._model, 2048)
    choice = Choice(params, backend._model, None)
    choice.finish_reason = "length"
    choice.request.times.scheduled = choice.request.times.first_token = time.monotonic()
    return Exchange(time.monotonic() - 1, 200, [choice])


def line_seconds(exchange, log_format):
    LOG.configure(Settings(log_format=log_format))
    access, scope = Access(logs_requests=True), {"path": "/v1/completions", "request_id": "0" * 32}
    access.know_paths([scope["path"]])
    with tempfile.TemporaryFile() as file:
        stderr = os.dup(2)
        os.dup2(file.fileno(), 2)
        before = time.process_time()
        for _ in range(LINES):
            access.note(scope, exchange)
            LOG.finish()  # The worst case: the thread wakes for each line.
        used = time.process_time() - before
        os.dup2(stderr, 2)
        file.seek(0)
        assert len(file.readlines()) == LINES
    return used / LINES


if __name__ == "__main__":
    logging.basicConfig(stream=LOG, format="%(asctime)s %(levelname)s %(message)s")
    exchange = finished_exchange()
    lines = [line_seconds(exchange, log_format) for log_format in ("text", "json")]
    print(f"A line takes {1e6 * lines[0]:.0f} µs as text, and {1e6 * lines[1]:.0f} µs as JSON.\n")
    print("| tokens in | out | CPU time of a request | text | JSON |\n| --- | --- | --- | --- | --- |")
    with Server(REAL_MODEL, "--no-standby", "--no-enable-prefix-caching") as server:
        server.complete(prompt(16), 2)
        for case in CASES:
            whole = request_seconds(server, *case)
            shares = " | ".join(f"{line / whole:.2%}" for line in lines)
            print(f"| {case[0]} | {case[1]} | {1000 * whole:.0f} ms | {shares} |")
