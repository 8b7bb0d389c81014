"""Proves and times one kernel at a time, in a process that a kernel may crash, hang, or leave with a broken context."""

import math
import multiprocessing
import signal
import time
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import cast

import torch

from rankguard.kernels.cuda.catalog import CATALOG, Kernel
from rankguard.runtime.cuda.card import AnyCard, open_card
from rankguard.runtime.cuda.cases import Case, Cases, needed_kernels, relative_errors
from rankguard.runtime.process.errors import summarize
from rankguard.runtime.trial import TOLERANCES
from rankguard.spec.deployment import Deployment
from rankguard.spec.processes import end_with_parent

SILENCE_SECONDS = 180.0  # For one kernel and tile, compiling included.
_CALLS_IN_A_GRAPH, _ROUNDS = 8, 5


class Prover:
    """For a process that has one thread and has touched no device, because it forks."""

    def __init__(self, deployment: Deployment, rank: int, device_id: int) -> None:
        self._arguments = deployment, rank, device_id
        self._worker: tuple[BaseProcess, Connection] | None = None

    def try_tile(self, kernel: str, tile: int, *, timed: bool) -> float | str:
        """The seconds that it takes, or what is wrong with it."""
        for _ in range(2):  # A kill from outside says nothing about the kernel.
            process, link = self._worker = self._worker or self._start()
            try:
                link.send((kernel, tile, timed))
                if not link.poll(SILENCE_SECONDS):
                    self.close()
                    return f"it had not finished after {SILENCE_SECONDS:g} s"
                answer, has_faulted = cast(tuple[float | str, bool], link.recv())
            except (EOFError, ConnectionError):
                process.join()
                self.close()
                if process.exitcode == -signal.SIGKILL:
                    continue
                break
            if has_faulted:
                self.close()
            return answer
        return f"the process that tried it ended with status {process.exitcode}"

    def close(self) -> None:
        if self._worker:
            (process, link), self._worker = self._worker, None
            process.kill()
            process.join()
            link.close()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("fork")
        link, workers_link = context.Pipe()
        process = context.Process(target=_work, args=(workers_link, link, *self._arguments))
        process.start()
        workers_link.close()
        return process, link


def _work(link: Connection, parents_link: Connection, deployment: Deployment, rank: int, device_id: int) -> None:
    end_with_parent()
    parents_link.close()
    card = None
    while True:
        request = link.recv()
        try:
            card = card or open_card(device_id)
            with torch.inference_mode():
                link.send((try_tile(card, deployment, rank, *request), False))
        except Exception as error:
            link.send((summarize(_root_cause(error)), not card or card.has_faulted()))


def _root_cause(error: Exception) -> Exception:
    """Triton's own error begins with a line and a column, and says no more there."""
    return _root_cause(error.__cause__) if isinstance(error.__cause__, Exception) else error


def try_tile(card: AnyCard, deployment: Deployment, rank: int, name: str, tile: int, timed: bool) -> float | str:
    torch.manual_seed(tile)  # Or a tile that writes nothing could pass on what the last one left in memory.
    kernel, twin, seconds = CATALOG[name].bound(tile), CATALOG[name].twin, 0.0
    for case in needed_kernels(deployment)[name](Cases(deployment, rank, card)):
        errors = map(relative_errors, _outcome(kernel, case), _outcome(twin, case))
        error = float(torch.stack([rows.max() for rows in errors]).max())
        if error > (allowed := TOLERANCES[deployment.dtype] + case.slack):
            size = f"by {error:.2g}, where {allowed:.2g} is allowed" if error < 1e30 else "altogether"
            return f"its result differs from its twin's {size}"
        if timed:
            seconds += _seconds(card, partial(kernel, *case.arguments()))
    return seconds


def _outcome(kernel: Kernel, case: Case) -> list[torch.Tensor]:
    arguments = case.arguments()
    return case.outcome(kernel(*arguments), *arguments)


def _seconds(card: AnyCard, call: Kernel) -> float:
    """In a graph, since a launch from Python takes longer than most kernels."""

    def calls() -> None:
        for _ in range(_CALLS_IN_A_GRAPH):
            call()

    replay, best = card.capture(calls, call), math.inf
    for _ in range(_ROUNDS):
        card.synchronize()
        began = time.perf_counter()
        replay()
        card.synchronize()
        best = min(best, time.perf_counter() - began)
    return best / _CALLS_IN_A_GRAPH
