"""The part of `rankguard doctor` that uses the devices, and prints one line of JSON for each finding.

This process only forks and listens, so a check that crashes or hangs becomes a finding too.
"""

import multiprocessing
import os
import socket
import sys
from collections.abc import Callable, Generator, Iterator
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any

import msgspec
import torch

from rankguard.runtime.process.errors import summarize
from rankguard.spec.kernel_choices import NVLS
from rankguard.spec.memory.memfd import memfd_create
from rankguard.spec.model_shape import DType
from rankguard.spec.processes import end_with_parent
from rankguard.tools.doctor import checks
from rankguard.tools.doctor.messages import Examination, Finding, Group

Checks = Callable[[], Iterator[Any]]

SILENCE_SECONDS = 300


def examine(examination: Examination) -> Iterator[Finding | Group]:
    group = None
    for answer in _in_children("device", {"this host": partial(_choose_group, examination)}):
        if isinstance(answer, Group):
            group = answer
        else:
            yield answer
    if group is None:
        return
    cards = group.device_ids if group.device == "cuda" else (0,)
    surveys = {f"{group.device}:{card}": partial(checks.survey_device, group.device, card) for card in cards}
    sound = True
    for subject, survey in surveys.items():
        for finding in _in_children("device", {subject: survey}):
            sound &= finding.passed is not False or finding.check != "device"
            yield finding
    if not sound:
        return
    yield group
    findings = _check_ranks(group, examination.dtype)
    if (first := next(findings)).check == "rank" and group.device == "cuda" and len(set(group.device_ids)) > 1:
        findings.close()
        yield Finding(NVLS, first.subject, None, f"connecting again without it, as a server would: {first.detail}")
        os.environ["NCCL_NVLS_ENABLE"] = "0"
        yield from _check_ranks(group, examination.dtype)
    else:
        yield first
        yield from findings


def _check_ranks(group: Group, dtype: DType) -> Generator[Finding, None, None]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        on_cards = group.device == "cuda"
        rendezvous = (listener.fileno(), listener.getsockname()) if on_cards else (memfd_create("rankguard"), None)
        check = partial(checks.check_rank, group, dtype, *rendezvous)
        yield from _in_children("rank", {f"rank {rank}": partial(check, rank) for rank in range(len(group.device_ids))})


def _choose_group(examination: Examination) -> Iterator[Group]:
    cards = 0 if examination.device == "cpu" else torch.cuda.device_count()
    if examination.device != "cuda" and not cards:
        yield Group("cpu", tuple(range(max(examination.ranks, 2))))
        return
    device_ids = examination.device_ids or tuple(range(max(cards, examination.ranks)))
    yield Group("cuda", device_ids[: max(examination.ranks, 2)])


def _in_children(check: str, jobs: dict[str, Checks]) -> Iterator[Any]:
    """Runs each job in its own process, and yields its answers. A failure ends the rest, which may wait for it."""
    context = multiprocessing.get_context("fork")
    running: dict[Any, tuple[str, Any]] = {}
    for subject, job in jobs.items():
        reader, writer = context.Pipe(duplex=False)
        child = context.Process(target=_report, args=(job, writer))
        child.start()
        writer.close()
        running[reader] = subject, child
    try:
        while running:
            ready: list[Any] = wait(list(running), SILENCE_SECONDS)
            if not ready:
                subjects = ", ".join(subject for subject, _ in running.values())
                yield Finding(check, subjects, False, f"silent for {SILENCE_SECONDS} s")
                return
            subject, child = running[ready[0]]
            try:
                answer = ready[0].recv_bytes()
            except EOFError:
                child.join()
                del running[ready[0]]
                answer = msgspec.json.encode(f"ended with status {child.exitcode}") if child.exitcode else b"null"
            if isinstance(message := msgspec.json.decode(answer, type=Finding | Group | str | None), str):
                yield Finding(check, subject, False, message)
                return
            if message is not None:
                yield message
    finally:
        for _, child in running.values():
            child.kill()
            child.join()


def _report(job: Checks, writer: Connection) -> None:
    end_with_parent()
    try:
        with torch.inference_mode():
            for message in job():
                writer.send_bytes(msgspec.json.encode(message))
    except Exception as error:
        writer.send_bytes(msgspec.json.encode(summarize(error)))
    os._exit(0)  # Tearing a communicator down can block.


def main() -> None:
    findings = os.dup(1)
    os.dup2(2, 1)  # NCCL and Gloo print to standard output.
    for message in examine(msgspec.json.decode(sys.argv[1], type=Examination)):
        os.write(findings, msgspec.json.encode(message) + b"\n")


if __name__ == "__main__":
    main()
