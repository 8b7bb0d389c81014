"""A real server over the stand-in library. Its ranks run on the CPU, whose survey is made to name a card."""

import os
import signal
from pathlib import Path

import msgspec
import pytest

from rankguard.supervisor.telemetry.incidents import IncidentFile
from tests.support.server import Server, is_alive, wait_until

NAMES_A_CARD = """
import sys

if "rankguard.runtime.process.zygote" in sys.orig_argv:
    from msgspec.structs import replace
    from rankguard.spec.memory import host

    report = host.host_report
    host.host_report = lambda: replace(report(), uuid="a")
"""
HW_THERMAL = 0x40


@pytest.mark.slow
def test_findings_reach_the_status_the_metrics_and_the_incident(cards, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NAMES_A_CARD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    cards.add("GPU-a", temperature=93, reasons=HW_THERMAL)
    with Server(tiny_model, "--device", "cpu", "--enable-chaos", "--incident-dir", tmp_path / "incidents") as server:
        server.wait_for_standby()
        (rank,) = server.wait_for_status(lambda status: status["ranks"][0]["gpu"])["ranks"]
        assert (rank["gpu"]["uuid"], rank["gpu"]["throttle_reasons"]) == ("GPU-a", ["thermal"])
        labels = {"host": rank["host"], "device": rank["device"]}
        assert server.metric("rankguard_gpu_temperature_celsius", **labels) == 93
        assert server.metric("rankguard_gpu_xid_events_total", **labels) == 0
        assert "libnvidia-ml" not in Path(f"/proc/{server.process.pid}/maps").read_text()

        cards.set("GPU-a", clock="hang")
        cards.raise_xids("GPU-a", 48)
        status = server.wait_for_status(lambda status: status["events"])
        assert [event["kind"] for event in status["events"]] == ["gpu_error"] and not status["incidents"]

        os.kill(rank["pid"], signal.SIGKILL)
        (incident,) = server.incidents_after(0)
        assert (incident["recovery"], incident["gpu"]["temperature_celsius"]) == ("standby", 93)
        cards.raise_xids("GPU-a", 79)

        def amended():
            files = (tmp_path / "incidents").glob("incident-*.json")
            files = [msgspec.json.decode(path.read_bytes(), type=IncidentFile) for path in files]
            return next((file for file in files if file.incident.gpu.xid_count == 2), None)

        file = wait_until(amended)
        assert [xid.code for xid in file.incident.gpu.xids] == [48, 79] and file.ranks[0].gpu == file.incident.gpu
        wait_until(lambda: "incident 1: NVML reports Xid 48, Xid 79 and throttling (thermal)" in server.log())
        assert " s; NVML reports Xid 48 and throttling (thermal) on rank 0" in server.log()

        server.chaos("device_lost", rank=0)
        (device,) = server.wait_for_status(lambda status: status["set_aside"])["set_aside"]
        assert device["gpu"]["xid_count"] == server.metric("rankguard_gpu_xid_events_total", **labels) == 2

        (reader,) = (process for process in server.family() if is_alive(process) and process.name() == "rg-nvml")
        reader.suspend()
        server.process.kill()
        wait_until(lambda: not is_alive(reader), 30)
