"""A keeper's NVML process, and the latest that it has said of each card. Nothing here waits for NVML."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from msgspec import msgpack

from rankguard.rpc import keeper
from rankguard.rpc.nvml import KEPT_XIDS, FromNvml, GpuReport, InitFailed, Sampled, XidSeen
from rankguard.spec.deployment import DeviceReport

logger = logging.getLogger("rankguard")

RESTART_SECONDS = 5.0  # Long enough to begin a card's reset, which no process may have open.
MAX_RESTART_SECONDS = 300.0
REAP_SECONDS = 0.01
CLOSE_SECONDS = 1.0

_decode = msgpack.Decoder(FromNvml).decode


@dataclass
class _News:
    sampled: Sampled | None = None
    xid_count: int = 0
    xids: deque[XidSeen] = field(default_factory=lambda: deque(maxlen=KEPT_XIDS))


class NvmlReader:
    """Starts its process when the first card is surveyed, so a host with CPU ranks has none."""

    def __init__(self) -> None:
        self._uuids: dict[int, str] = {}  # By CUDA's device id.
        self._news: dict[str, _News] = {}  # By UUID.
        self._link: socket.socket | None = None
        self._task: asyncio.Task[None] | None = None
        self._is_off = False

    def watch(self, device_id: int, surveyed: object) -> None:
        """Takes the answer to any survey, and watches the card that it names, if it names one."""
        if self._is_off or not isinstance(surveyed, DeviceReport) or not surveyed.uuid:
            return
        self._uuids[device_id] = surveyed.uuid
        if surveyed.uuid not in self._news:
            self._news[surveyed.uuid] = _News()
            self._send(surveyed.uuid)
        self._task = self._task or asyncio.create_task(self._keep_running())

    def reports(self) -> dict[int, GpuReport] | None:
        """By device id, or None if no card is watched. Each Xid is reported once."""
        if self._is_off or not self._uuids:
            return None
        now, reports = time.monotonic(), {}
        for device_id, uuid in self._uuids.items():
            if sampled := (news := self._news[uuid]).sampled:
                xids = [(now - xid.at, xid.code) for xid in news.xids]
                reports[device_id] = GpuReport(sampled.sample, now - sampled.at, news.xid_count, xids)
                self._news[uuid] = _News(sampled)
        return reports

    async def close(self) -> None:
        self._is_off = True
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task], timeout=CLOSE_SECONDS)

    async def _keep_running(self) -> None:
        delay, last_problem = RESTART_SECONDS, None
        while True:
            started = time.monotonic()
            try:
                problem = await self._run_once()
            except OSError as error:
                problem = f"its process could not start ({error.strerror})"
            if problem is None:
                self._is_off = True
                return
            if time.monotonic() - started > MAX_RESTART_SECONDS:
                delay, last_problem = RESTART_SECONDS, None
            if problem != last_problem:
                logger.warning("NVML cannot be read, and will be tried again: %s", problem)
            await asyncio.sleep(delay)
            delay, last_problem = min(2 * delay, MAX_RESTART_SECONDS), problem

    async def _run_once(self) -> str | None:
        """Returns why the process ended, or None if NVML is not installed.

        A process that hangs is left alone, and one that will not die is not replaced: the next would hang as well.
        """
        with ExitStack() as ours:
            with ExitStack() as theirs:
                link, their_link = keeper.pair()
                ours.enter_context(link).setblocking(False)
                theirs.enter_context(their_link)
                their_lifeline, lifeline = os.pipe()
                ours.callback(os.close, lifeline)
                theirs.callback(os.close, their_lifeline)
                inherited = their_link.fileno(), their_lifeline
                command = [sys.executable, "-P", "-m", "rankguard.runtime.process.nvml", *map(str, inherited)]
                process = subprocess.Popen(command, pass_fds=inherited, start_new_session=True)
            try:
                self._link = link
                for uuid in self._news:
                    self._send(uuid)
                return await self._listen(link)
            finally:
                self._link = None
                process.kill()
                pause = REAP_SECONDS
                while process.poll() is None:
                    await asyncio.sleep(pause)
                    pause = min(1.0, 1.2 * pause)

    async def _listen(self, link: socket.socket) -> str | None:
        loop = asyncio.get_running_loop()
        with suppress(ConnectionError):
            while payload := await loop.sock_recv(link, keeper.MAX_LOCAL_BYTES):
                match message := _decode(payload):
                    case InitFailed(problem):
                        return problem
                    case Sampled(uuid):
                        self._news[uuid].sampled = message
                    case XidSeen(uuid):
                        self._news[uuid].xid_count += 1
                        self._news[uuid].xids.append(message)
                await asyncio.sleep(0)  # A storm of Xids must not hold up the event loop.
        return "its process ended"

    def _send(self, uuid: str) -> None:
        if self._link:
            with suppress(OSError):  # The process has ended, and the next one is told of every card.
                self._link.send(uuid.encode())
