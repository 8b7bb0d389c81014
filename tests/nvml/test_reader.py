"""The keeper's NVML process, with NVIDIA's real binding over the stand-in library."""

import asyncio
import signal
from contextlib import asynccontextmanager
from os import getpid

import psutil
import pytest
import uvloop

from rankguard.rpc.keeper import STOP_SIGNALS
from rankguard.rpc.nvml import KEPT_XIDS, Sample
from rankguard.spec.deployment import DeviceReport
from rankguard.spec.memory.host import host_report
from rankguard.supervisor.keeper import nvml
from rankguard.supervisor.keeper.nvml import NvmlReader

pytestmark = pytest.mark.slow  # The stand-in needs gcc.

IDLE, POWER_CAP, HW_SLOWDOWN, HW_THERMAL, POWER_BRAKE = 0x1, 0x4, 0x8, 0x40, 0x80
DRIVER_NOT_LOADED, FUNCTION_NOT_FOUND, GPU_IS_LOST = "error 9", "error 13", "error 15"


def surveyed(uuid):
    return DeviceReport(kind="cuda", name="card", total_bytes=1, free_bytes=1, uuid=uuid)


def processes():
    return [
        each for each in psutil.process_iter(["name", "ppid"]) if each.info == {"name": "rg-nvml", "ppid": getpid()}
    ]


async def until(predicate):
    async with asyncio.timeout(60):
        while not (value := predicate()):
            await asyncio.sleep(0.01)
    return value


async def reports_when(reader, predicate):
    return await until(lambda: predicate(reports := reader.reports()) and reports)


async def xids_until(reader, device_id, last_code):
    """Every code reported for the card, up to that one."""
    codes = []
    await until(lambda: codes.extend(code for _, code in reader.reports()[device_id].new_xids) or last_code in codes)
    return codes


@asynccontextmanager
async def reading(*uuids):
    reader = NvmlReader()
    for device_id, uuid in enumerate(uuids):
        reader.watch(device_id, surveyed(uuid))
    try:
        yield reader
    finally:
        await reader.close()
    assert not processes()


def test_cards_are_found_by_uuid_and_read_as_far_as_each_supports(cards):
    cards.add("GPU-a", temperature=91, clock=345, reasons=HW_SLOWDOWN | HW_THERMAL, corrected=2**33, uncorrected=1)
    cards.add("GPU-consumer", reasons=IDLE, corrected=None, uncorrected=None, xids=None)
    old_driver = {"temperature": FUNCTION_NOT_FOUND, "reasons": FUNCTION_NOT_FOUND}
    cards.add("GPU-old", **old_driver, old_temperature=55, old_reasons=POWER_CAP | POWER_BRAKE)
    cards.set("MIG-slice", parent="GPU-a", instance=3)

    async def scenario():
        async with reading("old", "consumer", "a", "unknown") as reader:
            await reports_when(reader, lambda reports: len(reports) == 3)
            reader.watch(4, surveyed("slice"))
            reports = await reports_when(reader, lambda reports: 4 in reports)
            cards.raise_xids("GPU-a", 31, instance=2)
            cards.raise_xids("GPU-a", 43, instance=3)
            cards.raise_xids("GPU-a", 79)
            assert await xids_until(reader, 4, 79) == [43, 79]
            assert len(processes()) == 1
            return {device_id: report.sample for device_id, report in reports.items()}

    samples = uvloop.run(scenario())
    assert samples.keys() == {0, 1, 2, 4}
    assert (samples[0].temperature_celsius, samples[0].throttle_reasons) == (55, ["power_cap", "power_brake"])
    assert (samples[1].throttle_reasons, samples[1].ecc_corrected, samples[1].ecc_uncorrected) == ([], None, None)
    assert samples[2] == Sample(
        name="Stand-in card", uuid="GPU-a", temperature_celsius=91, sm_clock_mhz=345,
        throttle_reasons=["thermal", "hardware_slowdown"], ecc_corrected=2**33, ecc_uncorrected=1,
    )  # fmt: skip
    assert (samples[4].uuid, samples[4].temperature_celsius) == ("MIG-slice", 91)


def test_a_hung_or_lost_card_grows_old_but_its_xids_and_other_cards_still_come(cards):
    for name in ("hung", "lost", "sound"):
        cards.add(f"GPU-{name}")

    async def scenario():
        async with reading("hung", "lost", "sound") as reader:
            await reports_when(reader, lambda reports: len(reports) == 3)
            cards.set("GPU-hung", clock="hang")
            cards.set("GPU-lost", temperature=GPU_IS_LOST)
            cards.set("GPU-sound", temperature=41)
            reports = await reports_when(reader, lambda reports: min(reports[i].age_seconds for i in (0, 1)) > 1.3)
            assert reports[1].sample.temperature_celsius == 40
            await reports_when(reader, lambda reports: reports[2].sample.temperature_celsius == 41)
            cards.raise_xids("GPU-hung", 119)
            assert await xids_until(reader, 0, 119) == [119]

    uvloop.run(scenario())


def test_a_storm_of_xids_is_counted_in_full_and_kept_in_part(cards):
    cards.add("GPU-a")

    async def scenario():
        async with reading("a") as reader:
            await until(reader.reports)
            cards.raise_xids("GPU-a", *[13] * 999, 43)
            reports = []
            await until(lambda: reports.append(reader.reports()[0]) or 43 in dict(reports[-1].new_xids).values())
            assert sum(report.new_xid_count for report in reports) == 1000
            assert max(len(report.new_xids) for report in reports) == KEPT_XIDS

    uvloop.run(scenario())


def test_the_process_survives_stop_signals_and_is_restarted_after_a_kill(cards, monkeypatch, caplog):
    monkeypatch.setattr(nvml, "RESTART_SECONDS", 0.01)
    cards.add("GPU-a")

    async def scenario():
        async with reading("a") as reader:
            await until(reader.reports)
            (first,) = processes()
            for number in STOP_SIGNALS:
                first.send_signal(number)
            cards.raise_xids("GPU-a", 48)
            await xids_until(reader, 0, 48)
            assert processes() == [first] and not caplog.messages
            first.send_signal(signal.SIGKILL)
            cards.set("GPU-a", temperature=70)
            await reports_when(reader, lambda reports: reports[0].sample.temperature_celsius == 70)
            assert not first.is_running()

    uvloop.run(scenario())
    assert caplog.messages == ["NVML cannot be read, and will be tried again: its process ended"]


def test_a_library_that_cannot_start_is_named_and_tried_again(cards, monkeypatch, caplog):
    monkeypatch.setattr(nvml, "RESTART_SECONDS", 0.01)
    cards.add("GPU-a")
    cards.set(".", init=DRIVER_NOT_LOADED)

    async def scenario():
        async with reading("a") as reader:
            await until(lambda: caplog.messages)
            assert reader.reports() == {}
            cards.set(".", init=0)
            await until(reader.reports)

    uvloop.run(scenario())
    assert caplog.messages == ["NVML cannot be read, and will be tried again: Driver Not Loaded"]


@pytest.mark.parametrize("missing", ["libnvidia-ml.so.1", "pynvml.py"])
def test_with_no_library_or_no_binding_there_is_no_process_and_no_noise(missing, tmp_path, monkeypatch, caplog, capfd):
    """A file that cannot be loaded comes first in each search path, in case this host has the real one."""
    (tmp_path / missing).write_text("raise ImportError")
    for variable in ("LD_LIBRARY_PATH", "PYTHONPATH"):
        monkeypatch.setenv(variable, str(tmp_path), prepend=":")

    async def scenario():
        async with reading("a") as reader:
            await until(lambda: reader.reports() is None)
            assert not processes()

    uvloop.run(scenario())
    assert not caplog.messages and capfd.readouterr() == ("", "")


def test_nothing_is_started_for_a_cpu_or_for_a_card_that_failed_its_survey():
    async def scenario():
        reader = NvmlReader()
        reader.watch(0, host_report())
        reader.watch(1, "the device is gone")
        assert reader.reports() is None and len(asyncio.all_tasks()) == 1

    uvloop.run(scenario())
