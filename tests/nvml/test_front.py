"""What the front makes of its keepers' reports, in made-up time."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from msgspec import Raw, msgpack
from prometheus_client.parser import text_string_to_metric_families

from rankguard.rpc.keeper import HostLostError, KeeperCall
from rankguard.rpc.nvml import GpuReport, Sample
from rankguard.scheduler.scheduler import Totals
from rankguard.supervisor.cluster import Device
from rankguard.supervisor.telemetry import gpus
from rankguard.supervisor.telemetry.metrics import Metrics
from rankguard.supervisor.telemetry.status import Incident, Status, Xid

HEALTHY = {"name": "card", "uuid": "GPU-a", "temperature_celsius": 40, "sm_clock_mhz": 1980, "throttle_reasons": []}
HEALTHY |= {"ecc_corrected": 0, "ecc_uncorrected": 0}


def report(*xids, **sample):
    return GpuReport(Sample(**HEALTHY | sample), 0, len(xids), [(0.25, code) for code in xids])


class Host:
    """A cluster of one host, whose keeper gives the answers that a test hands it, encoded as over the network."""

    def __init__(self, device_ids):
        self.devices = [Device(index, "host", device_id) for index, device_id in enumerate(device_ids)]
        self.gpus, self.now, self.events, self.amendments = gpus.Gpus(), 1000.0, [], []
        self._answers = asyncio.Queue()

    def keeper(self, host):
        return self

    async def call(self, call):
        answer = await self._answers.get()
        self._answers.task_done()
        if isinstance(answer, Exception):
            raise answer
        return msgpack.decode(msgpack.encode(call), type=KeeperCall).decode_result(Raw(msgpack.encode(answer)))

    async def answer(self, answer, after=1):
        self.now += after
        self._answers.put_nowait(answer)
        await asyncio.wait_for(self._answers.join(), 60)

    def record(self, rank, time):
        incident = Incident(id=1, time=time, epoch=1, cause="exited", rank=rank, detail="", stack="", detect_seconds=0)
        ranks = [SimpleNamespace(gpu=None) for _ in self.devices]
        return incident, ranks, self.gpus.add_evidence(incident, ranks, self.devices, self.amendments.append)

    def metrics(self):
        cards = {(device.host, str(device.device_id)): gpu for device, gpu in self.gpus.all().items()}
        fields = {"state": "recovering", "standby": "off", "incidents": [], "full_tensor_parallel_size": 1}
        text = Metrics("model", 1).text(Status(**fields, time=0, generation_tokens=0), Totals(), 0, cards).decode()
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return {
            (name.removeprefix("rankguard_gpu_"), *filter(None, map(labels.get, ("kind", "reason")))): value
            for name, labels, value, *_ in samples
            if name.startswith("rankguard_gpu_")
        }


@pytest.fixture
def watched(monkeypatch):
    @asynccontextmanager
    async def watched(*device_ids):
        host = Host(device_ids)
        monkeypatch.setattr(gpus, "time", SimpleNamespace(time=lambda: host.now))
        monkeypatch.setattr(gpus, "POLL_SECONDS", 0)
        with host.gpus.watching(host, lambda d: f"cuda:{d.device_id}", lambda _, text, __: host.events.append(text)):
            yield host

    return watched


def test_new_errors_get_events_but_old_and_repeated_ones_do_not(watched):
    async def scenario():
        async with watched(3, 3) as host:
            await host.answer({3: report(ecc_uncorrected=5)})
            await host.answer({3: report(ecc_uncorrected=None, ecc_corrected=9, throttle_reasons=["thermal"])})
            await host.answer({3: report(48, 48, ecc_uncorrected=7)})
            await host.answer({3: report(48, 63, ecc_uncorrected=8)})
            await host.answer({3: report(ecc_uncorrected=0)}, after=61)
            await host.answer({3: report(48, ecc_uncorrected=1)})
            assert [host.gpus.status(device).xid_count for device in host.devices] == [5, 5]
            return host.events

    errors = "Xid 48 and 2 new uncorrected ECC errors", "Xid 63", "Xid 48 and 1 new uncorrected ECC error"
    assert asyncio.run(scenario()) == [f"NVML reports {words} on cuda:3 of host" for words in errors]


def test_an_incident_has_the_sensors_of_its_verdict_and_the_errors_around_it(watched):
    async def scenario():
        async with watched(0, 1) as host:
            await host.answer({0: report(13), 1: report()})
            hot = report(throttle_reasons=["thermal"], temperature_celsius=95)
            await host.answer({0: report(74, throttle_reasons=["power_cap"]), 1: hot}, after=40)
            verdict = host.now + 0.5
            await host.answer({0: report(), 1: report()}, after=20)  # The fence is slow, and the card cools meanwhile.
            incident, ranks, findings = host.record(1, verdict)
            assert findings == "NVML reports Xid 74 on rank 0, throttling (thermal) on rank 1"
            await host.answer({0: report(), 1: report(79)}, after=2)
            await host.answer({0: report(), 1: report(45)}, after=gpus.LATE_SECONDS)
            assert host.amendments == ["NVML reports Xid 74 on rank 0, Xid 79 and throttling (thermal) on rank 1"]
            assert (incident.gpu.temperature_celsius, incident.gpu.age_seconds) == (95, 0.5)
            assert incident.gpu.xids == [Xid(host.now - gpus.LATE_SECONDS - 0.25, 79)]
            assert ranks[1].gpu == incident.gpu and ranks[0].gpu.throttle_reasons == ["power_cap"]
            assert host.record(None, host.now)[0].gpu is None

    asyncio.run(scenario())


def test_a_lost_hosts_card_grows_stale_and_goes_when_the_host_is_replaced(watched):
    async def scenario():
        async with watched(0) as host:
            await host.answer({0: report(79, throttle_reasons=["thermal"], ecc_corrected=4, ecc_uncorrected=None)})
            counters = {("ecc_errors_total", "corrected"): 4, ("xid_events_total",): 1}
            sensors = {("temperature_celsius",): 40, ("sm_clock_mhz",): 1980}
            sensors |= {("throttled", "thermal"): 1, ("throttled", "power_cap"): 0}
            assert host.metrics().items() > (counters | sensors).items()
            await host.answer(HostLostError(), after=6)
            assert host.gpus.status(host.devices[0]).stale
            assert host.metrics() == counters | {("reading_age_seconds",): 6}
            assert host.record(0, host.now)[2] == "NVML reports Xid 79 on rank 0"
            await host.answer(None)
            assert host.gpus.status(host.devices[0]) is None
            await host.answer({0: report(uuid="GPU-b", ecc_uncorrected=3)})
            assert host.metrics()["xid_events_total",] == 0 and len(host.events) == 1

    asyncio.run(scenario())


def test_a_host_with_no_card_is_asked_once(watched):
    async def scenario():
        async with watched(0) as host:
            await host.answer(None)
            incident, ranks, findings = host.record(0, host.now)
            assert (incident.gpu, ranks[0].gpu, findings, host.metrics()) == (None, None, "", {})
            assert len(asyncio.all_tasks()) == 1

    asyncio.run(scenario())
