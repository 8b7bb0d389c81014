"""Validates JSON against a client's schema, in a process that can be killed.

A pattern can backtrack, and references can multiply, for an unbounded time or until the stack overflows.
"""

import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from rankguard.api import limits
from rankguard.api.work import Workers

Pair = tuple[str, str | None]  # A schema and a value, as JSON. With no value, only the schema is checked.
Problem = tuple[int, str]  # A pair's index, and what is wrong with that pair.

_QUICK_SECONDS = 0.05  # CPU time. A job that needs more starts again in the thread for large jobs.
_WAIT_SECONDS = 30  # The deadline for a process that neither answers nor computes.
_LARGE_BYTES = 2**18
_OVERFLOWS = (-signal.SIGSEGV, -signal.SIGABRT)  # The signals of a stack overflow, and of running out of memory.

_workers = Workers("validator", 2, large_above=_LARGE_BYTES)
_thread = threading.local()


class TooCostly(Exception):
    """Validation ran out of time, stack or memory."""


async def first_problem(pairs: list[Pair]) -> Problem | None:
    """Raises TooCostly."""
    if (size := sum(len(schema) + len(text or "") for schema, text in pairs)) <= _LARGE_BYTES:
        with suppress(TooCostly):
            return await _workers.run(partial(_ask, pairs, _QUICK_SECONDS), size)
    return await _workers.run(partial(_ask, pairs, limits.VALIDATION_SECONDS), _LARGE_BYTES + 1)


def _ask(pairs: list[Pair], seconds: float) -> Problem | None:
    """Retries once in a new process, since the first may have been killed, or filled up by other schemas."""
    line = msgspec.json.encode([seconds, pairs]) + b"\n"
    for _ in range(2):
        process = _thread.process = getattr(_thread, "process", None) or _Process()
        if answer := process.ask(line):
            place, problem = msgspec.json.decode(answer, type=Problem | None) or (0, "")
            return (place, problem) if problem else None
        _thread.process = None
        if (status := process.end()) == -signal.SIGPROF:
            raise TooCostly
    raise TooCostly if status in _OVERFLOWS else RuntimeError(f"the validator's process ended with status {status}")


class _Process:
    """The process exits when its socket closes, so it never outlives the server."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_WAIT_SECONDS)
        command = [sys.executable, "-P", str(Path(__file__).with_name("validator_process.py"))]
        with theirs:
            child = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno(), start_new_session=True)
        self.end = weakref.finalize(self, _end, child, self._socket)

    def ask(self, line: bytes) -> bytes | None:
        with suppress(OSError), self._socket.makefile("rb") as answers:
            self._socket.sendall(line)
            if (answer := answers.readline()).endswith(b"\n"):
                return answer
        return None


def _end(child: "subprocess.Popen[bytes]", connection: socket.socket) -> int:
    child.kill()
    connection.close()
    return child.wait()
