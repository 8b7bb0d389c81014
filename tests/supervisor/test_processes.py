import asyncio
import os

from rankguard.rpc.keeper_link import RunSurvey
from rankguard.supervisor.keeper.processes import Child, Zygote, process_state
from tests.support.server import wait_until

JOB = RunSurvey("cpu", 0, device_lost=False)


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


def test_a_restart_that_fails_is_tried_again(monkeypatch):
    async def scenario(zygote):
        first, real_spawn, failures = zygote._pid, os.posix_spawn, []

        def spawn(*arguments, **options):
            if not failures:
                failures.append(OSError("no memory"))
                raise failures[0]
            return real_spawn(*arguments, **options)

        monkeypatch.setattr(os, "posix_spawn", spawn)
        os.kill(first, 9)
        await asyncio.to_thread(wait_until, lambda: zygote._pid != first)
        assert failures
        assert process_state(zygote._pid) not in "XZ"

    with_zygote(scenario)
