import asyncio
from types import SimpleNamespace

import pytest

from rankguard.rpc.messages import LastingFaults
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.deployment import DeviceReport
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.clock import RunClock
from rankguard.supervisor.cluster import Slot
from rankguard.supervisor.group import Context
from rankguard.supervisor.placer import Placer

ROOMY, FULL = 40 * 2**30, 2**20


def placer_of_cards(model, *free_bytes):
    async def survey(job):
        return DeviceReport(kind="cuda", name="card", total_bytes=ROOMY, free_bytes=free_bytes[job.device_id])

    slots = [Slot(index, "host", index) for index in range(len(free_bytes))]
    cluster = SimpleNamespace(slots=slots, keeper=lambda _: SimpleNamespace(call=survey))
    settings = Settings(model=str(model), tensor_parallel_size=2)
    context = Context(settings, cluster, None, RunClock(), lambda _: LastingFaults(), lambda: False)
    placer = Placer(context, open_checkpoint(settings, weights=False))
    asyncio.run(placer.survey())
    return placer, slots


@pytest.mark.parametrize(
    ("spares", "expected"), [((ROOMY,), [1, 2]), ((FULL, ROOMY), [1, 3]), ((FULL,), [1]), ((), [1])]
)
def test_a_spare_with_room_stands_in_before_the_group_shrinks(tiny_model, spares, expected):
    placer, slots = placer_of_cards(tiny_model, ROOMY, ROOMY, *spares)
    placer.place_at_launch()
    assert [slot.device_id for slot in placer.place(slots[1:]).slots] == expected


def test_at_launch_a_card_without_room_is_refused(tiny_model):
    with pytest.raises(SetupError, match="does not fit"):
        placer_of_cards(tiny_model, ROOMY, FULL)[0].place_at_launch()
