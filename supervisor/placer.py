"""Surveys the devices, fits the model onto those that work, and has its kernels proven on them."""

import asyncio
import logging
from collections import Counter
from itertools import count

from msgspec.structs import replace

from rankguard.rpc.keeper import Calibrate, Call, HostLostError, R, Survey
from rankguard.spec.cache_kinds import BLOCK_TOKENS
from rankguard.spec.checkpoint.reader import Checkpoint
from rankguard.spec.deployment import Deployment, DeviceReport
from rankguard.spec.errors import SetupError
from rankguard.spec.kernel_choices import ALL_KERNELS, Fallback, KernelChoices
from rankguard.spec.memory.plan import deploy
from rankguard.spec.model_shape import ModelShape, Rope
from rankguard.spec.sharding import split
from rankguard.supervisor.cluster import Device, Placement
from rankguard.supervisor.group import Context

logger = logging.getLogger("rankguard")

TINY_SHAPE = ModelShape(
    layers=1, hidden=128, heads=2, kv_heads=1, head_dim=64, intermediate=256, vocab=256,
    max_positions=BLOCK_TOKENS, rope=Rope(1e4), dtype="float16",
)  # fmt: skip


class Placer:
    def __init__(self, context: Context, checkpoint: Checkpoint) -> None:
        self.kind = context.settings.device
        self._context = context
        self._checkpoint = checkpoint
        self._full_size = context.settings.tensor_parallel_size
        self._reports: dict[Device, DeviceReport] = {}
        self._calibrated: dict[tuple[tuple[str, int], ...], KernelChoices] = {}  # By the ranks' cards.
        self._ids = count()
        self._first: Deployment | None = None

    async def survey(self) -> dict[Device, str]:
        """Looks at every device before the first start. Gives the problems of those that spares can stand in for."""
        answers: dict[Device, DeviceReport | str] = {}
        for slot in self._context.cluster.devices:
            twin = next((other for other in answers if self._device_of(other) == self._device_of(slot)), None)
            answer = answers[slot] = answers[twin] if twin else await self._survey(slot)
            if isinstance(answer, DeviceReport):
                self._reports[slot], self.kind = answer, answer.kind
        problems = {slot: answer for slot, answer in answers.items() if isinstance(answer, str)}
        if len(self._reports) < self._full_size:
            slot, problem = next(iter(problems.items()))
            raise SetupError(f"{self.name(slot)} on {slot.host} cannot be used: {problem}")
        return problems

    async def survey_again(self, slot: Device) -> str | None:
        """The device's problem, if it still has one."""
        answer = await self._survey(slot) if await self._context.cluster.revive(slot.host) else "its host is lost"
        if isinstance(answer, str):
            return answer
        self._reports.setdefault(slot, answer)  # Our ranks may fill it now, so an older report is truer.
        return None

    async def place_at_launch(self) -> Placement:
        placement = await self.place(list(self._reports))
        self._first = placement.deployment
        return placement

    async def place(self, sound: list[Device]) -> Placement:
        """The largest group that the model fits on. Raises SetupError if there is none."""
        slots, deployment = self._largest_fit(sound)
        settings, lasting = self._context.settings, True
        if slot := next((slot for slot in slots if self._reports[slot].memory_problem), None):
            logger.warning(
                "there is no standby, and a recovery reloads the model and replays: the memory of %s on %s was not "
                "seen to outlive a rank, because %s", self.name(slot), slot.host, self._reports[slot].memory_problem,
            )  # fmt: skip
            deployment, lasting = replace(deployment, standby=False), False
        if deployment.device == "cuda":
            kernels = await self._calibrate(slots, deployment)
            if len({slot.host for slot in slots}) == 1 < len(slots) == len(set(map(self._device_of, slots))):
                kernels = replace(kernels, small_all_reduce=None)  # It needs one host, and a card for each rank.
            deployment = replace(deployment, kernels=kernels)
        profiles = deployment.device == "cuda" and not settings.kv_cache_memory_bytes
        return Placement(next(self._ids), tuple(slots), deployment, lasting, settings.gpu_memory_utilization * profiles)

    def place_alone(self, slot: Device) -> Placement:
        """A small made-up model on one device, in memory of its own, with the real one's number formats."""
        assert self._first
        deployment = replace(
            self._first, shape=TINY_SHAPE, shards=split(TINY_SHAPE, 1), dummy_weights=True, enforce_eager=True,
            max_model_len=BLOCK_TOKENS, max_step_tokens=BLOCK_TOKENS, max_num_seqs=1, num_blocks=2, num_states=0,
        )  # fmt: skip
        return Placement(None, (slot,), deployment, lasting_memory=False, memory_share=0)

    def ranks_that_fit(self, sound: list[Device]) -> int:
        try:
            return len(self._largest_fit(sound)[0])
        except SetupError:
            return 0

    def name(self, slot: Device) -> str:
        return f"{self.kind}:{slot.device_id}"

    def _largest_fit(self, sound: list[Device]) -> tuple[list[Device], Deployment]:
        """At launch the group is as asked for, or refused. Later, a device with too little room is left out."""
        settings = self._context.settings
        least = settings.min_tensor_parallel_size
        if len(sound) < least:
            raise SetupError(f"{len(sound)} of the devices work, and --min-tensor-parallel-size is {least}")
        while True:
            slots = sound[: self._full_size]
            tightest = min(slots, key=lambda slot: self._reports[slot].free_bytes)
            sharing, shrunk = max(Counter(map(self._device_of, slots)).values()), len(slots) < self._full_size
            try:
                report = replace(self._reports[tightest], has_fp8=all(self._reports[slot].has_fp8 for slot in slots))
                return slots, deploy(settings, self._checkpoint, report, len(slots), sharing, shrunk=shrunk)
            except SetupError:
                if not self._first or len(sound) == least:
                    raise
                sound = [slot for slot in sound if slot != tightest]

    def _device_of(self, slot: Device) -> tuple[str, int]:
        return slot.host, 0 if self.kind == "cpu" else slot.device_id

    async def _calibrate(self, slots: list[Device], deployment: Deployment) -> KernelChoices:
        """At launch the first rank's card chooses the tiles. Every other card, and every later size, proves those."""
        if known := self._calibrated.get(cards := tuple(map(self._device_of, slots))):
            return known
        # Clients wait for a later size, so it tunes nothing, and does not try again a kernel that may hang.
        choices, ranks = next(iter(self._calibrated.values()), KernelChoices()), range(len(slots))
        if not choices.tiles:
            # What is fastest on one kind of card may not even fit on another.
            may_tune = not self._first and len({report.name for report in self._reports.values()}) == 1
            seconds = self._context.settings.kernel_tuning_seconds if may_tune else 0
            choices, ranks = (
                await self._prove(slots, replace(deployment, kernels=choices), ranks[:1], seconds),
                ranks[1:],
            )
        if not choices.replaces(ALL_KERNELS):
            choices = await self._prove(slots, replace(deployment, kernels=choices), ranks, 0)
        if not choices.replaces(ALL_KERNELS):
            self._calibrated[cards] = choices
        for fallback in choices.fallbacks:
            logger.warning("%s", fallback)
        return choices

    async def _prove(self, slots: list[Device], deployment: Deployment, ranks: range, seconds: float) -> KernelChoices:
        """What fails on any of these ranks' cards is replaced on all: by the kernel's first candidate, or its twin."""
        jobs = [Calibrate(deployment, r, slots[r].device_id, self._reports[slots[r]], seconds) for r in ranks]
        answers = await asyncio.gather(*(self._ask(slots[job.rank], job) for job in jobs))
        choices, tiles = deployment.kernels, dict(deployment.kernels.tiles)
        for rank, answer in zip(ranks, answers, strict=True):
            if isinstance(answer, str):
                answer = KernelChoices(fallbacks=(Fallback(ALL_KERNELS, "twin", f"the proof failed: {answer}"),))
            tiles |= {name: min(tile, tiles.get(name, tile)) for name, tile in answer.tiles}
            where = slots[rank]
            for fallback in answer.fallbacks:
                reason = f"on {self.name(where)} of {where.host}, {fallback.reason}"
                choices = choices.falling_back(replace(fallback, reason=reason))
        choices = replace(choices, tiles=tuple(sorted(tiles.items())))
        if set(deployment.kernels.tiles) <= set(choices.tiles):
            return choices
        return await self._prove(slots, replace(deployment, kernels=choices), range(len(slots)), 0)

    async def _survey(self, slot: Device) -> DeviceReport | str:
        return await self._ask(slot, Survey(self.kind, slot.device_id, self._context.faults_of(slot).device_lost))

    async def _ask(self, slot: Device, call: Call[R | str]) -> R | str:
        try:
            return await self._context.cluster.keeper(slot.host).call(call)
        except (HostLostError, OSError) as error:
            return str(error)
