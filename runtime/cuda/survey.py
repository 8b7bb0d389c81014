"""Finds out whether a card is sound, and whether its memory can be trusted to outlive a rank. Never run on a GPU."""

import os
import signal
import socket
import time
from typing import NoReturn

import torch
from msgspec.structs import replace

from rankguard.kernels.cuda.progress import keep_counting
from rankguard.runtime.cuda.card import AnyCard, open_card
from rankguard.spec.deployment import DeviceReport

_WORDS = 2**16  # The first is the writer's counter, and each other one holds its own index.
_COUNT_LIMIT = 2**26  # A kernel that outlives its process still ends, in about a minute.
_WRITER_SECONDS = 60
_WATCH_SECONDS = 0.1


def survey(device_id: int) -> DeviceReport:
    """For a throwaway process that has one thread and has touched no device, because it forks."""
    link, writers_link = socket.socketpair()
    if not (writer := os.fork()):
        link.close()
        _write_until_killed(device_id, writers_link)
    writers_link.close()
    with link:
        try:
            card = open_card(device_id)
            _check_arithmetic(card)
            report = card.report()
            descriptor = _await_writing(card, link) if report.lasting_memory else None
        finally:
            os.kill(writer, signal.SIGKILL)
            os.waitpid(writer, 0)
    return replace(report, lasting_memory=descriptor is not None and _survived_and_still(card, descriptor))


def _check_arithmetic(card: AnyCard) -> None:
    matrix = torch.arange(64.0 * 64).view(64, 64) % 7  # Small integers, so the product is exact.
    if not torch.equal((matrix.to(card.device) @ matrix.to(card.device)).cpu(), matrix @ matrix):
        raise RuntimeError("the card multiplies matrices wrongly")


def _write_until_killed(device_id: int, link: socket.socket) -> NoReturn:
    """Plays a rank that dies in mid-kernel. If anything fails here, the other side finds the link closed."""
    try:
        signal.alarm(_WRITER_SECONDS)
        # It waits its turn, since a card in exclusive mode admits only the first process.
        if link.recv(1):
            card = open_card(device_id)
            region = card.create_region(8 * _WORDS)
            assert region.descriptor is not None
            words = region.data.view(torch.int64).copy_(torch.arange(_WORDS))
            card.synchronize()
            socket.send_fds(link, [b"."], [region.descriptor])
            keep_counting(words, _COUNT_LIMIT)
            card.synchronize()
    finally:
        os._exit(1)


def _await_writing(card: AnyCard, link: socket.socket) -> int | None:
    """The writer's memory, once its kernel is seen to be running."""
    try:
        link.send(b".")
        _, descriptors, _, _ = socket.recv_fds(link, 1, 1)
        if not descriptors:
            return None
        words = card.map_region(descriptors[0], 8 * _WORDS, writable=True).data.view(torch.int64)
    except (OSError, RuntimeError):
        return None
    link.settimeout(0.01)
    while not int(words[0]):
        try:
            link.recv(1)
        except TimeoutError:
            continue
        return None
    return descriptors[0]


def _survived_and_still(card: AnyCard, descriptor: int) -> bool:
    """Maps it afresh and read-only, as the next group would."""
    try:
        words = card.map_region(descriptor, 8 * _WORDS, writable=False).data.view(torch.int64)
    except RuntimeError:
        return False
    before = words.to("cpu", copy=True)
    time.sleep(_WATCH_SECONDS)
    intact = torch.equal(before[1:], torch.arange(1, _WORDS))
    return intact and 0 < int(before[0]) < _COUNT_LIMIT and torch.equal(words.cpu(), before)
