import math
import os

import pytest

from rankguard.runtime.cpu import cores


@pytest.mark.parametrize(
    ("quota", "ranks", "shares"),
    [
        (math.inf, 1, [[1, 2, 4, 8, 9]]),
        (math.inf, 2, [[1, 2], [4, 8, 9]]),
        (2.0, 3, [[1], [2], [1]]),
        (0.2, 1, [[1]]),
    ],
)
def test_ranks_divide_the_allowed_cores(monkeypatch, quota, ranks, shares):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {9, 8, 4, 2, 1})
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert [cores.cores_of(rank, ranks) for rank in range(ranks)] == shares
