"""The cache of machine code, and the code for chips other than this one."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from rankguard.kernels.cpu import library, target

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
on_x86 = pytest.mark.skipif(target.TARGET.is_arm, reason="on Arm, the other tests run the Arm code")


def python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_code_is_built_once_for_many_callers(tmp_path):
    builds, together = [], threading.Barrier(4)

    def ask(_):
        together.wait()
        return library.cached(tmp_path / "new" / "code", lambda: builds.append(1) or bytes(range(256)) * 20000)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(ask, range(4))) == {bytes(range(256)) * 20000}
    assert len(builds) == 1


@pytest.mark.parametrize("damage", [lambda stored: b"", lambda stored: stored[:-1], lambda stored: stored[:-1] + b"?"])
def test_a_damaged_file_is_replaced(tmp_path, damage):
    path = tmp_path / "code"
    library.cached(path, lambda: b"first")
    path.write_bytes(damage(path.read_bytes()))
    assert [library.cached(path, lambda: b"second"), library.cached(path, lambda: b"third")] == [b"second"] * 2


def test_a_folder_that_cannot_be_made_only_costs_a_build(tmp_path):
    (tmp_path / "file").touch()
    assert library.cached(tmp_path / "file" / "folder" / "code", lambda: b"built") == b"built"


def test_another_chip_gets_another_file(monkeypatch):
    own = library.fingerprint()
    monkeypatch.setattr(target, "TARGET", replace(target.TARGET, features=""))
    assert library.fingerprint() != own


def test_a_warm_load_starts_no_thread_and_imports_no_numba():
    library.library()
    script = """
import os, sys
from rankguard.kernels.cpu.backend import preload
from rankguard.runtime.trial import make_deployment
before = len(os.listdir("/proc/self/task"))
preload(make_deployment())
print(len(os.listdir("/proc/self/task")) - before, "numba" in sys.modules)
"""
    assert python("-c", script).split() == ["0", "False"]


@on_x86
def test_other_chips_vector_widths_run_here_and_their_code_compiles():
    def check(chip, in_assembly):
        assert " passed" in python(HERE / "other_chip.py", "run", chip, cwd=HERE.parents[2])
        assert in_assembly in python(HERE / "other_chip.py", "tiles", chip)

    with ThreadPoolExecutor(2) as pool:  # Each compiles every kernel, on one core.
        list(pool.map(check, ["avx512", "neon"], ["zmm", "fmla"]))
