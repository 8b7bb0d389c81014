"""Messages between a keeper and the processes on its host. They travel on Unix sockets, with descriptors attached."""

import socket
from typing import Literal

import msgspec
from msgspec import Struct

from rankguard.rpc.messages import Launch
from rankguard.spec.deployment import DeviceReport

MAX_MESSAGE_BYTES = 1 << 16
MAX_DESCRIPTORS = 8

Descriptors = dict[str, int]


class RunRank(Struct, tag=True):
    """To the zygote, with `link`, `lifeline` and `stacks`, and any of `rendezvous`, `weights` and `cache`."""

    launch: Launch
    layout_version: str  # Of the files on this host when its keeper started.


class RunSurvey(Struct, tag=True):
    """To the zygote, with `link`, `lifeline` and `stacks`."""

    device: Literal["auto", "cpu", "cuda"]
    device_id: int
    device_lost: bool  # An injected fault.


class Forked(Struct, tag=True):
    pid: int


class Keep(Struct, tag=True):
    """From a rank, with memory that is complete. The keeper answers with an empty one once it holds it."""


class Surveyed(Struct, tag=True):
    report: DeviceReport | None
    problem: str = ""


Job = RunRank | RunSurvey
Message = RunRank | RunSurvey | Forked | Keep | Surveyed
_decoder = msgspec.msgpack.Decoder(tuple[Message, list[str]])


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(link: socket.socket, message: Message, descriptors: Descriptors | None = None) -> None:
    descriptors = descriptors or {}
    socket.send_fds(link, [msgspec.msgpack.encode((message, list(descriptors)))], list(descriptors.values()))


def receive(link: socket.socket) -> tuple[Message | None, Descriptors]:
    """The message is None once the other end is gone."""
    try:
        payload, attached, _, _ = link.recvmsg(
            MAX_MESSAGE_BYTES, socket.CMSG_SPACE(4 * MAX_DESCRIPTORS), socket.MSG_CMSG_CLOEXEC
        )
    except ConnectionResetError:
        return None, {}
    if not payload:
        return None, {}
    message, names = _decoder.decode(payload)
    numbers = [number for _, _, data in attached for number in memoryview(data).cast("i")]
    return message, dict(zip(names, numbers, strict=True))
