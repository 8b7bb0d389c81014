"""Probes a device that is set aside: a survey, its host's links, and then the control in a group of its own."""

import asyncio
from collections.abc import Sequence

from rankguard.scheduler.scheduler import StepRule
from rankguard.supervisor import events as ev
from rankguard.supervisor.cluster import Device
from rankguard.supervisor.engine import Engine
from rankguard.supervisor.group import Context, Group
from rankguard.supervisor.placer import Placer
from rankguard.supervisor.telemetry.metrics import Metrics


class Probes:
    def __init__(self, context: Context, placer: Placer, groups: dict[int, Group]) -> None:
        """A probe's group is in `groups` while it runs, so that injected faults and the server's end reach it."""
        self._context, self._placer, self._groups = context, placer, groups

    async def run(self, probe: ev.Probe, healthy: Sequence[Device]) -> str | float:
        """Returns the device's problem, or else its time for a fixed piece of work."""
        device = probe.device
        problem = await self._placer.survey_again(device) or await self._find_cut(device, healthy)
        return problem or await self._run_control_alone(device, probe.epoch, probe.control)

    async def _find_cut(self, device: Device, healthy: Sequence[Device]) -> str | None:
        cuts = await self._context.links.find_cuts(each.host for each in (*healthy, device))
        others = [other for cut in cuts if device.host in cut for other in cut if other != device.host]
        return f"its host cannot reach {', '.join(others)}" if others else None

    async def _run_control_alone(self, device: Device, epoch: int, control: StepRule) -> str | float:
        """The model is a small made-up one."""
        outcome: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()

        def hear(event: ev.Event) -> None:
            if isinstance(event, ev.GroupReady):
                engine.attach(group)
            elif not outcome.done():
                engine.detach()
                outcome.set_result(event.verdict.detail if isinstance(event, ev.GroupFailed) else None)

        placement = self._placer.place_alone(device)
        engine = Engine(self._context, placement.deployment, Metrics("", 1), lambda: [control], hear)
        group = self._groups[epoch] = Group(epoch, placement, self._context, hear)
        problem = await outcome
        await group.fence()
        del self._groups[epoch]
        return problem or next(member.ready.product_seconds for member in group.members if member.ready)
