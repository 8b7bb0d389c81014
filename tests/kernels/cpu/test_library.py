"""The cache of machine code, and the code for chips other than this one."""

import subprocess
import sys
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


def test_another_chip_gets_another_file(monkeypatch):
    own = library.fingerprint()
    monkeypatch.setattr(target, "TARGET", replace(target.TARGET, features=""))
    assert library.fingerprint() != own


def test_a_warm_load_starts_no_thread_and_imports_no_numba():
    library.library()
    script = """
import os, sys
from rankguard.kernels.cpu.backend import preload
from rankguard.runtime.self_check import make_deployment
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

    other_x86 = ("avx512", "zmm") if target.TARGET.lanes == 8 else ("avx2", "vpmaddwd")
    with ThreadPoolExecutor(2) as pool:  # Each compiles every kernel, on one core.
        list(pool.map(check, *zip(other_x86, ("neon", "fmla"), strict=True)))


@on_x86
@pytest.mark.parametrize("chip", ["icelake", "alderlake"])
def test_a_chip_with_vnni_gets_every_integer_dot_product_as_one_instruction(chip):
    words = python(HERE / "other_chip.py", "tiles", chip).split()
    assert "vpdpwssd" in words
    assert words.count("vpmaddwd") == 0
