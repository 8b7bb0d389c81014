import sys
from pathlib import Path

import pytest

from tests.hosts.network import two_hosts
from tests.support.load import assert_greedy
from tests.support.server import COMMAND, Server

pytestmark = pytest.mark.slow

UV_RUN = [Path(sys.executable).with_name("uv"), "run", "--no-project", "--offline", "--python", sys.executable]


def test_ray_does_not_upload_the_working_folder(tiny_model, tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "private-notes.txt").write_text("not for the cluster")
    with two_hosts() as network:
        network.start_head()
        flags = "--distributed-executor-backend", "ray", "--device", "cpu", "--dtype", "float32"
        with Server(tiny_model, *flags, command=[*UV_RUN, *COMMAND], env=network.environment, cwd=tmp_path) as server:
            assert_greedy(tiny_model, [5, 6, 7], server.complete([5, 6, 7], 5))
            assert not list(Path(network.environment["RAY_TMPDIR"]).rglob("private-notes.txt"))
