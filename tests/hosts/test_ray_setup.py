"""What needs no running cluster."""

import asyncio
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings
from rankguard.supervisor.launch import open_cluster
from rankguard.supervisor.ray.driver import divide
from tests.hosts.network import three_hosts
from tests.support.server import COMMAND

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="Ray is not installed")


@pytest.mark.parametrize(
    ("ranks", "free", "device", "counts"),
    [
        (8, [8, 8], "cuda", [8, 0]),
        (12, [8, 8], "cuda", [8, 4]),
        (4, [0, 2, 2], "cuda", [0, 2, 2]),
        (1, [64, 64], "cpu", [1, 0]),
        (3, [64, 64], "cpu", [2, 1]),
        (5, [1, 64, 0], "cpu", [1, 4, 0]),
    ],
)
def test_cards_fill_a_node_and_cpu_ranks_spread(ranks, free, device, counts):
    assert divide(ranks, free, device) == counts


@pytest.mark.slow
@needs_ray
def test_without_a_cluster_one_line_says_so(tiny_model):
    command = [*COMMAND, "serve", str(tiny_model), "--port", "0", "--distributed-executor-backend", "ray"]
    with three_hosts() as network:
        run = subprocess.run(command, env=os.environ | network.environment, capture_output=True, text=True)
        assert not network.head.processes()
    [line] = run.stderr.splitlines()
    assert run.returncode == 2 and "no Ray cluster" in line and "ray start --head" in line


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SetupError, match=r'pip install "\.\[ray\]"'):
        asyncio.run(open_cluster(Settings(distributed_executor_backend="ray")))
