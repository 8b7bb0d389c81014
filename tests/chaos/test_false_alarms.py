"""A server that is merely starved or paused has no incident."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from tests.support.load import Load
from tests.support.prompts import prompt
from tests.support.server import Server

pytestmark = pytest.mark.slow


def test_pausing_every_process_for_six_seconds_is_no_incident(server, tiny_model):
    load, before, family = Load(server, tiny_model), server.status(), server.family()
    for process in family:
        process.send_signal(signal.SIGSTOP)
    time.sleep(6)  # The length of the pause is the fault itself.
    for process in family:
        process.send_signal(signal.SIGCONT)
    load.wait_for_progress()
    server.chaos("clear")
    load.assert_unharmed()
    after = server.status()
    assert [after[key] for key in ("incidents", "standby_pids")] == [
        before[key] for key in ("incidents", "standby_pids")
    ]


def test_six_busy_loops_during_a_long_prefill_are_no_incident(real_model):
    with Server(real_model, "-tp", 2) as server, ExitStack() as loops:
        server.wait_for_standby()
        for _ in range(6):
            spin = "import time\nend = time.time() + 240\nwhile time.time() < end: pass"
            loops.callback(loops.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        assert len(server.complete(prompt(3000), 4)) == 4
        assert server.status()["incidents"] == []
        assert "standby" not in server.log()
