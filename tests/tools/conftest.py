import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    """In 16 bits, where a smaller group rounds differently, and so may take another greedy path."""
    model = write_checkpoint(tmp_path_factory.mktemp("model"), dtype="bfloat16")
    with Server(model, "--tensor-parallel-size", "3", "--enable-chaos") as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.wait_for_standby()
    return shared_server
