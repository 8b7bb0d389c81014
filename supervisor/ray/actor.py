"""The actor that Ray runs on each host that has ranks: a LocalKeeper, and the listener by which the front calls it."""

import asyncio
import os
import signal
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import get_type_hints

import msgspec
from msgspec.structs import replace

from rankguard import __version__
from rankguard.rpc.keeper_link import RunSurvey, Surveyed
from rankguard.rpc.messages import Launch
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.keeper.connection import Listener
from rankguard.supervisor.keeper.local import LocalKeeper
from rankguard.supervisor.ray.messages import KeeperConfig, Refused, Started


class NodeKeeper(LocalKeeper):
    """Its ranks read this host's copy of the model, on the kind of device that was reserved."""

    def __init__(self, charter: KeeperConfig) -> None:
        super().__init__()
        self._charter = charter
        self._folder: asyncio.Task[str] | None = None

    def look_for_model(self) -> asyncio.Task[str]:
        if not self._folder or (self._folder.done() and self._folder.exception()):
            self._folder = asyncio.create_task(asyncio.to_thread(_find_model, self._charter.model))
        return self._folder

    async def get_model(self) -> str | None:
        """Why this host lacks the model, or None once it has it."""
        try:
            await self.look_for_model()
        except SetupError as error:
            return str(error)
        return None

    async def survey(self, job: RunSurvey) -> Surveyed:
        return await super().survey(replace(job, device=self._charter.device))

    async def start_rank(self, launch: Launch, memory_id: int) -> int | None:
        # No wait may come before the rank is on the books, or a fence that was sent later could miss it.
        if self._folder and self._folder.done() and not self._folder.exception():
            launch = replace(launch, deployment=replace(launch.deployment, folder=self._folder.result()))
        return await super().start_rank(launch, memory_id)

    async def ping(self) -> None:
        pass

    async def play_dead(self) -> None:
        """The injected fault `host_lost`."""
        for group in self._groups.values():
            for child in group.ranks.values():
                child.signal(signal.SIGSTOP)


class KeeperActor:
    async def start(self, charter: KeeperConfig) -> Started | Refused:
        import ray

        address = ray.util.get_node_ip_address()
        if charter.version != __version__:
            return Refused(f"{address} has rankguard {__version__}, and this host has {charter.version}")
        # Ranks see all of this keeper's cards, which NCCL needs to reach a neighbour's, and nobody else's.
        cards = sorted(map(str, ray.get_gpu_ids()), key=lambda card: (len(card), card))
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(cards)
        self._loop = asyncio.get_running_loop()
        self._keeper = NodeKeeper(charter)
        if address != charter.front_address:  # The front downloads for its own host, and shows the progress.
            self._keeper.look_for_model()
        # Letting go of a large cache blocks the keeper's thread for seconds, which must not silence the heartbeats.
        listening: Future[Listener] = Future()
        threading.Thread(target=asyncio.run, args=[self._serve(address, charter, listening)], daemon=True).start()
        self._listener = await asyncio.wrap_future(listening)
        return Started(self._listener.door, cards)

    async def _serve(self, address: str, charter: KeeperConfig, listening: Future[Listener]) -> None:
        try:
            listener = Listener(address, charter.front_key)
            listening.set_result(listener)
            await listener.serve(self._handle, charter.lease_seconds)
            asyncio.run_coroutine_threadsafe(self._keeper.close(), self._loop).result(charter.lease_seconds)
        finally:
            os._exit(0)  # This cuts every lifeline, and gives the devices back to Ray.

    async def _handle(self, name: str, encoded: msgspec.Raw) -> object:
        method = getattr(self._keeper, name)
        types = tuple(hint for parameter, hint in get_type_hints(method).items() if parameter != "return")
        arguments = msgspec.msgpack.decode(encoded, type=tuple[types])  # type: ignore[valid-type]
        if name == "play_dead":
            self._listener.is_mute = True
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(method(*arguments), self._loop))


def _find_model(settings: Settings) -> str:
    if settings.load_format == "dummy":
        return settings.model
    if Path(settings.model).is_absolute() and not Path(settings.model).is_dir():
        raise SetupError(f"the model's folder must be on every host, and this one has no {settings.model}")
    return open_checkpoint(settings, weights=True).folder
