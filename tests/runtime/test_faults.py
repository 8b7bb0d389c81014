import pytest

from rankguard.rpc.messages import Inject, LastingFaults, Step
from rankguard.runtime.process.faults import Faults
from rankguard.runtime.self_check import SingleRankCollectives, make_deployment, standalone_launch


@pytest.mark.parametrize(("device", "interrupted"), [("cpu", [False, True]), ("cuda", [True, True])])
def test_only_the_victims_pass_is_interrupted_unless_graphs_tie_the_ranks(device, interrupted):
    deployment, step = make_deployment(ranks=2, device=device), Step(0, 0, [], [])
    ranks = [Faults(standalone_launch(deployment, rank, (0, 1)), None, None, None) for rank in range(2)]
    for faults in ranks:
        faults.inject(Inject(epoch=0, lasting=LastingFaults(), action="nan", victim=1))
    assert [faults.before_step(step, None, SingleRankCollectives()) is not None for faults in ranks] == interrupted
    assert [faults.before_step(step, None, SingleRankCollectives()) for faults in ranks] == [None, None]


@pytest.mark.parametrize(("device", "interrupted"), [("cpu", [False, True]), ("cuda", [True, True])])
def test_a_slow_device_takes_its_peers_out_of_their_graphs_too(device, interrupted):
    deployment, step = make_deployment(ranks=2, device=device), Step(0, 0, [], [])
    ranks = [Faults(standalone_launch(deployment, rank, (0, 1)), None, None, None) for rank in range(2)]
    for faults, factor in zip(ranks, (1, 8), strict=True):
        faults.inject(Inject(epoch=0, lasting=LastingFaults(slow_factor=factor, strikes_group=True)))
    assert [faults.before_step(step, None, SingleRankCollectives()) is not None for faults in ranks] == interrupted
