import os

import pytest

from tests.nvml import stand_in


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def cards(nvml_library, tmp_path, monkeypatch):
    """Puts the stand-in beneath every process that the test starts."""
    monkeypatch.setenv("FAKE_NVML", str(tmp_path / "cards"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(nvml_library), prepend=os.pathsep)
    return stand_in.Cards(tmp_path / "cards")
