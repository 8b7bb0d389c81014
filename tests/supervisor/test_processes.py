import asyncio
import os
import resource
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

from rankguard.rpc.keeper import StartRank, Survey
from rankguard.supervisor.keeper import processes
from rankguard.supervisor.keeper.processes import Child, Zygote, process_state
from tests.support.server import wait_until

JOB = Survey("cpu", 0, device_lost=False)


def with_zygote(scenario):
    async def run():
        zygote = Zygote()
        try:
            await asyncio.wait_for(scenario(zygote), 120)
        finally:
            await zygote.close(30)

    asyncio.run(run())


def test_a_child_that_ends_before_its_pid_is_read_still_has_its_exit_noticed():
    async def scenario(zygote):
        child = Child(lambda *_: None)
        forking = asyncio.create_task(zygote.fork(child, JOB, {}))
        await asyncio.sleep(0)
        # The event loop is blocked here, as in a busy front.
        ended = os.waitid(os.P_PGID, zygote._pid, os.WEXITED | os.WNOWAIT)
        zygote._reap()
        await forking
        assert (child.pid, child.exit_code, child.ended.is_set()) == (ended.si_pid, 0, True)
        child.kill()

    with_zygote(scenario)


def test_a_fork_is_not_charged_for_the_wait_behind_a_slow_one(monkeypatch):
    """As when the first rank's fork compiles the kernels, and the second's is next in line."""

    async def polls(count):
        for _ in range(count):
            await asyncio.sleep(processes.FORK_POLL_SECONDS)

    async def scenario(zygote):
        children, pid = [Child(lambda *_: None) for _ in range(2)], zygote._pid
        forks = [asyncio.create_task(zygote.fork(child, StartRank(None, None), {})) for child in children]
        for child, fork, wait in zip(children, forks, (16, 2), strict=True):
            await polls(wait)
            assert zygote._requests.fileno() >= 0 and zygote._pid == pid, "the zygote was taken for stuck"
            child.pid, child.exit_code = pid, 0
            child.forked.set()
            await fork
        for child in children:
            asyncio.get_running_loop().remove_reader(child.link)
            child.link.close()

    def hold_request(link, job, descriptors):
        held.append(os.dup(descriptors["link"]))

    held = []
    monkeypatch.setattr(processes, "FORK_POLL_SECONDS", 0.02)
    monkeypatch.setattr(processes, "WARM_FORK_SECONDS", 0.16)
    monkeypatch.setattr(processes.keeper, "send", hold_request)
    with_zygote(scenario)
    assert len(held) == 2
    for descriptor in held:
        os.close(descriptor)


def test_a_restart_that_fails_is_tried_again(monkeypatch):
    async def scenario(zygote):
        first, real_spawn, failures = zygote._pid, subprocess.Popen, []

        def spawn(*arguments, **options):
            if not failures:
                failures.append(OSError("no memory"))
                raise failures[0]
            return real_spawn(*arguments, **options)

        monkeypatch.setattr(subprocess, "Popen", spawn)
        os.kill(first, 9)
        await asyncio.to_thread(wait_until, lambda: zygote._pid != first)
        assert failures
        assert process_state(zygote._pid) not in "XZ"

    with_zygote(scenario)


def test_a_zygote_starts_from_a_front_with_many_descriptors_and_blocked_signals():
    async def scenario(zygote):
        answers = []
        child = Child(lambda _child, message, _descriptors: answers.append(message))
        await zygote.fork(child, JOB, {})
        await child.ended.wait()
        child.kill()
        assert JOB.decode_result(answers[0].value).kind == "cpu"
        assert os.getsid(zygote._pid) == zygote._pid
        assert "SigBlk:\t0000000000004003" in Path(f"/proc/{zygote._pid}/status").read_text()

    with ExitStack() as stack:
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1024):  # `select` takes no higher number.
            stack.callback(os.close, os.dup(2))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        with_zygote(scenario)
