import shutil
import sys

import pytest

from rankguard.tools.doctor.failover import write_dummy_model
from tests.fake_cuda import stand_in


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    import torch

    assert (torch.version.cuda or "").startswith("13."), f"{sys.prefix} lacks a CUDA 13 build of torch"
    assert shutil.which("g++"), "the stand-in needs g++"
    return stand_in.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def log(tmp_path):
    """Every test fails on a broken rule of the driver."""
    (folder := tmp_path / "log").mkdir()
    yield (log := stand_in.Log(folder))
    assert not log.of("violation")


@pytest.fixture
def environment(driver, log, tmp_path):
    return driver | {"FAKE_CUDA_LOG": str(log.folder), "XDG_CACHE_HOME": str(tmp_path / "cache")}


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_dummy_model(folder, ranks=2)
    return folder
