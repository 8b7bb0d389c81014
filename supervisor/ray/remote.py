"""The front's handles on what runs elsewhere: a Ray driver's process, and a keeper on a node."""

import asyncio
import logging
import os
import subprocess
import sys
from contextlib import suppress
from typing import Any

from rankguard.rpc import keeper
from rankguard.rpc.keeper import Call, R, Reply, Survey
from rankguard.spec.errors import SetupError
from rankguard.supervisor.detection import describe_exit
from rankguard.supervisor.keeper.connection import Connection

logger = logging.getLogger("rankguard")

QUIET_SECONDS = 5.0


class DriverProcess:
    """Ray's own chatter is dropped: it keeps logs of its own, and the driver reports every error in one line."""

    def __init__(self) -> None:
        self._socket, theirs = keeper.pair()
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

    async def call(self, call: Call[R]) -> R:
        with suppress(ConnectionError):
            keeper.send(self._socket, call)
        reply, _ = await asyncio.to_thread(keeper.receive, self._socket)
        if not isinstance(reply, Reply):
            await self.close()
            raise SetupError(f"Ray's driver {describe_exit(self._process.returncode)}; Ray's logs may say why")
        if reply.failure:
            raise SetupError(reply.failure)
        return call.decode_result(reply.value)

    async def close(self) -> None:
        self._process.kill()
        await asyncio.to_thread(self._process.wait)
        self._socket.close()


class RemoteKeeper(Connection):
    async def call(self, call: Call[Any]) -> Any:
        if not isinstance(call, Survey):
            return await super().call(call)
        later = asyncio.get_running_loop().call_later
        notice = later(QUIET_SECONDS, logger.info, "waiting for %s to get the model and try its device", self.address)
        try:
            return await super().call(call)
        finally:
            notice.cancel()
