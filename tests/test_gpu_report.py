import os
import sys

import psutil
import pytest

from benchmarks.gpu_report import STAGES, Stage, run_stages
from tests.support.server import is_alive, wait_until


def python(code):
    return [sys.executable, "-u", "-c", code]


@pytest.mark.slow
def test_it_goes_on_past_a_failure_a_hang_and_a_missing_program(tmp_path):
    hang = "import os, signal\nif child := os.fork(): print('child', child)\nsignal.pause()"
    stages = [
        Stage("hangs", 3, python(hang)),
        Stage("fails", 60, python("raise SystemExit('no card')")),
        Stage("absent", 60, ["no-such-program"]),
        Stage("works", 60, python("import os; print(os.environ['WORD'])"), {"WORD": "# fine"}),
    ]
    assert not run_stages(stages, tmp_path / "report", dict(os.environ))
    report = (tmp_path / "report").read_text()
    outcomes = [line.split(" | ")[1] for line in report.splitlines()[4:8]]
    assert outcomes == [
        "stopped at its time limit",
        "failed with status 1",
        "not run: there is no no-such-program",
        "passed",
    ]
    assert "\n    no card\n" in report and "\n    # fine\n" in report
    child = int(report.partition("child ")[2].split()[0])
    wait_until(lambda: not any(process.pid == child and is_alive(process) for process in psutil.process_iter()))
    assert run_stages(stages[-1:], tmp_path / "report", dict(os.environ))


def test_the_stages_fit_in_ten_minutes():
    assert sum(stage.seconds for stage in STAGES) <= 580
