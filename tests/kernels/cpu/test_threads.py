import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

EXITS = """
import os
from rankguard.kernels.cpu import library, structs, threads

library.library()
for _ in range(16):  # It is a race, which about one exit in four would lose.
    if not (child := os.fork()):
        step = structs.Step()
        teams = [threads.Team(4, step, 2**20) for _ in range(30)]
        break
    print(os.waitpid(child, 0)[1], flush=True)
"""


def test_a_process_that_still_has_teams_exits_cleanly():
    ran = subprocess.run([sys.executable, "-c", EXITS], capture_output=True, text=True, check=True)
    assert ran.stdout.split() == ["0"] * 16, ran.stderr
