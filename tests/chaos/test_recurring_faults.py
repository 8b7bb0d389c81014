"""Faults that are still there after the recovery, and deaths in the middle of one."""

import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

import rankguard
from tests.support.checkpoints import write_checkpoint
from tests.support.load import Load, assert_greedy
from tests.support.prompts import prompt
from tests.support.server import Server, is_alive, wait_until

pytestmark = pytest.mark.slow

POISON = 505
STICKING_FORK = """
import os, time
def fork(real=os.fork):
    if os.path.exists({flag!r}):
        os.remove({flag!r})
        time.sleep(1000)
    return real()
os.fork = fork
"""


def kill(pid, number=signal.SIGKILL):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def named(server, prefix):
    found = []
    for process in server.family():
        with suppress(psutil.NoSuchProcess):
            if process.name().startswith(prefix) and is_alive(process):
                found.append(process)
    return found


def test_a_poison_request_fails_alone(server, tiny_model):
    never_drawn = {"logit_bias": {POISON: -100}}
    load = Load(server, tiny_model, **never_drawn)
    server.chaos("poison", rank=1, token_id=POISON)
    poisoned = server.stream([*prompt(300), POISON, 7], 5)
    assert poisoned.finish() == []
    assert "fails every group" in poisoned.error["message"]
    assert load.finish() == [server.complete(ids, 300, **never_drawn) for ids in load.prompts]

    response = server.client.post("/v1/completions", json={"prompt": [POISON], "max_tokens": 1})
    assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
    assert server.status()["set_aside"] == []


def test_a_request_whose_logits_are_always_nan_fails_alone(tmp_path):
    model = write_checkpoint(tmp_path, tie_word_embeddings=False)
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    with Server(model, "-tp", 2, "--dtype", "float32", "--enable-chaos") as server:
        load = Load(server, model, streams=3, logit_bias={POISON: -100})
        for _ in range(4):  # Enough that its faults would condemn a device, were they held against it.
            broken = server.stream([*prompt(40), POISON], 5)
            assert broken.finish() == []
            assert "corrupt" in broken.error["message"]
        assert load.finish() == [server.complete(ids, 300, logit_bias={POISON: -100}) for ids in load.prompts]
        assert "set aside" not in server.log()


def test_steps_shrink_until_they_fit_in_memory(tiny_model):
    with Server(tiny_model, "-tp", 2, "--dtype", "float32", "--enable-chaos") as server:
        load = Load(server, tiny_model)
        server.chaos("oom", rank=1, above_tokens=20)
        assert_greedy(tiny_model, prompt(500), server.complete(prompt(500), 10))
        load.assert_unharmed()
        assert {(incident["cause"], incident["rank"]) for incident in server.status()["incidents"]} == {
            ("out_of_memory", 1)
        }


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_standby_that_dies_is_rebuilt_without_an_incident(server, number):
    before, old = server.last_incident_id(), server.status()["standby_pids"]
    kill(old[1], number)
    server.wait_for_status(lambda status: status["standby"] == "ready" and not {*old} & {*status["standby_pids"]})
    assert not any(map(psutil.pid_exists, old))
    assert server.last_incident_id() == before


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_streams_survive_the_loss_of_the_zygote_the_standby_and_a_rank_at_once(server, tiny_model, number):
    load, status = Load(server, tiny_model), server.status()
    (zygote,) = named(server, "rg-zygote")
    kill(zygote.pid, number)
    kill(status["standby_pids"][0], number)
    kill(status["ranks"][2]["pid"])
    load.assert_unharmed()


def test_a_crash_loop_fails_nobody(server, tiny_model):
    load, before = Load(server, tiny_model), server.last_incident_id()

    def kill_every_new_rank():
        for process in named(server, "rg-rank"):
            kill(process.pid)
        return server.last_incident_id() >= before + 6

    wait_until(kill_every_new_rank)
    load.assert_unharmed()


def test_groups_that_start_but_never_commit_do_not_keep_a_request_waiting_for_ever(tiny_model):
    with Server(tiny_model, "--dtype", "float32", "--enable-chaos", "--recovery-timeout", 2) as server:
        server.chaos("oom", rank=0, above_tokens=0)
        response = server.client.post("/v1/completions", json={"prompt": [0], "max_tokens": 1})
        assert (response.status_code, "retry-after" in response.headers) == (503, True)
        server.chaos("clear")
        server.wait_for_standby()
        assert_greedy(tiny_model, [0], server.complete([0], 5))


def test_without_a_standby_a_new_group_takes_over_the_kept_cache(tiny_model):
    with Server(tiny_model, "--dtype", "float32", "--enable-chaos", "--no-standby") as server:
        load = Load(server, tiny_model)
        server.chaos("kill", rank=0)
        load.assert_unharmed()
        (incident,) = server.incidents_after(0)
        assert (incident["rank"], incident["recovery"], incident["tokens_recomputed"]) == (0, "restart", 0)
        assert server.status()["standby"] == "off"


@pytest.mark.parametrize("edit", ["# The next release.", "raise ImportError"])
def test_after_an_upgrade_in_place_streams_get_an_error_and_the_server_exits(tiny_model, tmp_path, edit):
    package = shutil.copytree(Path(rankguard.__file__).parent, tmp_path / "rankguard")
    flags = "--dtype", "float32", "--no-standby", "--enable-chaos"
    with Server(tiny_model, *flags, env={"PYTHONPATH": str(tmp_path)}, allows_tracebacks=True) as server:
        (stream,) = Load(server, tiny_model, streams=1).streams
        with (package / "runtime" / "decoder.py").open("a") as source:
            source.write(edit)
        kill(named(server, "rg-zygote")[0].pid)
        kill(server.status()["ranks"][0]["pid"])
        stream.finish()
        assert "restart it" in stream.error["message"]
        assert server.process.wait(60) == 2


def test_a_zygote_that_is_stuck_without_being_stopped_is_replaced(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STICKING_FORK.format(flag=str(tmp_path / "stick")))
    flags = "--dtype", "float32", "--no-standby", "--enable-chaos"
    with Server(tiny_model, *flags, env={"PYTHONPATH": str(tmp_path)}) as server:
        load, (zygote,) = Load(server, tiny_model), named(server, "rg-zygote")
        (tmp_path / "stick").touch()
        server.chaos("kill", rank=0)
        load.assert_unharmed()
        assert not (tmp_path / "stick").exists() and not is_alive(zygote)


def test_sigterm_to_one_rank_alone_is_an_incident(server, tiny_model):
    before, load = server.last_incident_id(), Load(server, tiny_model)
    kill(server.status()["ranks"][1]["pid"], signal.SIGTERM)
    (incident,) = server.incidents_after(before)
    assert (incident["cause"], incident["rank"], incident["detail"]) == ("exited", 1, "was killed by SIGTERM")
    load.assert_unharmed()


def test_sigterm_to_every_process_at_once_is_a_quiet_drain(tiny_model):
    with Server(tiny_model, "-tp", 2, "--dtype", "float32", "--enable-chaos", "--drain-timeout", 300) as server:
        server.wait_for_standby()
        load = Load(server, tiny_model, tokens=150)
        for process in reversed(server.family()):
            process.terminate()
        load.assert_unharmed()
        assert server.process.wait(60) == 0
        assert "WARNING" not in server.log()


def test_a_rank_that_is_killed_during_the_launch_is_replaced(tiny_model):
    with Server(tiny_model, "-tp", 2, "--dtype", "float32", wait=False) as server:
        kill(wait_until(lambda: named(server, "rg-zygote"))[0].pid)
        kill(wait_until(lambda: named(server, "rg-rank"))[0].pid)
        server.wait_until_healthy()
        assert_greedy(tiny_model, prompt(5), server.complete(prompt(5), 20))
