import pytest

from tests.support.server import Server


@pytest.fixture(scope="package")
def incident_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("incidents")


@pytest.fixture(scope="module")
def three_ranks(tiny_model, incident_dir):
    flags = "-tp", 3, "--dtype", "float32", "--enable-chaos", "--incident-dir", incident_dir
    with Server(tiny_model, *flags) as server:
        yield server


@pytest.fixture
def server(three_ranks):
    """At full size, with a ready standby, and with no fault left over."""
    three_ranks.wait_for_status(lambda status: len(status["ranks"]) == 3 and status["standby"] == "ready")
    yield three_ranks
    three_ranks.chaos("clear")
