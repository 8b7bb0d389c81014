"""Gateways and replicas of the first release, taken from git, beside today's."""

import json
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import product

import httpx
import msgspec
import pytest

from rankguard.api.query import Origin
from rankguard.api.relay import ForwardedRequest, Refusal, StreamRecord
from tests.gateway.support import GatewayProcess
from tests.gateway.test_processes import FLAGS, KEY, PARSERS, SCHEMA, TOOL, USER
from tests.gateway.test_resuming import CALLS, CHAT, KINDS, TEXT, TOOLS, begin, frames_of, send, with_record
from tests.gateway.test_unlike_replicas import checksums_of
from tests.support.installs import ROOT, run
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow

FIRST_RELEASE = "7741971"
SCRIPTED = """
import json, sys
from tests.api.scripted import ScriptedServer
from tests.gateway.conftest import PARSERS
with ScriptedServer(sys.argv[1], **PARSERS) as server:
    print(server.url, flush=True)
    for line in sys.stdin:
        server.say(json.loads(line))
        print(flush=True)
"""
LONG = {"ignore_eos": True, "max_tokens": 150}
FORCED = {
    "tools": [{"name": "visit", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
}
LOAD = [
    (TEXT, {"prompt": "a b", "echo": True, "logprobs": 1, "stream": True, **LONG}),
    (TEXT, {"prompt": "a b", "n": 2, **LONG}),
    (CHAT, {"messages": [USER], "n": 2, "stream": True, **LONG}),
    (CHAT, {"messages": [USER], "tools": [TOOL], "tool_choice": TOOL, "stream": True}),
    ("/v1/responses", {"input": "hi", "stream": True, **LONG}),
    ("/v1/messages", {"messages": [USER], "stream": True, **LONG}),
    ("/v1/messages", {"messages": [USER], "stream": True, "max_tokens": 250, **FORCED}),
]
SAID = {
    "text",
    "content",
    "reasoning",
    "thinking",
    "delta",
    "arguments",
    "partial_json",
    "name",
    "finish_reason",
    "stop_reason",
}


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The environment in which Python finds it."""
    folder = tmp_path_factory.mktemp("first-release")
    run("git", "archive", "--output", folder / "all.tar", FIRST_RELEASE, cwd=ROOT)
    run("tar", "-xf", "all.tar", cwd=folder)
    env = {"PYTHONPATH": f"{folder / 'src'}:{folder}"}
    assert str(folder) in run(sys.executable, "-P", "-c", "import rankguard.api.relay as it; print(it)", env=env)
    return env


class OldReplica:
    def __init__(self, process):
        self._process = process
        self.http = httpx.Client(base_url=process.stdout.readline().strip(), timeout=30)

    def say(self, text):
        print(json.dumps(text), file=self._process.stdin, flush=True)
        self._process.stdout.readline()


@pytest.fixture(scope="module")
def old(first_release, marked_model):
    command, pipes = (
        [sys.executable, "-P", "-c", SCRIPTED, marked_model],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE},
    )
    with subprocess.Popen(command, env=first_release, text=True, **pipes) as process:
        replica = OldReplica(process)
        with replica.http:
            yield replica


def begun_on(replica, path, body):
    forwarded = ForwardedRequest(Origin("id", 7), 5, msgspec.json.encode(body | {"stream": True}))
    opening, *frames = frames_of(send(replica, forwarded, path))
    forwarded.record = StreamRecord(opening.fingerprint, opening.resolved, bytearray())
    return forwarded, frames


def moved(replica, path, forwarded, chunks):
    deltas = b"".join(chunk.delta for chunk in chunks)
    return send(replica, with_record(forwarded, deltas=deltas, checksums=checksums_of(chunks)), path)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"custom tool", "truncated"}))
def test_its_streams_go_on_here_with_the_same_bytes_from_any_chunk(old, replicas, kind):
    path, body, text = KINDS[kind]
    for replica in (old, replicas[0]):
        replica.say(text)
    forwarded, frames = begun_on(old, path, body)
    for count in range(0, len(frames), 1 + len(frames) // 25):
        rest = frames_of(moved(replicas[0], path, forwarded, frames[:count]))[1:]
        assert sorted(frame.text for frame in rest) == sorted(frame.text for frame in frames[count:])


def test_a_call_that_it_passed_on_unmended_does_not_go_on_here(old, replicas):
    damaged = CALLS.replace('{"x": "世界"}', "{'x': 'a long value'}")
    for replica in (old, replicas[0]):
        replica.say(damaged)
    forwarded, frames = begun_on(old, CHAT, {"messages": [USER], "tools": TOOLS})
    refusal = msgspec.msgpack.decode(moved(replicas[0], CHAT, forwarded, frames[:-6]).content, type=Refusal)
    assert refusal.lasting and "differently" in refusal.message


@pytest.mark.parametrize(
    ("fields", "is_taken"),
    [({"logprobs": True}, True), ({"tools": TOOLS}, False), ({"stop": "END"}, False), ({"guided_json": {}}, False)],
)
def test_it_takes_only_those_of_todays_streams_that_it_would_end_alike(old, replicas, fields, is_taken):
    for replica in (old, replicas[0]):
        replica.say('<think>END</think>{"a": 1}')
    forwarded, frames = begin(replicas[0], **fields)
    answer = moved(old, CHAT, forwarded, frames[:3])
    assert answer.is_success == is_taken
    if is_taken:
        assert [frame.text for frame in frames_of(answer)[1:]] == [frame.text for frame in frames[3:]]


def said_by(server, index):
    """All the texts of an answer, however they were cut into events."""

    def gather(path, value):
        if isinstance(value, dict):
            assert not value.get("error"), value
            for key, inner in value.items():
                gather((*path, value.get("type"), value.get("index"), key), inner)
        elif isinstance(value, list):
            for inner in value:
                gather(path, inner)
        elif isinstance(value, str) and path[-1] in SAID:
            said[path] += value

    (path, body), said = LOAD[index], defaultdict(str)
    with server.client.stream("POST", path, json=body | {"model": "tiny", "seed": index}) as response:
        assert response.status_code == 200, response.read()
        data = response.read()
    for line in data.split(b"\n"):
        if line.removeprefix(b"data: ").startswith(b"{"):
            gather((), json.loads(line.removeprefix(b"data: ")))
    assert sum(map(len, said.values())) > 100
    return said


def test_a_rolling_upgrade_under_load_loses_nothing_behind_either_gateway(first_release, tiny_model):
    def replica(*flags, env=None):
        return stack.enter_context(Server(tiny_model, *FLAGS, *PARSERS, *flags, env=env, wait=False))

    def keep_asking(gateway, index):
        answers = [said_by(gateway, index)]
        while not stop.is_set():
            answers.append(said_by(gateway, index))
        return answers

    stop = threading.Event()
    with ExitStack() as stack:
        servers = [replica(env=first_release) for _ in range(2)]
        flags = [server.url for server in servers], "--api-key", KEY, "--replica-timeout", 10
        gateways = [stack.enter_context(GatewayProcess(*flags, env=env)) for env in (first_release, None)]
        for server in servers:
            server.wait_until_healthy()
        before = [said_by(servers[0], index) for index in range(len(LOAD))]
        for server in servers:
            server.chaos("slow", factor=5, seconds=600)
        for gateway in gateways:
            gateway.wait_for_replicas()
        pool = stack.enter_context(ThreadPoolExecutor(2 * len(LOAD)))
        stack.callback(stop.set)
        load = [
            (index, pool.submit(keep_asking, gateway, index)) for gateway, index in product(gateways, range(len(LOAD)))
        ]
        for place, server in enumerate(servers):
            for gateway in gateways:
                gateway.wait_for_replicas()
            wait_until(lambda: all(each.status()["replicas"][place]["streams"] > 1 for each in gateways))  # noqa: B023
            server.process.terminate()
            assert server.process.wait(60) == 0
            servers[place] = replica("--port", server.url.rpartition(":")[2])
            servers[place].wait_until_healthy()
        stop.set()
        # The prompt may differ: today's release tells the model of tools that its template leaves out.
        after = [said_by(servers[0], index) for index in range(len(LOAD))]
        for index, answers in load:
            assert all(answer in (before[index], after[index]) for answer in answers.result()), LOAD[index]
        for gateway in gateways:
            assert gateway.status()["streams_moved"] >= 2 and gateway.status()["requests_failed"] == 0
        assert "moves" not in gateways[0].status()
        assert (servers[1].url, servers[0].url) in {
            (each["source"], each["target"]) for each in gateways[1].status()["moves"]
        }
