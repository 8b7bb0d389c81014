"""The proof of the small all-reduce between two real processes, with Gloo for NCCL and a stand-in for torch's."""

import os
import socket
from collections import Counter
from unittest.mock import patch

import pytest

from tests.kernels.cuda.workers import start_workers

pytestmark = pytest.mark.slow

# Made-up nanoseconds for 1, 2, 4 and 8 tokens.
TIMES = {"one_shot": {1: 5, 2: 9}, "two_shot": {1: 7, 2: 8, 4: 12, 8: 30}, "nccl": dict.fromkeys((1, 2, 4, 8), 20)}


@pytest.fixture(scope="module")
def connect():
    def on_both(flaw=None, choice=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ranks = [workers.submit(_rank, rank, listener, flaw, choice) for rank in range(2)]
            first, second = (rank.result(120) for rank in ranks)
        assert first == second
        return first

    with start_workers(2, TRITON_INTERPRET="1") as workers:
        yield on_both


def test_the_fastest_method_serves_each_size_and_a_standby_follows_without_timing(connect):
    choice, timed, served = connect()
    assert (choice.one_shot_tokens, choice.tokens, choice.has_failed) == (1, 4, False) and timed
    assert served == {1: ["one_shot"], 2: ["two_shot"], 3: ["two_shot"], 4: ["two_shot"], 5: []}
    assert connect(choice=choice) == (None, 0, served)


@pytest.mark.parametrize(
    ("flaw", "reason", "has_failed"),
    [
        ("wrong on one rank", "differ from NCCL's", True),
        ("stale", "differ from NCCL's", True),
        ("last bit", "differ between the ranks", True),
        ("slow on one rank", "and NCCL", False),
        ("missing", "needs real cards", False),
    ],
)
def test_a_flawed_candidate_serves_nothing(connect, flaw, reason, has_failed):
    choice, _, served = connect(flaw)
    assert (choice.tokens, choice.has_failed) == (0, has_failed) and reason in choice.reason
    assert not any(served.values())


def _rank(rank, listener, flaw, choice):
    """What it chose, how often it timed something, and the methods that then served each size."""
    import torch
    from msgspec.structs import replace
    from torch import distributed

    from rankguard.kernels.ops import TICKS
    from rankguard.runtime.cuda import all_reduce_proof, device, small_all_reduce
    from rankguard.runtime.self_check import make_deployment, standalone_launch
    from rankguard.spec.kernel_choices import KernelChoices

    calls, clock, earlier = [], Counter(), {}

    def add(name, partial):
        calls.append(name)
        clock["now"] += TIMES[name].get(len(partial), 0) * (10 if flaw == "slow on one rank" and rank else 1)
        real_all_reduce(partial)
        if flaw == "stale":
            partial.copy_(earlier.setdefault(len(partial), partial.clone()))
        elif flaw == "wrong on one rank" and rank:
            partial[-1, -1] += 1
        elif flaw == "last bit" and rank:
            partial.view(torch.int32)[0, 0] ^= 1

    class StandIn(small_all_reduce.SymmetricBuffer):
        def __init__(self, deployment, device, tokens):
            self.rows, self.has_two_shot = torch.empty(tokens, deployment.shape.hidden), True

        def one_shot(self, partial):
            add("one_shot", partial)

        def two_shot(self, partial):
            add("two_shot", partial)

    def nccl(partial):
        clock["now"] += TIMES["nccl"].get(len(partial), 0)
        real_all_reduce(partial)

    def now():
        clock["readings"] += 1
        return clock["now"]

    real_all_reduce = distributed.all_reduce
    deployment = make_deployment(device="cuda", ranks=2, max_step_tokens=8)
    deployment = replace(deployment, kernels=KernelChoices(small_all_reduce=choice))
    card = device.CudaDevice(
        standalone_launch(deployment, rank, (0, 1), listener.getsockname()), os.dup(listener.fileno())
    )
    listener.close()
    why_unavailable = device.why_unavailable if flaw == "missing" else lambda *_: None
    with (
        patch.multiple(device, SymmetricBuffer=StandIn, why_unavailable=why_unavailable),
        patch.object(all_reduce_proof, "time", perf_counter_ns=now),
        patch.object(distributed, "all_reduce", nccl),
    ):
        collectives = card.connect()
    served = {}
    for size in range(1, 6):
        calls.clear()
        ticks = int(card.progress[TICKS])
        assert (collectives.all_reduce(torch.full((size, deployment.shape.hidden), rank + 1.0)) == 3).all()
        assert card.progress[TICKS] > ticks
        served[size] = calls[:]
    distributed.barrier()
    distributed.destroy_process_group()
    return card.small_all_reduce, clock["readings"], served
