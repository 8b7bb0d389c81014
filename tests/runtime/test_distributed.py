"""Gloo's collectives between real processes, judged by the doctor's own check, and the CPU's recording over them."""

import os
import socket
from functools import partial

import pytest
import torch.distributed

from rankguard.kernels.ops import FIRST_BAD_TICK, TICKS
from rankguard.kernels.reference_backend import ReferenceBackend, ReferencePacking
from rankguard.runtime.cpu.device import CpuDevice
from rankguard.runtime.device import CommunicatorError
from rankguard.runtime.self_check import (
    STEPS,
    make_batch,
    make_deployment,
    nan_cache,
    random_decoder,
    shuffled_block_tables,
    standalone_launch,
)
from rankguard.tools.doctor.checks import REDUCED_WIDTH, check_collectives
from tests.kernels.cuda.workers import start_workers


@pytest.mark.slow
def test_uneven_ranks_agree_count_and_notice_a_lost_peer():
    with socket.create_server(("127.0.0.1", 0)) as listener, start_workers(2) as workers:
        ranks = [workers.submit(_rank, rank, listener, listener.getsockname()) for rank in range(2)]
        assert [rank.result() for rank in ranks] == [0, 1]


def _rank(rank, listener, address):
    launch = standalone_launch(make_deployment(ranks=2, hidden=REDUCED_WIDTH), rank, (0, 1), address)
    device = CpuDevice(launch, os.dup(listener.fileno()))
    listener.close()
    collectives = device.connect()
    assert [finding.passed for finding in check_collectives(launch, device, collectives)] == [True]
    assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"

    deployment, logits = launch.deployment, []
    batch = make_batch(deployment, STEPS[0], shuffled_block_tables(deployment))
    reference = partial(ReferenceBackend, deployment, rank)
    for packing, make_backend in ((device.packing, device.backend), (ReferencePacking("float32"), reference)):
        backend = make_backend(random_decoder(deployment, rank, packing), nan_cache(deployment, rank))
        logits.append(backend.forward(batch, collectives).clone())
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)

    ticks = int(device.step_counters()[TICKS])
    assert collectives.all_reduce(torch.full((2, 8), torch.nan if rank else 0.0)).isnan().all()
    counters = device.step_counters()
    assert (counters[TICKS], counters[FIRST_BAD_TICK]) == (ticks + 2, ticks + 1 if rank else 0)
    assert not device.step_counters()[FIRST_BAD_TICK]

    if rank:
        torch.distributed.destroy_process_group()
    else:
        with pytest.raises(CommunicatorError):
            collectives.all_reduce(torch.zeros(2, 8))
        assert device.progress[TICKS] == ticks + 3
    return rank
