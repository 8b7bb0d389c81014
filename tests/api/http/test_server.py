"""Connections that are idle, slow or too many."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, suppress

import httpx
import pytest

from rankguard.api import limits
from tests.api.scripted import ScriptedServer, raw_request, until

PLACES = 4
STREAM = {"prompt": "a", "max_tokens": 100, "stream": True}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def small(plain_model, stack, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", PLACES)
    return stack.enter_context(ScriptedServer(plain_model))


def connect(server, stack, data=b""):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=20))
    connection.sendall(data)
    return connection


def read_until(connection, end=None):
    """With no end, until the server closes it."""
    data = b""
    with suppress(ConnectionResetError):
        while not (end and end in data) and (more := connection.recv(2**16)):
            data += more
    return data


def health(server, stack):
    return read_until(connect(server, stack, b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n"))[9:12]


def test_a_full_server_drops_the_oldest_idle_connection_and_never_a_waiting_stream(small, stack):
    def open_streams(count):
        wanted = len(small.service.running) + count
        opened = [stack.enter_context(raw_request(small.port, "/v1/completions", STREAM)) for _ in range(count)]
        until(lambda: len(small.service.running) == wanted)
        return opened

    streams = open_streams(PLACES - 2)
    oldest, newer = connect(small, stack), connect(small, stack)
    assert health(small, stack) == b"200" and read_until(oldest) == b""
    newer.sendall(b"GET /live HTTP/1.1\r\n\r\n")
    assert newer.recv(12) == b"HTTP/1.1 200"

    streams += open_streams(2)
    assert health(small, stack) == b"503"
    small.on_loop(small.service.go_on, [*small.tokens("7"), 2])
    for stream in streams:
        assert b'"text":"7"' in read_until(stream, b"data: [DONE]")
    assert health(small, stack) == b"200"


@pytest.mark.parametrize("stopped", ["sending", "reading"])
def test_a_client_that_stopped_loses_its_place_only_after_a_while(small, stack, monkeypatch, stopped):
    small.service.script = [3] * 500
    for _ in range(PLACES):
        if stopped == "sending":
            connect(small, stack, b"POST /v1/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{")
        else:
            body = STREAM | {"max_tokens": 500, "n": 32, "logprobs": 20, "return_tokens_as_token_ids": True}
            stack.enter_context(raw_request(small.port, "/v1/completions", body))
    until(lambda: len(small.server.slow) == PLACES, 60)
    monkeypatch.setattr(limits, "SLOW_CLIENT_SECONDS", 600)
    assert health(small, stack) == b"503"
    monkeypatch.setattr(limits, "SLOW_CLIENT_SECONDS", 0)
    assert health(small, stack) == b"200"
    until(lambda: len(small.server.connections) == PLACES - 1)


def test_a_connection_without_a_whole_head_times_out_and_a_waiting_request_does_not(plain_model, stack):
    server = stack.enter_context(ScriptedServer(plain_model, idle_timeout=0.3))
    waiting = stack.enter_context(raw_request(server.port, "/v1/completions", STREAM))
    until(lambda: server.service.running)
    silent, trickling = connect(server, stack), connect(server, stack, b"GET /live HTTP/1.1\r\n\r\nGET /")
    with pytest.raises(ConnectionError):
        until(lambda: trickling.sendall(b"a"))
    assert read_until(silent) == b""
    server.on_loop(server.service.go_on, [2])
    assert b"[DONE]" in read_until(waiting, b"[DONE]")


@pytest.fixture
def pem(tmp_path):
    if shutil.which("openssl") is None:
        pytest.skip("openssl is not installed")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout - -out -"
    (tmp_path / "both.pem").write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return str(tmp_path / "both.pem")


def test_under_tls_an_unread_answer_is_not_taken_for_idleness(plain_model, stack, pem):
    server = stack.enter_context(ScriptedServer(plain_model, ssl_certfile=pem))
    client = stack.enter_context(httpx.Client(verify=False, trust_env=False, timeout=60))
    server.service.script = [2]
    body = {"prompt": "<|endoftext|>" * 4000, "echo": True, "n": 128}
    with client.stream("POST", f"https://127.0.0.1:{server.port}/v1/completions", json=body) as response:
        until(lambda: server.server.slow and not server.server.server_state.tasks)
        assert server.server.answering and not server.server.idle
        assert len(response.read()) > 128 * len(body["prompt"])
    assert not server.server.answering


def test_connections_count_before_their_tls_handshake(plain_model, stack, pem, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", PLACES)
    server = stack.enter_context(ScriptedServer(plain_model, ssl_certfile=pem))
    silent = [connect(server, stack) for _ in range(3 * PLACES)]
    assert [read_until(connection) for connection in silent[:-PLACES]] == [b""] * 2 * PLACES
    assert httpx.get(f"https://127.0.0.1:{server.port}/health", verify=False, trust_env=False).status_code == 200
    for connection in silent:
        connection.close()
    until(lambda: not server.server.connections)


@pytest.mark.parametrize(
    "start",
    [b"GET /", b"GET / HTTP/1.1\r\nx: ", b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\nx: "],
    ids=["url", "header", "trailer"],
)
def test_a_head_without_end_is_refused(scripted, stack, start):
    connection = connect(scripted, stack, start)
    with suppress(ConnectionError):
        connection.sendall(b"a" * 2**20)
    assert b"head is larger" in read_until(connection)


def test_pipelined_requests_are_answered_up_to_a_limit(scripted, stack, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIPELINED", 10)
    body = json.dumps({"prompt": "a"}).encode()
    request = b"POST /tokenize HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    last = b"GET /live HTTP/1.1\r\nconnection: close\r\n\r\n"
    assert read_until(connect(scripted, stack, request * 10 + last)).count(b"HTTP/1.1 200") == 11
    assert read_until(connect(scripted, stack, request * 11 + last)).startswith(b"HTTP/1.1 400")


def test_tokens_are_not_held_back_to_fill_a_packet(small, stack):
    assert connect(small, stack, b"GET /live HTTP/1.1\r\n\r\n").recv(12) == b"HTTP/1.1 200"
    [served] = small.server.connections
    assert served.transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
