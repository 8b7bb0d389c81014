import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from rankguard.rpc.keeper import Calibrate
from rankguard.rpc.messages import LastingFaults
from rankguard.spec.checkpoint.reader import open_checkpoint
from rankguard.spec.deployment import DeviceReport
from rankguard.spec.errors import SetupError
from rankguard.spec.kernel_choices import ALL_KERNELS, DECODE_GRAPHS, MIXED_GRAPHS, Fallback, KernelChoices
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.clock import RunClock
from rankguard.supervisor.cluster import Device
from rankguard.supervisor.group import Context
from rankguard.supervisor.placer import Placer

ROOMY, FULL = 40 * 2**30, 2**20


def placer_of_cards(model, *free_bytes, names="AAAA", calibrate=lambda job: job.deployment.kernels):
    async def answer(job):
        if isinstance(job, Calibrate):
            return calibrate(job)
        card = job.device_id
        return DeviceReport(kind="cuda", name=names[card], total_bytes=ROOMY, free_bytes=free_bytes[card])

    devices = [Device(index, "host", index) for index in range(len(free_bytes))]
    cluster = SimpleNamespace(devices=devices, keeper=lambda _: SimpleNamespace(call=answer))
    settings = Settings(model=str(model), tensor_parallel_size=2)
    context = Context(settings, cluster, None, RunClock(), None, lambda *_: LastingFaults(), lambda: False)
    placer = Placer(context, open_checkpoint(settings, weights=False))
    asyncio.run(placer.survey())
    return placer, devices


@pytest.mark.parametrize(
    ("spares", "expected"), [((ROOMY,), [2, 1]), ((FULL, ROOMY), [3, 1]), ((FULL,), [1]), ((), [1])]
)
def test_a_spare_with_room_stands_in_before_the_group_shrinks(tiny_model, spares, expected):
    placer, devices = placer_of_cards(tiny_model, ROOMY, ROOMY, *spares)
    asyncio.run(placer.place_at_launch())
    assert [device.device_id for device in asyncio.run(placer.place(devices[1:])).devices] == expected


def test_at_launch_a_card_without_room_is_refused(tiny_model):
    with pytest.raises(SetupError, match="does not fit"):
        asyncio.run(placer_of_cards(tiny_model, ROOMY, FULL)[0].place_at_launch())


@pytest.mark.parametrize(("names", "tuning_seconds"), [("AAA", 60), ("AAB", 0)])
def test_one_card_chooses_the_tiles_and_every_rank_proves_them(tiny_model, names, tuning_seconds):
    jobs, tiles = [], (("sampler", 2),)

    def calibrate(job):
        jobs.append((job.device_id, job.rank, job.deployment.kernels.tiles, job.tuning_seconds))
        choices = replace(job.deployment.kernels, tiles=tiles)
        return choices.falling_back(Fallback("activation", "twin", "it is wrong")) if job.device_id == 1 else choices

    placer, devices = placer_of_cards(tiny_model, ROOMY, ROOMY, ROOMY, names=names, calibrate=calibrate)
    first = asyncio.run(placer.place_at_launch()).deployment.kernels
    assert (first.tiles, first.fallbacks) == (
        tiles,
        (Fallback("activation", "twin", "on cuda:1 of host, it is wrong"),),
    )
    later = asyncio.run(placer.place([devices[0], devices[2]])).deployment.kernels
    assert later == first == asyncio.run(placer.place(devices)).deployment.kernels
    assert jobs == [(0, 0, (), tuning_seconds), (1, 1, tiles, 0), (2, 1, tiles, 0)]


def test_a_choice_that_fails_on_one_card_gives_way_to_the_first_candidate_on_all(tiny_model):
    jobs, tuned, first = [], (("norm", 1), ("sampler", 2)), (("norm", 1), ("sampler", 0))

    def calibrate(job):
        jobs.append((job.rank, job.deployment.kernels.tiles))
        return replace(job.deployment.kernels, tiles=first if job.rank else job.deployment.kernels.tiles or tuned)

    kernels = asyncio.run(
        placer_of_cards(tiny_model, ROOMY, ROOMY, calibrate=calibrate)[0].place_at_launch()
    ).deployment.kernels
    assert (kernels.tiles, kernels.fallbacks) == (first, ())
    assert jobs == [(0, ()), (1, tuned), (0, first), (1, first)]


def test_kernels_that_could_not_be_proven_are_not_used(tiny_model):
    answers = ["no answer", KernelChoices(), KernelChoices()]
    placer, devices = placer_of_cards(tiny_model, ROOMY, ROOMY, calibrate=lambda job: answers.pop(0))
    fallbacks = asyncio.run(placer.place_at_launch()).deployment.kernels.fallbacks
    assert [fallback.part for fallback in fallbacks] == [ALL_KERNELS, DECODE_GRAPHS, MIXED_GRAPHS]
    assert not asyncio.run(placer.place(devices)).deployment.kernels.fallbacks and not answers
