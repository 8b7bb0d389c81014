"""Carries out `POST /chaos`. The supervisor is told nothing, so each fault must be found from its evidence."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from rankguard.rpc.keeper import HostLostError, SignalRank
from rankguard.rpc.messages import Action, Inject, LastingFaults
from rankguard.scheduler.request import RequestError
from rankguard.spec.errors import SetupError
from rankguard.supervisor.cluster import Cluster, Device
from rankguard.supervisor.group import Group
from rankguard.supervisor.interface import Fault


class Chaos:
    """Lasting faults belong to a device, as real ones do, so they strike every rank that is started on that device."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._oom: dict[Device, int] = {}
        self._poison: dict[int, Device] = {}
        self._lost: set[Device] = set()
        self._bad: set[Device] = set()
        self._slow: dict[Device, float] = {}
        self._wrong: set[Device] = set()
        self._slow_ends: dict[int, asyncio.TimerHandle] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def faults_of(self, device: Device, group: Sequence[Device]) -> LastingFaults:
        return LastingFaults(
            oom_above_tokens=self._oom.get(device),
            poison_token_ids=frozenset(token for token, victim in self._poison.items() if victim == device),
            device_lost=device in self._lost,
            bad_device=device in self._bad,
            slow_factor=self._slow.get(device, 1.0),
            wrong_arithmetic=device in self._wrong,
            strikes_group=any(each in self._slow or each in self._wrong for each in group),
        )

    def inject(self, fault: Fault, active: Group | None, groups: list[Group], newest_block: int | None) -> None:
        if fault.fault in ("clear", "device_back"):
            self._lift(fault)
            self._tell(groups, "clear" if fault.fault == "clear" else None)
            return
        if not active:
            raise RequestError(409, "no group is serving just now", retry=True)
        device = _device_of(active.placement.devices, fault.rank)
        match fault.fault:
            case "kill" | "freeze":
                self._signal(active, fault.rank, signal.SIGKILL if fault.fault == "kill" else signal.SIGSTOP)
            case "oom":
                self._oom[device] = _required(fault.above_tokens, "above_tokens")
                self._tell(groups)
            case "poison":
                self._poison[_required(fault.token_id, "token_id")] = device
                self._tell(groups)
            case "bad_device":
                self._bad.add(device)
                self._tell(groups)
            case "slow_device":
                self._slow[device] = fault.factor
                self._tell(groups)
            case "wrong_arithmetic":
                self._wrong.add(device)
                self._tell(groups)
            case "cache_flip":
                if newest_block is None:
                    raise RequestError(409, "the prefix cache holds no block", retry=True)
                self._send(active, "cache_flip", fault.rank, block=newest_block)
            case "device_lost":
                self._lost.add(device)
                self._tell([group for group in groups if group is not active])
                self._signal(active, fault.rank, signal.SIGKILL)
            case "host_lost":
                try:
                    self._cluster.cut_off(device.host, lost=True)
                except SetupError as error:
                    raise RequestError(400, str(error), retry=False) from None
            case "slow":
                self._send(active, "slow", fault.rank, fault.factor)
                if earlier := self._slow_ends.get(fault.rank):
                    earlier.cancel()
                later = asyncio.get_running_loop().call_later
                self._slow_ends[fault.rank] = later(fault.seconds, self._send, active, "end_slow", fault.rank)
            case "hang" | "skip_collective" | "error" | "nan" | "bit_flip" as once:
                self._send(active, once, fault.rank)

    def _lift(self, fault: Fault) -> None:
        devices = self._cluster.devices if fault.fault == "clear" else [_device_of(self._cluster.devices, fault.rank)]
        self._lost.difference_update(devices)
        self._bad.difference_update(devices)
        self._wrong.difference_update(devices)
        self._slow = {device: factor for device, factor in self._slow.items() if device not in devices}
        for host in {device.host for device in devices}:
            self._cluster.cut_off(host, lost=False)
        if fault.fault == "clear":
            self._oom.clear()
            self._poison.clear()

    def _tell(self, groups: list[Group], action: Action | None = None) -> None:
        for group in groups:
            if group.is_ready:
                self._send(group, action)
            else:
                group.when_ready.append(partial(self._send, group, action))  # The ranks may not have connected yet.

    def _send(self, group: Group, action: Action | None, victim: int = 0, factor: float = 1.0, block: int = 0) -> None:
        devices = group.placement.devices
        for rank, device in enumerate(devices):
            group.send(Inject(group.epoch, self.faults_of(device, devices), action, victim, factor, block), rank)

    def _signal(self, group: Group, rank: int, number: int) -> None:
        async def send() -> None:
            with suppress(HostLostError):
                await self._cluster.keeper(group.placement.devices[rank].host).call(
                    SignalRank(group.epoch, rank, number)
                )

        self._tasks.add(task := asyncio.create_task(send()))
        task.add_done_callback(self._tasks.discard)


def _device_of(devices: Sequence[Device], rank: int) -> Device:
    if rank >= len(devices):
        raise RequestError(400, f"rank must be below {len(devices)}", retry=False)
    return devices[rank]


def _required(value: int | None, name: str) -> int:
    if value is None:
        raise RequestError(400, f"this fault needs the field {name}", retry=False)
    return value
