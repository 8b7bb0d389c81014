"""What someone without the key can send to one of our own sockets on loopback."""

import random
import socket
from contextlib import suppress

import zmq
from zmq.utils.monitor import recv_monitor_message

SIGNATURE = b"\xff" + bytes(8) + b"\x7f"
REFUSALS = (
    zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


def greeting(mechanism):
    return SIGNATURE + b"\x03\x01" + mechanism.ljust(20, b"\0") + bytes(32)


def frame(payload, flags=0):
    return bytes([flags | 2]) + len(payload).to_bytes(8) + payload


def malformed(payload):
    """Byte streams, of which some try to get `payload` through by way of an older protocol or a weaker mechanism."""
    noise = random.Random(0)
    old_frame = b"\xff" + (len(payload) + 1).to_bytes(8) + b"\0" + payload
    ready = frame(b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER", flags=4)
    curve = greeting(b"CURVE")
    yield from [b"", b"GET / HTTP/1.1\r\n\r\n", SIGNATURE, curve]
    yield b"\x01\0" + old_frame  # ZMTP 1.0.
    yield SIGNATURE + b"\x01\x05" + b"\0\0" + frame(payload)  # ZMTP 2.0.
    yield greeting(b"NULL") + ready + frame(payload)
    yield greeting(b"PLAIN") + frame(b"\x05HELLO\0\0", flags=4) + frame(payload)
    yield curve + ready + frame(payload)
    yield curve + b"\x06" + b"\xff" * 8  # A command of 2**64 - 1 bytes.
    for size in (0, 1, 193, 194, 195, 5000):
        yield curve + frame(b"\x05HELLO" + (b"\x01\0" + noise.randbytes(size))[:size], flags=4)
    for _ in range(100):
        yield noise.choice([b"", SIGNATURE, curve]) + noise.randbytes(noise.randrange(1, 600))


def send_bytes(endpoint, stream):
    """Returns once the other end has closed, and so has dealt with them."""
    with dial(endpoint) as connection, suppress(ConnectionError):
        connection.sendall(stream)
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        while connection.recv(1 << 16):
            pass


def dial(endpoint):
    scheme, _, place = endpoint.partition("://")
    if scheme == "tcp":
        host, _, port = place.partition(":")
        return socket.create_connection((host, int(port)), timeout=30)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(30)
    connection.connect(place.replace("@", "\0"))
    return connection


def is_admitted(endpoint, payload, server_key=None):
    """Whether a client with fresh keys of its own, or with none, completes the handshake."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 0
        if server_key:
            client.curve_serverkey = server_key
            client.curve_publickey, client.curve_secretkey = zmq.curve_keypair()
        with client.get_monitor_socket(REFUSALS | zmq.EVENT_HANDSHAKE_SUCCEEDED) as events:
            client.connect(endpoint)
            with suppress(zmq.Again):
                client.send(payload, zmq.NOBLOCK)
            assert events.poll(30_000)
            event = recv_monitor_message(events)["event"]
            client.disable_monitor()
    return event == zmq.EVENT_HANDSHAKE_SUCCEEDED
