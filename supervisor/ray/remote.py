"""The front's handles on what runs elsewhere: a Ray driver's process, and a keeper on a node."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from contextlib import suppress
from typing import TypeVar, cast

import msgspec

from rankguard.rpc.keeper_link import RunSurvey, Surveyed
from rankguard.rpc.messages import Launch
from rankguard.spec.errors import SetupError
from rankguard.supervisor.detection import describe_exit
from rankguard.supervisor.keeper.connection import Connection
from rankguard.supervisor.keeper.local import HostLostError
from rankguard.supervisor.ray.messages import Order, Refused, Room, Started

logger = logging.getLogger("rankguard")
Answer = TypeVar("Answer", Room, Started)

QUIET_SECONDS = 5.0


class DriverProcess:
    """Ray's own chatter is dropped: it keeps logs of its own, and the driver reports every error in one line."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rankguard.supervisor.ray.driver"],
                # Under `uv run`, Ray would upload the working folder and install it anew on every node.
                env=os.environ | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches only the front.
            )

    async def ask(self, order: Order, answer_type: type[Answer]) -> Answer:
        loop, line = asyncio.get_running_loop(), b""
        with suppress(ConnectionError):
            await loop.sock_sendall(self._socket, msgspec.json.encode(order) + b"\n")
            while b"\n" not in line and (more := await loop.sock_recv(self._socket, 1 << 16)):
                line += more
        if b"\n" not in line:
            await self.close()
            raise SetupError(f"Ray's driver {describe_exit(self._process.returncode)}; Ray's logs may say why")
        answer = msgspec.json.decode(line.partition(b"\n")[0], type=answer_type | Refused)
        if isinstance(answer, Refused):
            raise SetupError(answer.reason)
        return cast(Answer, answer)

    async def close(self) -> None:
        self._process.kill()
        self._socket.close()
        await asyncio.to_thread(self._process.wait)


class RemoteKeeper:
    def __init__(self, connection: Connection, address: str) -> None:
        self.connection = connection
        self._address = address
        self._call = connection.call

    async def survey(self, job: RunSurvey) -> Surveyed:
        """A host without the model is as useless as one without the device, and is tried again in the same way."""
        later = asyncio.get_running_loop().call_later
        notice = later(QUIET_SECONDS, logger.info, "waiting for %s to get the model", self._address)
        try:
            problem = await self._call("get_model", str | None)
        finally:
            notice.cancel()
        return Surveyed(None, problem) if problem else cast(Surveyed, await self._call("survey", Surveyed, job))

    async def open_rendezvous(self, epoch: int, address: str | None) -> tuple[str, int] | None:
        return cast(tuple[str, int] | None, await self._call("open_rendezvous", tuple[str, int] | None, epoch, address))

    async def start_rank(self, launch: Launch, memory_id: int) -> int | None:
        return cast(int | None, await self._call("start_rank", int | None, launch, memory_id))

    async def wait_for_exit(self, epoch: int, rank: int) -> int | None:
        return cast(int | None, await self._call("wait_for_exit", int | None, epoch, rank))

    async def signal_rank(self, epoch: int, rank: int, number: int) -> None:
        await self._call("signal_rank", None, epoch, rank, number)

    async def collect_stacks(self, epoch: int) -> dict[int, str]:
        return cast(dict[int, str], await self._call("collect_stacks", dict[int, str], epoch))

    async def fence(self, epoch: int) -> list[int]:
        return cast(list[int], await self._call("fence", list[int], epoch))

    async def release_memory(self) -> None:
        await self._call("release_memory", None)

    async def close(self) -> None:
        with suppress(HostLostError):
            await self._call("close", None)
        self.connection.close()
