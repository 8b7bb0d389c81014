"""Ranks are threads here, each with its own mapping. That they meet at all shows that waiting releases the GIL."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import psutil
import pytest
import torch

from rankguard.kernels.cpu.backend import CpuBackend
from rankguard.kernels.cpu.collectives import SharedMemoryCollectives
from rankguard.kernels.cpu.packing import CpuPacking
from rankguard.kernels.ops import FIRST_BAD_TICK, PROGRESS_FIELDS, TICKS, WAITED_NS
from rankguard.runtime.cpu.device import CpuDevice
from rankguard.spec.memory.memfd import memfd_create
from tests.kernels.harness import STEPS, make_batch, make_deployment, nan_cache, random_decoder, shuffled_block_tables
from tests.support.server import wait_until


def make_group(ranks, crowded=True):
    deployment, progress = make_deployment(ranks=ranks), np.zeros((ranks, PROGRESS_FIELDS), np.int64)
    descriptor = memfd_create("rendezvous")
    group = [SharedMemoryCollectives(deployment, rank, descriptor, progress[rank], crowded) for rank in range(ranks)]
    os.close(descriptor)
    return deployment, group, progress


def on_each(group, work):
    with ThreadPoolExecutor(len(group)) as pool:
        return list(pool.map(work, range(len(group)), group))


@pytest.mark.parametrize(("ranks", "crowded"), [(1, False), (2, False), (2, True), (3, False), (8, True)])
def test_every_rank_gets_the_sum_in_rank_order(ranks, crowded):
    deployment, group, progress = make_group(ranks, crowded)
    random = np.random.default_rng(0)
    sizes = [deployment.max_step_tokens, *random.integers(1, 30, 300)]
    rounds = [random.standard_normal((ranks, rows, deployment.shape.hidden), np.float32) for rows in sizes]
    for sums in on_each(group, lambda rank, own: [own.all_reduce(torch.tensor(parts[rank])) for parts in rounds]):
        assert all(np.array_equal(total, sum(parts)) for total, parts in zip(sums, rounds, strict=True))
    assert (progress[:, TICKS] == 2 * len(rounds)).all()


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("rows", [0, 1, 64])
def test_logits_are_gathered_by_column(ranks, rows):
    deployment, group, progress = make_group(ranks)
    whole = np.random.default_rng(0).standard_normal((rows, deployment.shape.vocab), np.float32)
    parts = [whole[:, shard.vocab.start : shard.vocab.stop].copy() for shard in deployment.shards]
    for gathered in on_each(group, lambda rank, own: own.gather_logits(torch.tensor(parts[rank]))):
        np.testing.assert_array_equal(gathered, whole)
    assert (progress[:, TICKS] == 2).all()


def test_only_the_source_of_a_nan_has_the_first_bad_tick():
    def work(rank, own):
        values = own.all_reduce(torch.ones(3, 96))
        values[2, 0] = np.nan if rank == 1 else 1
        own.all_reduce(own.all_reduce(values))
        return [
            int(CpuDevice.step_counters(SimpleNamespace(progress=progress[rank]))[FIRST_BAD_TICK]) for _ in range(2)
        ]

    _, group, progress = make_group(2)
    assert on_each(group, work) == [[5, 0], [3, 0]]


@pytest.mark.parametrize("crowded", [False, True])
def test_a_rank_sleeps_inside_the_collective_until_its_peer_comes(crowded):
    _, (early, late), progress = make_group(2, crowded)
    waiter = threading.Thread(target=early.all_reduce, args=[torch.ones(1, 96)], daemon=True)
    waiter.start()
    wait_until(lambda: progress[0, TICKS] and psutil.Process(waiter.native_id).status() == psutil.STATUS_SLEEPING)
    assert progress[:, TICKS].tolist() == [1, 0]
    assert (late.all_reduce(torch.ones(1, 96)) == 2).all()
    waiter.join()
    assert progress[:, TICKS].tolist() == [2, 2]
    assert progress[0, WAITED_NS] > 0


def test_ranks_that_are_out_of_step_still_return():
    def work(rank, own):
        if rank == 0:
            return own.all_reduce(torch.ones(128, 96)).shape
        return own.gather_logits(torch.ones(1, deployment.shards[1].vocab.size)).shape

    deployment, group, _ = make_group(2)
    assert on_each(group, work) == [(128, 96), (1, deployment.shape.vocab)]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_pass_that_stops_at_each_collective_has_the_same_bits_and_ticks(ranks):
    def work(rank, own):
        decoder, tables = random_decoder(deployment, rank, CpuPacking("float32")), shuffled_block_tables(deployment)
        cut, whole = (CpuBackend(deployment, rank, decoder, nan_cache(deployment, rank), 2) for _ in range(2))
        batches, spy = [make_batch(deployment, segments, tables) for segments in STEPS], Mock(wraps=own)
        expected = [cut.forward(batch, spy).tolist() for batch in batches]
        assert len(spy.method_calls) == len(STEPS) * (2 * deployment.shape.layers + 2)
        with patch.object(own, "all_reduce", side_effect=AssertionError("the pass came back to Python")):
            return [whole.forward(batch, own).tolist() for batch in batches] == expected

    deployment, group, progress = make_group(ranks)
    assert all(on_each(group, work))
    assert (progress[:, TICKS] == 2 * 2 * len(STEPS) * (2 * deployment.shape.layers + 2)).all()
