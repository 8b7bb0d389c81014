"""The process that precompiles a large grammar, when something other than the grammar ends it."""

import os
import signal
import subprocess

import pytest

from rankguard.api.structured import precompile


@pytest.fixture
def strikes(monkeypatch):
    """Signals for the next processes that precompile a grammar."""
    signals = []

    class Struck(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            if signals and command[-1] == precompile.__file__:
                os.kill(self.pid, signals.pop(0))

    monkeypatch.setattr(subprocess, "Popen", Struck)
    precompile._precompiled.cache_clear()
    return signals


def ask(server):
    server.say("word 77")
    body = {"prompt": "a", "guided_choice": [f"word {index}" for index in range(500)]}
    return server.http.post("/v1/completions", json=body)


def test_a_process_that_is_killed_is_started_again(scripted, strikes):
    strikes += signal.SIGKILL, signal.SIGTERM
    assert ask(scripted).json()["choices"][0]["text"] == "word 77" and not strikes


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_grammar_is_not_blamed_for_processes_that_never_finish(scripted, strikes, monkeypatch, number):
    strikes += [number] * 3
    with monkeypatch.context() as patch:
        patch.setattr(precompile, "WAIT_SECONDS", 0.05)
        assert ask(scripted).status_code == 503 and not strikes
    assert ask(scripted).status_code == 200
