"""Finds out whether a card is sound, and whether its memory can be trusted to outlive a rank. Never run on a GPU."""

import os
import select
import signal
import socket
import time
from typing import NoReturn

import torch
from msgspec.structs import replace

from rankguard.kernels.cuda.progress import keep_counting
from rankguard.runtime.cuda.card import AnyCard, open_card
from rankguard.runtime.process.errors import summarize
from rankguard.spec.deployment import DeviceReport

_WORDS = 2**16  # The first is the writer's counter, and each other one holds its own index.
_COUNT_LIMIT = 2**26  # A kernel that outlives its process still ends, in about a minute.
_WRITER_SECONDS = 60
_MESSAGE_BYTES = 4096
_WATCH_SECONDS = 0.1


def survey(device_id: int) -> DeviceReport:
    """This forks, so it needs a throwaway process that has one thread and has touched no device."""
    link, writers_link = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not (writer := os.fork()):
        link.close()
        _write_until_killed(device_id, writers_link)
    writers_link.close()
    with link:
        try:
            card = open_card(device_id)
            _check_arithmetic(card)
            report = card.report()
            written = report.memory_problem or _await_writing(card, link)
        finally:
            os.kill(writer, signal.SIGKILL)
            os.waitpid(writer, 0)
    return replace(report, memory_problem=written if isinstance(written, str) else _problem_after_kill(card, written))


def _check_arithmetic(card: AnyCard) -> None:
    matrix = torch.arange(64.0 * 64).view(64, 64) % 7  # Small integers, so the product is exact.
    if not torch.equal((matrix.to(card.device) @ matrix.to(card.device)).cpu(), matrix @ matrix):
        raise RuntimeError("the card multiplies matrices wrongly")


def _write_until_killed(device_id: int, link: socket.socket) -> NoReturn:
    """Plays a rank that dies in mid-kernel. Sends its memory's descriptor, and then any error."""
    try:
        signal.alarm(_WRITER_SECONDS)
        # Wait for the parent's check, since a card in exclusive mode admits only the first process.
        if link.recv(1):
            card = open_card(device_id)
            region = card.create_region(8 * _WORDS)
            assert region.descriptor is not None
            words = region.data.view(torch.int64).copy_(torch.arange(_WORDS))
            card.synchronize()
            socket.send_fds(link, [b"."], [region.descriptor])
            keep_counting(words, _COUNT_LIMIT)
            card.synchronize()
    except Exception as error:
        link.send(summarize(error).encode())
    finally:
        os._exit(1)


def _await_writing(card: AnyCard, link: socket.socket) -> int | str:
    """Returns the descriptor of the writer's memory once its kernel is running, or a text that says what went wrong."""
    try:
        link.send(b".")
        message, descriptors, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, 1)
        if descriptors:
            words = card.map_region(descriptors[0], 8 * _WORDS, writable=True).data.view(torch.int64)
            while not select.select([link], [], [], 0.01)[0]:
                if int(words[0]):
                    return descriptors[0]
            message = link.recv(_MESSAGE_BYTES)
    except (OSError, RuntimeError) as error:
        return f"memory could not be shared between two processes ({summarize(error)})"
    return f"the process that was to write to it failed ({message.decode() or 'it died, or took too long'})"


def _problem_after_kill(card: AnyCard, descriptor: int) -> str | None:
    """Checks the killed writer's memory, mapped afresh and read-only as the next group would map it."""
    try:
        words = card.map_region(descriptor, 8 * _WORDS, writable=False).data.view(torch.int64)
    except RuntimeError as error:
        return f"a killed process's memory could not be mapped ({summarize(error)})"
    before = words.to("cpu", copy=True)
    time.sleep(_WATCH_SECONDS)
    if not torch.equal(before[1:], torch.arange(1, _WORDS)) or int(before[0]) <= 0:
        return "a killed process's memory lost its content"
    if int(before[0]) >= _COUNT_LIMIT or not torch.equal(words.cpu(), before):
        return "a killed process's kernel went on writing"
    return None
