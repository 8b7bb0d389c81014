import json
import math

import psutil
import pytest

from rankguard.cli.main import main
from rankguard.spec import cgroups
from rankguard.spec.memory.host import host_report

MIB = 2**20
V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n0::/\n"


@pytest.fixture
def hierarchy(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    return write


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "400000 100000"}, 2),
        (V1, {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}, math.inf),
        # A container sees its own group at the root, under the host's name for it.
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 0.5),
        ("", {}, math.inf),
    ],
)
def test_the_quota_is_the_tightest_above_the_process(hierarchy, membership, files, quota):
    hierarchy(membership, files)
    assert cgroups.cpu_quota() == quota


@pytest.mark.parametrize(
    ("membership", "files", "total", "free"),
    [
        ("0::/", {"memory.max": 64 * MIB}, 64, 64),
        ("0::/slice/job", {"slice/job/memory.max": 64 * MIB, "other/memory.max": MIB}, 64, 64),
        ("0::/slice/job", {"slice/memory.max": 64 * MIB, "slice/job/memory.max": "max"}, 64, 64),
        ("0::/job", {"job/memory.max": 64 * MIB, "job/memory.high": 48 * MIB}, 48, 48),
        # Neighbours under a shared limit leave less than the job's own. The page cache can be reclaimed.
        (
            "0::/slice/job",
            {
                "slice/memory.max": 100 * MIB,
                "slice/memory.stat": f"anon {50 * MIB}\nfile {45 * MIB}\nshmem {20 * MIB}",
                "slice/job/memory.max": 64 * MIB,
            },
            64,
            30,
        ),
        ("0::/job", {"job/memory.high": 8 * MIB, "job/memory.stat": f"anon {9 * MIB}"}, 8, 0),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/job/memory.limit_in_bytes": 64 * MIB,
                "memory/job/memory.stat": f"shmem {MIB}\ntotal_rss {10 * MIB}\ntotal_shmem {4 * MIB}",
            },
            64,
            50,
        ),
        (V1, {"memory/memory.limit_in_bytes": 64 * MIB}, 64, 64),
    ],
)
def test_the_hosts_memory_is_the_tightest_above_the_process(hierarchy, membership, files, total, free):
    hierarchy(membership, files)
    report = host_report()
    assert (report.total_bytes, report.free_bytes) == (total * MIB, free * MIB)


def test_the_plan_respects_a_nested_limit(hierarchy, tiny_model, capsys):
    def plan():
        main(["plan", str(tiny_model), "--device", "cpu", "--json"])
        answer = json.loads(capsys.readouterr().out)
        return answer["fits"], answer["device_memory_bytes"]

    hierarchy("0::/slice/job", {"slice/job/memory.max": "max"})
    assert plan() == (True, psutil.virtual_memory().total)
    hierarchy("0::/slice/job", {"slice/memory.max": 64 * MIB})
    assert plan() == (False, 64 * MIB)
