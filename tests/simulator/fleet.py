"""The real gateway on virtual time, between model replicas and model clients. Only HTTP is left out."""

import asyncio
import itertools
import json
import random
import types
import zlib
from collections import Counter
from contextlib import asynccontextmanager, suppress
from unittest.mock import patch

import aiohttp
import msgspec
from starlette.requests import ClientDisconnect

from rankguard.api import relay
from rankguard.api.errors import CannotFinish
from rankguard.api.http.access import Exchange
from rankguard.api.http.guards import refusal_of
from rankguard.api.query import Origin
from rankguard.api.relay import Alive, Chunk, Ending, Failure, ForwardedRequest, Heartbeat, Opening, checksum_of, framed
from rankguard.gateway import fleet
from rankguard.gateway.forwarding import Forwarding
from rankguard.gateway.models import model_named_in
from rankguard.gateway.replica import Link
from rankguard.gateway.traffic import Traffic
from rankguard.scheduler.request import RequestError
from rankguard.spec.settings.gateway import GatewaySettings
from rankguard.supervisor.interface import Unavailable

PATH = "/v1/completions"
TOKEN_SECONDS = 0.1
FULL_CONTEXT = 40


def token_at(weights, request_id, place):
    return zlib.crc32(f"{weights} {request_id} {place}".encode()) % 256


class Answer:
    """What aiohttp gives for a request. A death loses what was still on its way, from any byte on."""

    def __init__(self, status, content_type=relay.FRAMES_TYPE, data=b""):
        self.status, self.content_type, self.content = status, content_type, self
        self.data, self.task = bytearray(data), None
        self._news, self._has_ended = asyncio.Event(), False

    def write(self, frame):
        self.data += framed(frame)
        self._news.set()

    def end(self, *_):
        self._has_ended = True
        self._news.set()

    async def readany(self):
        while not (self.data or self._has_ended):
            self._news.clear()
            await self._news.wait()
        return await self.read()

    async def read(self):
        data, self.data = bytes(self.data), bytearray()
        return data

    def close(self):
        if self.task:
            self.task.cancel()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass


class Replica:
    def __init__(self, world, model):
        self.model, self.weights = model, model
        self.state, self.context, self.revision, self.parser = "serving", FULL_CONTEXT, relay.REVISION, "a"
        self.is_full = self.is_strict = False
        self.running = {}  # The client of each answer. A watch has none.
        self.thawed = asyncio.Event()
        self.thawed.set()
        self._world = world

    @property
    def clients(self):
        return [client for client in self.running.values() if client]

    def die(self):
        for answer in list(self.running):
            del answer.data[self._world.rng.randint(0, len(answer.data)) :]
            answer.task.cancel()
        self.state = "dead"
        self.running.clear()
        self.thawed.set()

    async def request(self, method, path, data):
        if self.state == "dead":
            key = types.SimpleNamespace(host="replica", port=80, ssl=None)
            raise aiohttp.ClientConnectorError(key, ConnectionRefusedError(111, "refused"))
        forwarded = msgspec.msgpack.decode(data.read(), type=ForwardedRequest) if method == "POST" else None
        client = forwarded and self._world.clients[forwarded.origin.id]
        await self.thawed.wait()
        if self.state == "dead":
            raise aiohttp.ServerDisconnectedError
        if path == "/v1/models":
            return Answer(200, "", json.dumps({"data": [{"id": self.model, "max_model_len": self.context}]}).encode())
        if not client:
            return self._start(self._send_heartbeats, None)
        if error := self._refusal(forwarded, client):
            self._world.seen["refused moves" if forwarded.record else "refused requests"] += 1
            return Answer(error.status, "", msgspec.msgpack.encode(self._refusal_of(error)))
        return self._start(lambda answer: self._generate(answer, forwarded, client), client)

    def _refusal(self, forwarded, client):
        record = forwarded.record
        if self.state != "serving":
            return Unavailable(self.state)
        if self.is_full:
            return RequestError(429, "full", retry=True)
        if not record:
            assert client.model == self.model
            return None
        if self.revision == 1:
            assert (record.fingerprint, client.revision) == (f"{self.weights} {self.parser}", 1)
        if record.fingerprint.split()[0] != self.weights:
            return CannotFinish("other weights")
        if client.is_streamed:
            assert record.checksums == b"".join(checksum_of(b"%d\n\n" % token) for token in record.deltas)
        if self.is_strict:
            return RequestError(400, "a setting of this replica's", retry=False)
        return CannotFinish("no room") if self.context <= len(record.deltas) < client.length else None

    def _refusal_of(self, error):
        refusal = refusal_of(PATH, error)
        refusal.lasting &= self.revision > 1
        return refusal

    def _start(self, work, client):
        answer = Answer(200)
        answer.task = self._world.tasks.create_task(work(answer))
        answer.task.add_done_callback(answer.end)
        answer.task.add_done_callback(lambda _: self.running.pop(answer, None))
        self.running[answer] = client
        return answer

    async def _wait(self, seconds):
        await asyncio.sleep(seconds)
        await self.thawed.wait()

    async def _send_heartbeats(self, answer):
        while True:
            news = {"revision": self.revision, "max_model_len": self.context} if self.revision > 1 else {}
            answer.write(Heartbeat(self.state, f"{self.weights} {self.parser}", [relay.VERSION], **news))
            await self._wait(relay.HEARTBEAT_SECONDS)

    async def _generate(self, answer, forwarded, client):
        is_new = self.revision > 1
        tokens, is_recorded = list(forwarded.record.deltas if forwarded.record else ()), client.is_streamed or is_new
        opening = Opening(f"{self.weights} {self.parser}", b"r" * (is_recorded and not forwarded.record), b"\n")
        if not forwarded.record:
            client.weights, client.revision = self.weights, 1
        if is_new:
            opening.is_whole, opening.length = not client.is_streamed, client.length
            opening.revision = client.revision = 2 if client.has_tools or opening.is_whole else 1
        answer.write(opening)
        begun_at = len(tokens)
        await self._wait(self._world.rng.uniform(0.01, 0.4))  # Its prompt.
        while len(tokens) < client.length:
            if len(tokens) >= self.context:
                return answer.write(Failure(503, self._refusal_of(CannotFinish("no room"))))
            if len(tokens) == client.kills_at and self._world.kills(self, client, len(tokens) > begun_at):
                return None
            tokens.append(token := token_at(self.weights, client.id, len(tokens)))
            if is_recorded:
                answer.write(Chunk(bytes([token]), b"%d\n\n" % token if client.is_streamed else b""))
            if not client.is_streamed:
                answer.write(Alive(len(tokens)))
            await self._wait(TOKEN_SECONDS)
        return answer.write(
            Ending(b"end" if client.is_streamed else b"".join(b"%d\n\n" % each for each in tokens) + b"end")
        )


class Client:
    def __init__(self, world, model, length, *, is_streamed=True, has_tools=False, kills_at=None):
        self.id = str(next(world.ids))
        self.model, self.length, self.kills_at = model, length, kills_at
        self.is_streamed, self.has_tools = is_streamed, has_tools
        self.weights, self.revision = None, 1  # As its answer began.
        self.status, self.text, self.kills = None, b"", 0
        self.reading, self.left = asyncio.Event(), asyncio.Event()
        self.reading.set()
        self._world = world

    @property
    def tokens(self):
        return [int(event) for event in self.text.split(b"\n\n") if event.strip().isdigit()]

    @property
    def expected(self):
        return [token_at(self.weights, self.id, place) for place in range(self.length)]

    async def ask(self):
        body = json.dumps({"model": self.model, "prompt": self.id}).encode()
        self.forwarding = Forwarding(self._world.traffic, "POST", PATH, Origin(self.id, 0), body, model_named_in(body))
        scope = {"type": "http", "headers": [], "send_body": self._send, "exchange": Exchange(0)}
        self._world.clients[self.id] = self
        with suppress(ClientDisconnect):
            await self.forwarding(scope, self._receive, self._send)
        return self

    async def _receive(self):
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        await self.reading.wait()
        assert ("status" in message) == (self.status is None)
        self.status = message.get("status", self.status)
        self.text += message.get("body", b"")


class World:
    def __init__(self, seed, models, tasks):
        self.rng, self.tasks, self.ids = random.Random(seed), tasks, itertools.count()
        self.replicas = [Replica(self, model) for model in models]
        self.clients, self.seen = {}, Counter()
        urls = tuple(f"http://replica:{8000 + index}" for index in range(len(models)))
        self.traffic = Traffic(fleet.Fleet(GatewaySettings(replica=urls)), 600)

    async def __aenter__(self):
        """It stands in for aiohttp's session."""

    async def __aexit__(self, *_):
        pass

    async def request(self, method, url, data, **_):
        await asyncio.sleep(self.rng.uniform(0, 0.005))
        return await self.replicas[url.port - 8000].request(method, url.path, data)

    def kills(self, replica, client, has_advanced):
        """A kill that follows new tokens comes without warning, like any other death."""
        if has_advanced and not client.forwarding._suspicion.is_suspect and self.runs_an_innocent_suspect(replica):
            client.kills_at += 1
            return False
        client.kills += 1
        replica.die()
        asyncio.get_running_loop().call_later(self.rng.uniform(0.2, 3), setattr, replica, "state", "serving")
        return True

    def runs_an_innocent_suspect(self, replica):
        """No gateway can tell three unrelated deaths in a row, with no token between, from three kills."""
        on_trial = self.traffic.fleet.reserved
        if on_trial and on_trial.url.endswith(str(8000 + self.replicas.index(replica))):
            return True
        return any(each.kills_at is None and each.forwarding._suspicion.is_suspect for each in replica.clients)

    async def until(self, predicate):
        async with asyncio.timeout(3000):
            while not predicate():
                await asyncio.sleep(0.05)


@asynccontextmanager
async def simulated(seed, models):
    async def look_up(url):
        return {"127.0.0.1"}

    links = itertools.count()

    with (
        patch.object(aiohttp, "ClientSession", lambda **_: world),
        patch.object(aiohttp, "TCPConnector"),
        patch.object(fleet, "_addresses_of", look_up),
        patch.object(
            Link, "__hash__", lambda link: vars(link).setdefault("number", next(links))
        ),  # Sets keep an order.
    ):
        async with asyncio.TaskGroup() as tasks:
            world = World(seed, models, tasks)
            running = tasks.create_task(world.traffic.fleet.run())
            await world.until(lambda: len(world.traffic.fleet.serving()) == len(models))
            yield world
            running.cancel()
    traffic = world.traffic
    assert (traffic.held_bytes, traffic.waiting, traffic.requests, traffic.obstacles) == (0, 0, set(), {})
    assert not traffic.fleet.trial.locked() and not traffic.fleet.reserved
