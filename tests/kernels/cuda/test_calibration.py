"""Which tile or reference each kernel gets: the policy on a made-up clock, and the proof in the interpreter."""

import os
import signal
from unittest.mock import patch

import pytest
from msgspec.structs import replace

from rankguard.kernels.cuda import rowwise
from rankguard.kernels.cuda.catalog import CATALOG
from rankguard.rpc.keeper import Calibrate
from rankguard.runtime.cuda import calibration, prover
from rankguard.runtime.cuda.calibration import calibrate, choose_tiles
from rankguard.runtime.self_check import make_deployment
from rankguard.spec.deployment import DeviceReport
from tests.kernels.cuda.workers import start_workers

NORM, ACTIVATION = "add and norm", "activation"
CARD = DeviceReport(kind="cuda", name="card", total_bytes=1, free_bytes=1, driver="580")
JOB = Calibrate(make_deployment(device="cuda", ranks=2, layers=1, heads=4, kv_heads=2), 1, 0, CARD, 60)


def choose(answers, given=(), seconds=60):
    """Each try takes a second."""
    tries = []

    def try_tile(kernel, tile, *, timed):
        tries.append((kernel, tile, timed))
        return answers[kernel][tile]

    return *choose_tiles(answers, dict(given), try_tile, seconds, lambda: len(tries)), tries


@pytest.mark.parametrize(
    ("answers", "chosen"),
    [
        ([3, 1, 2], 1),
        ([3, 2, 1], 2),
        ([1, 0.99, 2], 0),
        ([3, "wrong", 4], 0),
        (["too large", 2, 1], 2),
        (["a", "b", 9], 2),
    ],
)
def test_the_fastest_tile_that_passes_is_chosen(answers, chosen):
    assert choose({NORM: answers})[:2] == ({NORM: chosen}, {})


def test_a_kernel_with_no_sound_tile_is_reported_with_its_first_problem():
    assert choose({NORM: ["wrong", "crashed", "crashed"], ACTIVATION: [1, 2, 3]})[:2] == (
        {ACTIVATION: 0},
        {NORM: "wrong"},
    )


def test_another_ranks_tile_is_only_proven_and_only_the_first_replaces_it():
    answers, given = {NORM: [1, 2, 3], ACTIVATION: [1, "wrong", 3]}, {NORM: 2, ACTIVATION: 1}
    tries = [(NORM, 2, False), (ACTIVATION, 1, False), (ACTIVATION, 0, False)]
    assert choose(answers, given) == ({NORM: 2, ACTIVATION: 0}, {}, tries)
    assert choose({NORM: ["crashed", 2, "wrong"]}, {NORM: 2})[:2] == ({}, {NORM: "wrong"})


@pytest.mark.parametrize(("seconds", "chosen"), [(0, (0, 0)), (1, (0, 0)), (2, (1, 0)), (4, (1, 1)), (5, (2, 1))])
def test_tuning_keeps_to_its_time_and_proving_does_not_count(seconds, chosen):
    tiles, _, tries = choose({NORM: [3, 2, 1], ACTIVATION: [3, 2, 1]}, seconds=seconds)
    assert (tiles[NORM], tiles[ACTIVATION]) == chosen and sum(timed for _, _, timed in tries) == seconds


def test_only_passes_are_remembered_and_only_for_the_same_card_driver_and_version(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def tried(job, broken=None):
        names = set()

        def try_tile(self, kernel, tile, *, timed):
            names.add(kernel)
            return "wrong" if kernel == broken else 1 / (1 + tile)

        with patch.object(prover.Prover, "try_tile", try_tile):
            return names, calibrate(job)

    everything, first = tried(JOB, broken=ACTIVATION)
    assert [fallback.part for fallback in first.fallbacks] == [ACTIVATION] and dict(first.tiles)[NORM] == 2
    names, second = tried(JOB)
    assert names == {ACTIVATION} and not second.fallbacks and set(first.tiles) < set(second.tiles)
    assert tried(replace(JOB, device_id=1, deployment=replace(JOB.deployment, max_model_len=99))) == (set(), second)
    for change in ({"name": "another card"}, {"driver": "590"}):
        assert tried(replace(JOB, card=replace(CARD, **change)))[0] == everything
    monkeypatch.setattr(calibration, "layout_version", lambda: "another release")
    assert tried(JOB)[0] == everything


@pytest.mark.slow
def test_kernels_that_are_wrong_raise_crash_or_hang_are_replaced_and_no_others(tmp_path):
    with start_workers(TRITON_INTERPRET="1", XDG_CACHE_HOME=str(tmp_path)) as worker:
        choices = worker.submit(_calibrate_with_broken_kernels, tmp_path / "killed").result()
    reasons = {fallback.part: fallback.reason for fallback in choices.fallbacks}
    assert reasons.pop(ACTIVATION).startswith("its result differs from its reference's by 0.01,")
    assert reasons == {
        NORM: "its result differs from its reference's altogether",
        "embedding": "RuntimeError: it does not compile",
        "rotate and store": f"the process that tried it ended with status {-signal.SIGTRAP}",
        "entering a collective": "it had not finished after 2 s",
    }
    assert (tmp_path / "killed").exists()
    assert set(dict(choices.tiles)) == {
        "cache checksums",
        "decode attention",
        "prefill attention",
        "sampler",
        "masking logits",
        "joining logits",
    }


def _calibrate_with_broken_kernels(killed):
    def fail(*arguments):
        raise ValueError("at 3:4:") from RuntimeError("it does not compile")

    def killed_once(*arguments):
        if not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rowwise.join_logits(*arguments)

    launches = {
        ACTIVATION: lambda *arguments: rowwise.activate(*arguments) * 1.01,
        NORM: lambda tile, ticks, *rest: rowwise.add_and_norm(tile, ticks._replace(pending=0), *rest),
        "embedding": fail,
        "rotate and store": lambda *arguments: os.kill(os.getpid(), signal.SIGTRAP),
        "entering a collective": lambda *arguments: signal.pause(),
        "joining logits": killed_once,
    }
    CATALOG.update({name: CATALOG[name]._replace(launch=launch) for name, launch in launches.items()})
    try_tile = prover.Prover.try_tile

    def impatient_with_the_hang(self, kernel, *arguments, **options):
        prover.SILENCE_SECONDS = 2 if kernel == "entering a collective" else 120
        return try_tile(self, kernel, *arguments, **options)

    with patch.object(prover.Prover, "try_tile", impatient_with_the_hang):
        return calibrate(JOB)
