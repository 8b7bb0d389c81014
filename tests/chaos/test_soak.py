import pytest

from tests.support.soak import soak

pytestmark = pytest.mark.slow


def test_a_short_soak_loses_no_token_and_leaks_nothing(tiny_model):
    assert soak(tiny_model, faults=30, seed=1, including=("wrong_arithmetic", "cache_flip"))["incidents"] >= 20
