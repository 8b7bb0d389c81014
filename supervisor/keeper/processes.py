"""The keeper's processes: the zygote, and the children that it forks and the keeper adopts."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from rankguard.rpc import keeper
from rankguard.rpc.keeper import Descriptors, Forked, Job, LocalMessage, StartRank
from rankguard.spec.memory.memfd import memfd_create

logger = logging.getLogger("rankguard")

PR_SET_CHILD_SUBREAPER = 36
PF_EXITING = 4
POLL_SECONDS = 0.001
RESTART_SECONDS = 1.0
FORK_POLL_SECONDS = 0.25
# How long a fork may take: while the first zygote may be compiling, while a later one imports, and after that.
FIRST_FORK_SECONDS, COLD_FORK_SECONDS, WARM_FORK_SECONDS = 1800.0, 60.0, 5.0
MAX_STACK_BYTES = 1 << 16
# A thread pool that starts on import would make forking unsafe.
ZYGOTE_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def process_state(pid: int) -> str:
    """The letter that `ps` shows, and "X" for a process that is gone."""
    try:
        return _status_fields(pid)[3].decode()
    except (FileNotFoundError, ProcessLookupError):
        return "X"


def _status_fields(pid: int) -> dict[int, bytes]:
    """Returns the fields of /proc/PID/stat, by their numbers in proc_pid_stat(5)."""
    return dict(enumerate(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split(), 3))


class Child:
    """A process that the zygote forks. Its lifeline is a pipe, and the kernel kills the child when that pipe closes.

    So a child can be ended before its pid is known, and it ends with the keeper.
    """

    def __init__(self, on_message: Callable[["Child", LocalMessage, Descriptors], None]) -> None:
        self.pid: int | None = None
        self.forked = asyncio.Event()  # Also set when the fork has failed, with no pid.
        self.ended = asyncio.Event()
        self.exit_code: int | None = None
        self.link, their_link = keeper.pair()
        self.link.setblocking(False)
        their_lifeline, lifeline = os.pipe()
        self._lifeline: int | None = lifeline
        self._stacks: int | None = memfd_create("rankguard-stacks")
        self._on_message = on_message
        self.inheritance = {"link": their_link.detach(), "lifeline": their_lifeline, "stacks": os.dup(self._stacks)}

    @property
    def is_abandoned(self) -> bool:
        return self._lifeline is None

    def signal(self, number: int) -> None:
        # Only the keeper reaps, so until it has, the pid cannot be another process's.
        if self.pid and self.exit_code is None:
            os.kill(self.pid, number)

    def coming_exit_code(self) -> int:
        """Returns the exit code of a process that is dying and cannot be waited for yet. Otherwise returns 0."""
        with suppress(OSError):
            if self.pid and self.exit_code is None and int((fields := _status_fields(self.pid))[9]) & PF_EXITING:
                return os.waitstatus_to_exitcode(int(fields.get(52, 0)))
        return 0

    def stacks(self) -> str:
        return os.pread(self._stacks, MAX_STACK_BYTES, 0).decode(errors="replace") if self._stacks else ""

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        for descriptor in (self._lifeline, self._stacks):
            if descriptor is not None:
                os.close(descriptor)
        self._lifeline = self._stacks = None

    def receive(self) -> bool:
        """Handles one message. Returns False once the link has closed."""
        try:
            message, descriptors = keeper.receive(self.link)
        except BlockingIOError:
            return True
        if isinstance(message, Forked):
            self.pid = message.pid
            self.forked.set()
        elif message:
            self._on_message(self, message, descriptors)
        return message is not None


class Zygote:
    """The process that has imported torch, and forks the ranks.

    The zygote has a session of its own, so Ctrl-C reaches only the front, and its children are one group to reap.
    """

    def __init__(self) -> None:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._loop = asyncio.get_running_loop()
        self._children: set[Child] = set()
        self._process_groups: set[int] = set()
        self._closed = False
        self._forks, self._fork_seconds = 0, FIRST_FORK_SECONDS
        self._start()

    async def fork(self, child: Child, job: Job, descriptors: Descriptors) -> None:
        """Returns once the child has a pid or has ended. The zygote may be importing or compiling until then."""
        self._children.add(child)
        self._loop.add_reader(child.link.fileno(), self._receive, child)
        try:
            with suppress(OSError):  # The zygote has just died, and the child's link will say so.
                keeper.send(self._requests, job, descriptors | child.inheritance)
        finally:
            for descriptor in child.inheritance.values():
                os.close(descriptor)
        waited, forks = 0.0, self._forks  # Counted in polls, so that a pause of the whole server does not count.
        while not child.forked.is_set() and not child.is_abandoned:
            with suppress(TimeoutError):
                await asyncio.wait_for(child.forked.wait(), FORK_POLL_SECONDS)
            # Restart the wait when another fork completes, since this request was queued behind that one.
            waited, forks = (waited + FORK_POLL_SECONDS if forks == self._forks else 0.0), self._forks
            if not child.forked.is_set() and (waited > self._fork_seconds or process_state(self._pid) == "T"):
                self._replace("is stuck")
        self._forks += bool(child.pid)
        if child.pid and isinstance(job, StartRank):
            self._fork_seconds = WARM_FORK_SECONDS

    async def close(self, seconds: float) -> None:
        self._closed = True
        self._stop()
        for child in self._children:
            child.kill()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._process_groups:
                    self._reap()
                    await asyncio.sleep(POLL_SECONDS)

    def _start(self) -> None:
        self._started_at = self._loop.time()
        with ExitStack() as theirs, ExitStack() as ours:
            requests, their_requests = keeper.pair()
            ours.enter_context(requests)
            theirs.enter_context(their_requests)
            their_lifeline, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, their_lifeline)
            inherited = their_requests.fileno(), their_lifeline
            command = [sys.executable, "-P", "-m", "rankguard.runtime.process.zygote", *map(str, inherited)]
            environment = os.environ | ZYGOTE_ENVIRONMENT
            process = subprocess.Popen(command, env=environment, pass_fds=inherited, start_new_session=True)
            process.returncode = 0  # We reap it with its group, so `subprocess` must not.
            self._pid = process.pid
            self._our_ends = ours.pop_all()
        self._requests = requests
        requests.setblocking(False)
        self._process_groups.add(self._pid)
        self._loop.add_reader(requests.fileno(), self._replace)

    def _stop(self) -> None:
        if self._requests.fileno() >= 0:
            self._loop.remove_reader(self._requests.fileno())
            self._our_ends.close()
            self._reap_until_gone(self._pid)

    def _replace(self, problem: str = "has ended") -> None:
        if self._requests.fileno() >= 0:
            logger.warning("the zygote (pid %d), which forks new ranks, %s; restarting it", self._pid, problem)
        self._stop()
        self._fork_seconds = max(self._fork_seconds, COLD_FORK_SECONDS)
        # A zygote that cannot even import must not be restarted in a tight loop.
        self._loop.call_at(self._started_at + RESTART_SECONDS, self._revive)

    def _revive(self) -> None:
        if self._requests.fileno() < 0 and not self._closed:
            try:
                self._start()
            except OSError:
                self._replace()

    def _receive(self, child: Child) -> None:
        if child.receive():
            return
        self._loop.remove_reader(child.link.fileno())
        child.link.close()
        child.forked.set()
        if child.pid and child.exit_code is None:
            self._reap_until_gone(child.pid)
        else:
            self._children.discard(child)
            child.ended.set()
            self._reap()

    def _reap_until_gone(self, pid: int, delay: float = POLL_SECONDS) -> None:
        """A process's descriptors close a moment before it can be waited for."""
        self._reap()
        if process_state(pid) != "X":
            self._loop.call_later(delay, self._reap_until_gone, pid, min(1.0, 1.2 * delay))

    def _reap(self) -> None:
        for group in list(self._process_groups):
            try:
                while (ended := os.waitpid(-group, os.WNOHANG))[0]:
                    self._note_exit(*ended)
            except ChildProcessError:
                self._process_groups.remove(group)

    def _note_exit(self, pid: int, status: int) -> None:
        for child in [child for child in self._children if not child.pid]:
            child.receive()  # The child may have ended before its first message, which has its pid, was read.
        for child in [child for child in self._children if child.pid == pid]:
            self._children.remove(child)
            child.exit_code = os.waitstatus_to_exitcode(status)
            child.ended.set()
