"""The front's sockets hear only those who hold the key, and outlast any bytes."""

import asyncio
import random
import select
import socket
import threading
from contextlib import contextmanager, suppress

import msgspec
import psutil
import pytest
import uvloop
import zmq
from zmq.utils import z85

from rankguard.rpc.channel import Hub, Line
from rankguard.rpc.messages import Heartbeat, RankError, Ready, Result, Step
from tests.rpc.strangers import dial, is_admitted, malformed, send_bytes
from tests.support.server import Server, wait_until

EPOCH = 1
FORGED = msgspec.msgpack.encode(RankError(EPOCH, 0, "error", "forged", ""))


class Front:
    """A hub on a loop of its own."""

    def __init__(self, address):
        self.heard, self.crashes = [], []
        self.loop = uvloop.new_event_loop()
        self.loop.set_exception_handler(lambda _, context: self.crashes.append(context))
        self._thread = threading.Thread(target=self.loop.run_forever)
        self._thread.start()
        self.hub = self.run(Hub, address)
        self.hub.listeners[EPOCH] = self.heard.append
        self.keys = self.hub.endpoints

    def run(self, function, *arguments):
        async def call():
            return function(*arguments)

        return asyncio.run_coroutine_threadsafe(call(), self.loop).result()

    @contextmanager
    def line(self, endpoint=None, epoch=EPOCH):
        line = Line(endpoint or self.keys.steps, self.keys, epoch, 0)
        try:
            yield line
        finally:
            line._socket.close(linger=0)

    def assert_hears_only_a_rank(self, line):
        line.send(beat := Heartbeat(EPOCH, 0, 7, 1.0))
        wait_until(lambda: beat in self.heard, 30)
        assert (self.heard, self.crashes) == ([beat], [])
        self.heard.clear()

    def close(self):
        self.run(self.hub.close)
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()


@pytest.fixture(params=["127.0.0.1", None], ids=["tcp", "unix"])
def front(request):
    front = Front(request.param)
    yield front
    front.close()


@contextmanager
def wiretap(endpoint):
    """Relays one connection, and keeps what each side sent."""
    sent, received = bytearray(), bytearray()

    def relay():
        with listener.accept()[0] as client, dial(endpoint) as server, suppress(ConnectionError):
            routes = {client: (server, sent), server: (client, received)}
            while data := (source := select.select(list(routes), [], [])[0][0]).recv(1 << 16):
                target, record = routes[source]
                record += data
                target.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=relay, daemon=True)
        thread.start()
        yield f"tcp://127.0.0.1:{listener.getsockname()[1]}", sent, received
        thread.join()


@pytest.mark.parametrize("name", ["steps", "heartbeats"])
def test_only_the_key_admits(front, name):
    endpoint = getattr(front.keys, name)
    assert not is_admitted(endpoint, FORGED)
    assert not is_admitted(endpoint, FORGED, server_key=zmq.curve_keypair()[0])
    with front.line(endpoint) as line:
        front.assert_hears_only_a_rank(line)
    assert is_admitted(endpoint, FORGED, server_key=front.keys.server_key)


def test_the_wire_shows_no_key_and_no_message_and_cannot_be_replayed(front):
    step = Step(EPOCH, 0x1122334455, [], [])
    with wiretap(front.keys.steps) as (endpoint, sent, received), front.line(endpoint) as line:
        front.assert_hears_only_a_rank(line)
        front.run(front.hub.send, [0], step)
        assert line.poll(30) and line.receive() == step
    keys = front.keys.server_key, front.keys.client_public_key, front.keys.client_secret_key
    assert b"HELLO" in sent and b"WELCOME" in received
    for secret in (*keys, *map(z85.decode, keys), b"Heartbeat", msgspec.msgpack.encode(step)):
        assert secret not in sent + received

    # The one key in the clear is the client's for this connection, 80 bytes into its HELLO.
    start = sent.index(b"\x05HELLO") + 80
    assert not is_admitted(front.keys.steps, FORGED, server_key=z85.encode(bytes(sent[start : start + 32])))
    send_bytes(front.keys.steps, bytes(sent))
    with front.line() as line:
        front.assert_hears_only_a_rank(line)


def test_malformed_bytes_reach_nobody_and_break_no_connection(front):
    with front.line() as line:
        front.assert_hears_only_a_rank(line)
        for stream in malformed(FORGED):
            send_bytes(front.keys.steps, stream)
        front.assert_hears_only_a_rank(line)


def test_malformed_messages_from_a_rank_are_dropped(front):
    """They are of a past epoch, so that those which happen to be well formed are dropped too."""
    noise, past = random.Random(0), EPOCH + 0x7000
    messages = Ready(past, 0, 9, 6, True, 1, 1), RankError(past, 0, "error", "é" * 9, "stack")
    messages += (Result(past, 0, 1, 5, 0.1, 0, [1, 2], [], {}, {}),)
    payloads = [b"", msgspec.msgpack.encode(Step(EPOCH, 0, [], []))]
    payloads.append(b"\x96" + msgspec.msgpack.encode(Heartbeat(past, 0, 0, 0.0))[1:] + b"\x91" * 100_000)
    for _ in range(500):
        payload = bytearray(msgspec.msgpack.encode(noise.choice(messages)))
        payload[noise.randrange(len(payload))] = noise.randrange(0x80, 0x100)
        payloads.append(bytes(payload[: noise.choice([None, None, noise.randrange(len(payload))])]))
    with front.line() as line:
        for payload in payloads:
            line._socket.send(payload)
        front.assert_hears_only_a_rank(line)


def test_a_past_epochs_rank_is_neither_heard_nor_told(front):
    with front.line(epoch=EPOCH - 1) as old, front.line() as new:
        old.send(RankError(EPOCH - 1, 0, "error", "late", ""))
        front.assert_hears_only_a_rank(old)
        front.assert_hears_only_a_rank(new)
        front.run(front.hub.send, [0], step := Step(EPOCH, 0, [], []))
        assert new.poll(30) and new.receive() == step
        assert not old.poll(0)


def test_malformed_bytes_end_no_process_of_a_server(tiny_model):
    with Server(tiny_model, "-tp", 2) as server:
        before, expected = server.wait_for_standby(), server.complete([1, 2, 3], 200)
        addresses = {each.laddr for each in psutil.Process(server.process.pid).net_connections("unix")}
        endpoints = [f"ipc://{address}" for address in addresses if address.startswith("@rankguard")]
        assert len(endpoints) == 2
        family, stream = server.family(), server.stream([1, 2, 3], 200)
        for endpoint in endpoints:
            assert not is_admitted(endpoint, FORGED)
            for data in malformed(FORGED):
                send_bytes(endpoint, data)
        assert stream.finish() == expected
        after = server.status()
        assert (after["epoch"], after["incidents"], server.family()) == (before["epoch"], [], family)
