"""The connection between the front and a keeper, on loopback and without Ray."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager

import msgspec
import pytest
import uvloop
import zmq

from rankguard.rpc.keeper import Close, Endpoint, HostLostError, Ping, ReleaseMemory, WaitForExit
from rankguard.supervisor.keeper.connection import Connection, Listener
from tests.rpc.strangers import is_admitted, malformed, send_bytes

LONG, SHORT = 60.0, 0.5
FORGED = msgspec.msgpack.encode((0, Close()))


class Ends:
    def __init__(self, silence, lease):
        self.calls = []
        keys = zmq.curve_keypair()
        self.listener = Listener("127.0.0.1", keys[0].decode())
        self.serving = asyncio.create_task(self.listener.serve(self._handle, lease))
        self.connection = Connection(self.listener.endpoint, keys, silence)

    async def _handle(self, call):
        self.calls.append(call)
        if isinstance(call, WaitForExit):
            await asyncio.sleep(call.rank / 1000)
            return call.rank
        if isinstance(call, ReleaseMemory):
            raise OSError("too many files")
        return None

    async def sleep(self, seconds):
        return await self.connection.call(WaitForExit(0, round(1000 * seconds))) / 1000


@asynccontextmanager
async def connected(silence=LONG, lease=LONG):
    async with asyncio.timeout(LONG / 2):
        ends = Ends(silence, lease)
        try:
            await ends.connection.call(Ping())
            yield ends
        finally:
            ends.connection.close()
            ends.serving.cancel()
            await asyncio.wait([ends.serving])


def on_a_loop(test):
    return lambda: uvloop.run(test())


@on_a_loop
async def test_a_call_may_outlast_the_timeout_and_holds_up_no_other():
    async with connected(SHORT, SHORT) as ends:
        slow = asyncio.create_task(ends.sleep(2 * SHORT))
        assert await ends.sleep(0.01) == 0.01 and not slow.done()
        assert await slow == 2 * SHORT


@on_a_loop
async def test_silence_ends_every_call_for_good():
    async with connected(silence=SHORT) as ends:
        ends.listener.is_mute = True
        with pytest.raises(HostLostError, match="silent"):
            await ends.sleep(LONG)
        ends.listener.is_mute = False
        with pytest.raises(HostLostError, match="silent"):
            await ends.connection.call(Ping())


@on_a_loop
async def test_a_pause_is_no_silence():
    async with connected(SHORT, SHORT) as ends:
        time.sleep(2 * SHORT)
        assert await ends.sleep(SHORT) == SHORT


@on_a_loop
async def test_a_keepers_end_is_noticed_without_the_timeout():
    async with connected() as ends:
        ends.serving.cancel()
        with pytest.raises(HostLostError, match="closed"):
            await ends.sleep(LONG)


@on_a_loop
async def test_a_keeper_that_fails_is_lost_and_ends_without_the_lease():
    async with connected() as ends:
        with pytest.raises(HostLostError, match="OSError: too many files"):
            await ends.connection.call(ReleaseMemory())
        await ends.serving


@on_a_loop
async def test_strangers_can_neither_call_a_keeper_nor_end_it():
    def intrude(listening):
        endpoint = f"tcp://{listening.address}:{listening.port}"
        assert not is_admitted(endpoint, FORGED)
        assert not is_admitted(
            endpoint, FORGED, server_key=listening.public_key.encode()
        )  # Anyone can read this key in Ray's traffic.
        for stream in malformed(FORGED):
            send_bytes(endpoint, stream)

    async with connected() as ends:
        await asyncio.to_thread(intrude, ends.listener.endpoint)
        assert await ends.sleep(0.3) == 0.3
        assert ends.calls == [Ping(), WaitForExit(0, 300)]


@on_a_loop
async def test_closing_does_not_wait_for_calls_that_a_broken_connection_never_sent():
    with socket.create_server(("127.0.0.1", 0)) as host:
        endpoint = Endpoint(*host.getsockname(), zmq.curve_keypair()[0].decode())
        connection = Connection(endpoint, zmq.curve_keypair(), LONG)
        connection.send(Ping())
        host.accept()[0].close()
    # Without yielding to the loop, so that ZeroMQ handles the break before the connection hears of it.
    for _ in range(20):
        time.sleep(0.005)
        connection.send(Ping())
    with pytest.raises(HostLostError, match="closed or refused"):
        await connection.call(Ping())
