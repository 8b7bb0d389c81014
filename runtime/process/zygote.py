"""A fork server: a process that has loaded torch and the kernels, and forks a rank on request.

The zygote has one thread and touches no device, which makes forking safe. It holds no state, so its death costs only
its restart. Its arguments are two descriptors from its keeper: the socket for requests, and the lifeline.
"""

import faulthandler
import fcntl
import gc
import os
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from rankguard.rpc import keeper
from rankguard.rpc.keeper import Descriptors, Forked, Job, StartRank
from rankguard.spec.processes import end_with_parent


def hold_lifeline(descriptor: int) -> None:
    """Has the kernel send SIGKILL when the pipe's other end closes, which ends even a stopped process."""
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        os.read(descriptor, 1)  # Nothing is ever written, so this returns only if the other end has closed already.
        os._exit(1)


def main(requests_descriptor: int, lifeline: int) -> None:
    hold_lifeline(lifeline)
    signal.pthread_sigmask(signal.SIG_SETMASK, keeper.STOP_SIGNALS)  # Also unblocks any inherited ones.
    name_process("rg-zygote")
    # Dumping a crashed rank's weights and cache would hold up its exit, and write users' text to disk. A limit of 1
    # stops dumps to a pipe too, which a limit of 0 does not.
    most = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (1 if most else 0, most))
    gc.disable()
    from rankguard.runtime.process import jobs  # Takes seconds, so it comes after the lifeline.

    requests = socket.socket(fileno=requests_descriptor)
    while True:
        job, descriptors = keeper.receive(requests)
        if not isinstance(job, Job):
            os._exit(0)
        with suppress(Exception):  # The child meets the same error, and has the means to report it.
            jobs.preload(job)
        gc.freeze()  # A child's collections would otherwise copy every page of ours.
        if not (middle := os.fork()):
            end_with_parent()
            os.close(requests.detach())
            os.close(lifeline)
            _fork_orphan(job, descriptors, jobs.run)
        for descriptor in descriptors.values():
            os.close(descriptor)
        if os.WIFSTOPPED(os.waitpid(middle, os.WUNTRACED)[1]):
            os.kill(middle, signal.SIGKILL)
            os.waitpid(middle, 0)


def name_process(name: str) -> None:
    Path("/proc/self/comm").write_text(name)


def _fork_orphan(
    job: Job, descriptors: Descriptors, run: Callable[[Job, socket.socket, Descriptors], None]
) -> NoReturn:
    """Forks again and exits, so that the keeper adopts the child and learns its exit status without the zygote."""
    status = 1
    try:
        link = socket.socket(fileno=descriptors["link"])
        if child := os.fork():
            keeper.send(link, Forked(child))  # The child says so too, as either may be stopped or killed first.
        else:
            hold_lifeline(descriptors["lifeline"])
            # These handlers are plain C, so they write a stack even while the interpreter is stuck in native code.
            faulthandler.enable(descriptors["stacks"])
            faulthandler.register(signal.SIGUSR1, descriptors["stacks"])
            keeper.send(link, Forked(os.getpid()))
            name_process(f"rg-rank{job.launch.rank}" if isinstance(job, StartRank) else "rg-survey")
            gc.enable()
            run(job, link, descriptors)
        status = 0
    except BrokenPipeError:
        pass  # The keeper is gone, or has given up on this child.
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
