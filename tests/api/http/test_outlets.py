"""Chunks reach the client whole and in order, whether they pass the transport or not."""

import asyncio
import socket
from contextlib import asynccontextmanager
from threading import Event
from unittest.mock import Mock

import uvloop
from uvicorn.protocols.http.flow_control import FlowControl

from rankguard.api.http.outlets import Outlet, SendQueue
from rankguard.api.work import Workers, threads_are_working


@asynccontextmanager
async def connected():
    """An outlet, its transport, its socket's `send`, and the client's socket."""
    ours, theirs = socket.socketpair()
    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(asyncio.Protocol, ours)
    plain = Mock(send=Mock(side_effect=ours.send))
    outlet = Outlet(SendQueue(), Mock(write_paused=False), transport, plain)
    assert outlet.take_over()
    with theirs:
        theirs.setblocking(False)
        async with asyncio.timeout(30):
            yield outlet, transport, plain.send, theirs
    transport.abort()


async def read(client, size):
    data = b""
    while len(data) < size:
        data += await asyncio.get_running_loop().sock_recv(client, size - len(data))
    return data


def test_the_chunks_of_one_turn_share_a_write():
    async def scenario():
        async with connected() as (outlet, _, send, client):
            outlet.put(b"a")
            outlet.put(b"100% of it")
            await asyncio.sleep(0)
            assert (client.recv(99), send.call_count) == (b"1\r\na\r\na\r\n100% of it\r\n", 1)

    uvloop.run(scenario())


def test_no_chunk_passes_what_a_full_socket_left_in_the_transport():
    async def scenario():
        async with connected() as (outlet, transport, send, client):
            outlet.put(large := bytes(2**22))
            await asyncio.sleep(0)
            assert transport.get_write_buffer_size()
            first = client.recv(2**20)  # Now the socket has room again.
            outlet.put(b"a")
            await asyncio.sleep(0)
            expected = b"400000\r\n%b\r\n1\r\na\r\n" % large
            assert first + await read(client, len(expected) - len(first)) == expected
            assert send.call_count == 1

    uvloop.run(scenario())


def test_a_chunk_that_waits_for_its_client_follows_those_that_were_queued():
    async def scenario():
        async with connected() as (outlet, transport, _, client):
            outlet._flow = flow = FlowControl(transport)
            outlet.put(b"a")
            await outlet.send(b"b")
            await outlet.send(b"")
            flow.pause_writing()
            sending = asyncio.create_task(outlet.send(b"c"))
            assert await read(client, 12) == b"1\r\na\r\n1\r\nb\r\n"
            await asyncio.sleep(0)
            assert not (sending.done() or outlet.take_over())
            flow.resume_writing()
            assert await read(client, 6) == b"1\r\nc\r\n"

    uvloop.run(scenario())


def test_a_closed_connection_takes_nothing_and_raises_nothing():
    async def scenario():
        async with connected() as (outlet, transport, _, client):
            transport.abort()
            assert await asyncio.get_running_loop().sock_recv(client, 1) == b""
            outlet.put(b"a")
            outlet._queue.flush()
            await outlet.send(b"b")

    uvloop.run(scenario())


def test_the_gil_is_kept_while_a_thread_works():
    async def scenario():
        done = Event()
        async with connected() as (outlet, _, send, client):
            job = asyncio.create_task(Workers("test", 1, large_above=1).run(lambda: done.wait(30), 0))
            while not threads_are_working():
                await asyncio.sleep(0)
            outlet.put(b"a")
            assert (await read(client, 6), send.call_count) == (b"1\r\na\r\n", 0)
            done.set()
            assert await job and not threads_are_working()

    uvloop.run(scenario())
