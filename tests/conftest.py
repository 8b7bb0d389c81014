import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.server import REAL_MODEL

STARTUP = str(Path(__file__).parent / "support/startup")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
# torch's idle threads would otherwise spin, on cores that the servers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.support.checkpoints import write_checkpoint  # Imports transformers, which most tests never need.

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_model():
    return REAL_MODEL


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"real_model", "pem"} & {*item.fixturenames}:  # A download, or an outside program.
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all of torch and transformers.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("RANKGUARD_TESTS_MAY_NOT_SKIP"):
        report.outcome, report.longrepr = "failed", f"skipped, which this run does not allow: {report.longrepr[2]}"
    return report
