"""A real keeper finds a card in NVML by the UUID that a CUDA build of torch gives its survey."""

import asyncio
import os

import pytest

from rankguard.rpc.keeper import Close, ReadGpus, Survey
from rankguard.supervisor.keeper.local import LocalKeeper
from tests.nvml import stand_in

pytestmark = pytest.mark.gpu

SECOND_CARD = "GPU-00000000-0000-0000-0000-000000000002"


def test_a_surveyed_card_is_read(environment, tmp_path, monkeypatch):
    for name, value in (environment | {"FAKE_NVML": str(tmp_path / "cards")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in.build(tmp_path)), prepend=os.pathsep)
    stand_in.Cards(tmp_path / "cards").add(SECOND_CARD, temperature=61)

    async def scenario():
        keeper = LocalKeeper()
        try:
            assert (await keeper.call(Survey("cuda", 1, False))).kind == "cuda"
            async with asyncio.timeout(60):
                while not (reports := await keeper.call(ReadGpus())):
                    await asyncio.sleep(0.01)
            return reports
        finally:
            await keeper.call(Close())

    ((device_id, report),) = asyncio.run(scenario()).items()
    assert (device_id, report.sample.uuid, report.sample.temperature_celsius) == (1, SECOND_CARD, 61)
