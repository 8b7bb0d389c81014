import math
import os

import pytest

from rankguard.kernels.cpu import cores

V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n"


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/\n", {"cpu.max": "max 100000\n"}, math.inf),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/pod/job\n", {"pod/cpu.max": "200000 100000\n", "pod/job/cpu.max": "400000 100000\n"}, 2),
        (V1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"}, math.inf),
        # A container sees its own group at the root, under the host's name for it.
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "50000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}, 0.5),
        ("", {}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(tmp_path, membership, files, quota):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cgroup_quota(tmp_path / "membership", tmp_path) == quota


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
    monkeypatch.setattr(cores, "cgroup_quota", lambda *_: quota)
    assert [cores.cores_of(rank, ranks) for rank in range(ranks)] == shares
