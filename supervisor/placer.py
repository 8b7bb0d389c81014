"""Fits the model onto the devices that work, and probes the others until they work again."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from itertools import count

from msgspec.structs import replace

from rankguard.rpc.keeper_link import RunSurvey, Surveyed
from rankguard.spec.checkpoint.reader import Checkpoint
from rankguard.spec.deployment import Deployment, DeviceReport
from rankguard.spec.errors import SetupError
from rankguard.spec.memory.plan import deploy
from rankguard.supervisor.cluster import Slot
from rankguard.supervisor.devices import DevicePool
from rankguard.supervisor.group import Context, Placement
from rankguard.supervisor.keeper.local import HostLostError

logger = logging.getLogger("rankguard")

PROBE_CHECK_SECONDS = 0.25


class Placer:
    def __init__(self, context: Context, checkpoint: Checkpoint) -> None:
        self.pool = DevicePool(context.cluster.slots, context.settings.tensor_parallel_size)
        self.can_grow = asyncio.Event()
        self.kind = context.settings.device
        self._context = context
        self._checkpoint = checkpoint
        self._reports: dict[Slot, DeviceReport] = {}
        self._ids = count()
        self._size = 0
        self._has_placed = False

    async def survey(self) -> None:
        """Looks at every device before the first start. A spare may stand in for one that is unsound."""
        first, *others = self.pool.slots
        answers = {first: await self._examine(first)}
        if report := answers[first].report:
            self.kind = report.kind
        for slot in others:
            twin = next((other for other in answers if self._device_of(other) == self._device_of(slot)), None)
            answers[slot] = answers[twin] if twin else await self._examine(slot)
        self._reports = {slot: answer.report for slot, answer in answers.items() if answer.report}
        for slot, answer in answers.items():
            if answer.report:
                continue
            if len(self._reports) < self.pool.full_size:
                raise SetupError(f"{self.name(slot)} on {slot.host} cannot be used: {answer.problem}")
            self.set_aside(slot, answer.problem)

    def place(self) -> Placement:
        """The largest group that the model fits on. Raises SetupError if there is none."""
        self.can_grow.clear()
        self._size = 0
        usable, deployment = self._largest_fit()
        self._size, self._has_placed, settings = len(usable), True, self._context.settings
        lasting = all(self._reports[slot].lasting_memory for slot in usable)
        if not lasting:
            logger.warning("This device's memory does not outlive a rank, so a recovery reloads the model and replays.")
            deployment = replace(deployment, standby=False)
        profiles = deployment.device == "cuda" and not settings.kv_cache_memory_bytes
        return Placement(next(self._ids), usable, deployment, lasting, settings.gpu_memory_utilization * profiles)

    def set_aside(self, slot: Slot, reason: str) -> None:
        if slot not in self.pool.aside:
            logger.warning("%s on %s is set aside: %s", self.name(slot), slot.host, reason)
            self.pool.set_aside(slot, reason, self._context.clock.now(), time.time())

    async def probe_for_ever(self) -> None:
        clock = self._context.clock
        while True:
            await asyncio.sleep(PROBE_CHECK_SECONDS)
            due = self.pool.due(clock.now())
            for slot, answer in zip(due, await asyncio.gather(*map(self._examine_again, due)), strict=True):
                self.pool.note_probe(slot, clock.now(), sound=answer.report is not None)
                if answer.report:
                    self._reports.setdefault(slot, answer.report)  # Ours may fill it now, so an older report is truer.
                    logger.info("%s on %s works again", self.name(slot), slot.host)
                    with suppress(SetupError):
                        if len(self._largest_fit()[0]) > self._size:
                            self.can_grow.set()

    def name(self, slot: Slot) -> str:
        return f"{self.kind}:{slot.device_id}"

    def _largest_fit(self) -> tuple[list[Slot], Deployment]:
        """At launch the group is as asked for, or refused. Later, a device with too little room is left out."""
        settings, sound = self._context.settings, self.pool.sound()
        least = settings.min_tensor_parallel_size
        if len(sound) < least:
            raise SetupError(f"{len(sound)} of the devices work, and --min-tensor-parallel-size is {least}")
        while True:
            slots = sound[: self.pool.full_size]
            tightest = min(slots, key=lambda slot: self._reports[slot].free_bytes)
            sharing, shrunk = max(Counter(map(self._device_of, slots)).values()), len(slots) < self.pool.full_size
            try:
                report = self._reports[tightest]
                return slots, deploy(settings, self._checkpoint, report, len(slots), sharing, shrunk=shrunk)
            except SetupError:
                if not self._has_placed or len(sound) == least:
                    raise
                sound.remove(tightest)

    def _device_of(self, slot: Slot) -> tuple[str, int]:
        return slot.host, 0 if self.kind == "cpu" else slot.device_id

    async def _examine_again(self, slot: Slot) -> Surveyed:
        if await self._context.cluster.revive(slot.host):
            return await self._examine(slot)
        return Surveyed(None, "its host does not answer")

    async def _examine(self, slot: Slot) -> Surveyed:
        job = RunSurvey(self.kind, slot.device_id, self._context.faults_of(slot).device_lost)
        try:
            return await self._context.cluster.keeper(slot.host).survey(job)
        except (HostLostError, OSError) as error:
            return Surveyed(None, str(error))
