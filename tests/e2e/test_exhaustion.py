"""Neither clients nor a log that nobody reads can take what a failover needs, or harm a neighbouring stream."""

import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from rankguard.supervisor.telemetry.log import KEPT_LINES
from tests.support.checkpoints import write_checkpoint
from tests.support.load import Load, assert_greedy
from tests.support.prompts import prompt
from tests.support.server import COMMAND, Server, is_alive, wait_until

pytestmark = pytest.mark.slow

FLAGS = "-tp", 2, "--dtype", "float32", "--enable-chaos"
DESCRIPTORS = 256
VOCAB = 49152


def connect(server):
    return socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=60)


def test_more_idle_connections_than_descriptors_and_then_kills(tiny_model):
    command = ["sh", "-c", f'ulimit -n {DESCRIPTORS} && exec "$@"', "-", *COMMAND]
    with Server(tiny_model, *FLAGS, command=command) as server, ExitStack() as stack:
        rank = psutil.Process(server.wait_for_standby()["ranks"][1]["pid"])
        load, front = Load(server, tiny_model, streams=2), server.family()[0]
        idle = [stack.enter_context(connect(server)) for _ in range(2 * DESCRIPTORS)]
        assert idle[DESCRIPTORS].recv(1) == b""
        assert httpx.get(f"{server.url}/health", trust_env=False).status_code == 200
        assert DESCRIPTORS // 2 < front.num_fds() < DESCRIPTORS - 48

        [zygote] = [process for process in server.family() if process.name() == "rg-zygote"]
        rank.kill()
        assert [incident["cause"] for incident in server.incidents_after(0)] == ["exited"]
        server.wait_for_standby()
        zygote.kill()
        server.chaos("kill", rank=0)  # The standby takes over, and the next one needs a new zygote.
        server.incidents_after(1)
        load.assert_unharmed()
        server.wait_for_standby()
        assert not is_alive(zygote) and len(server.complete([5], 4)) == 4


class PipedServer(Server):
    """Its log is a pipe, which is read only when the test asks for the log."""

    def __init__(self, pipe, *arguments):
        os.mkfifo(pipe)
        super().__init__(*arguments, command=["sh", "-c", f'exec "$@" 2>{pipe}', "-", *COMMAND])
        self.pipe, self._text = os.open(pipe, os.O_RDWR | os.O_NONBLOCK), b""

    def log(self):
        with suppress(BlockingIOError):
            while True:
                self._text += os.read(self.pipe, 2**16)
        return self._text.decode()

    def fill_the_log(self):
        with suppress(BlockingIOError):
            while True:
                os.write(self.pipe, b"\n")


def test_a_full_log_pipe_stops_neither_a_failover_nor_the_exit(tiny_model, tmp_path):
    with ExitStack() as stack:
        server = PipedServer(tmp_path / "log", tiny_model, *FLAGS)
        stack.callback(os.close, server.pipe)
        stack.enter_context(server).wait_for_standby()
        server.fill_the_log()
        for _ in range(KEPT_LINES + 5):
            with connect(server) as connection:
                connection.sendall(b"not HTTP\r\n\r\n")  # Each is worth a warning.
                assert connection.recv(12) == b"HTTP/1.1 400"
        assert server.metric("rankguard_log_lines_dropped_total") == 5

        load = Load(server, tiny_model, streams=2)
        server.chaos("kill", rank=1)
        load.assert_unharmed()
        assert [incident["cause"] for incident in server.incidents_after(0)] == ["exited"]
        server.wait_for_standby()
        dropped = int(server.metric("rankguard_log_lines_dropped_total"))
        assert dropped > 5
        wait_until(lambda: f"{dropped} log lines were dropped" in server.log())
        assert server.log().count("Invalid HTTP request") == KEPT_LINES

        server.fill_the_log()
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


def test_costly_requests_cause_no_incident_and_change_no_neighbour(tmp_path):
    model = write_checkpoint(tmp_path, vocab_size=VOCAB)
    bias = dict.fromkeys(range(VOCAB), -100) | {77: 100}
    schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(2000)}}
    enum = {"enum": [f"value {index} " + "x" * 26 for index in range(20_000)]}
    everything = {"repetition_penalty": 1.1, "presence_penalty": 1, "logprobs": 20, "min_tokens": 4, "top_p": 0.9}
    with Server(model, *FLAGS, "--stall-timeout", 0.5, "--heartbeat-timeout", 0.5) as server:

        def ask(**fields):
            return server.client.post("/v1/completions", json={"prompt": "a", "max_tokens": 4} | fields).json()

        def stream_until_done():
            answers = []
            while not done.is_set():
                answers.append(server.stream(prompt(20), 100).finish())
            return answers

        server.wait_for_standby()
        with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
            stack.callback((done := threading.Event()).set)
            neighbour = pool.submit(stream_until_done)
            assert ask(logit_bias=bias, n=128)["error"]["param"] == "logit_bias"
            choices = ask(logit_bias=bias, n=21, return_token_ids=True)["choices"]
            assert [choice["token_ids"] for choice in choices] == [[77] * 4] * 21
            assert ask(prompt=" " * 8_000_000)["error"]["param"] == "prompt"
            assert ask(prompt=["a", "b"], n=128, **everything)["usage"]["completion_tokens"] == 256 * 4
            assert "too many optional properties" in ask(guided_json=schema, n=128)["error"]["message"]
            before = peak_bytes(server.process.pid)
            assert len(ask(guided_json=enum, prompt=["a"] * 16, n=128, max_tokens=2)["choices"]) == 2048
            assert peak_bytes(server.process.pid) - before < 2**29  # A matcher for each choice would be 1.6 GB.
        first, *others = neighbour.result()
        assert len(first) == 100 and others and all(answer == first for answer in others)
        assert_greedy(model, prompt(20), first)
        assert server.status()["incidents"] == []


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
