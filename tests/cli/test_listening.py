import socket

import pytest

from rankguard.cli.listening import listen
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.schema import Settings


def reached_at(host):
    reached = []
    with listen(Settings(host=host, port=0)) as listener:
        for address, family in (("127.0.0.1", socket.AF_INET), ("::1", socket.AF_INET6)):
            with socket.socket(family) as client:
                if client.connect_ex((address, listener.getsockname()[1])) == 0:
                    reached.append(address)
    return reached


@pytest.mark.parametrize(
    ("host", "addresses"),
    [
        ("::", ["127.0.0.1", "::1"]),
        ("[::]", ["127.0.0.1", "::1"]),
        ("0:0::0", ["127.0.0.1", "::1"]),
        ("::1", ["::1"]),
        ("0.0.0.0", ["127.0.0.1"]),
        ("", ["127.0.0.1"]),
    ],
)
def test_the_host_says_which_families_are_answered(host, addresses):
    assert reached_at(host) == addresses


def test_a_name_with_both_families_answers_on_ipv4(monkeypatch):
    """`localhost` often lists ::1 first, even where IPv6 is turned off."""
    both = [socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0] for address in ("::1", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: both)
    assert reached_at("localhost") == ["127.0.0.1"]


def test_a_host_without_ipv6_gets_one_line(monkeypatch):
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: False)
    with pytest.raises(SetupError, match="cannot listen on --host :: "):
        reached_at("::")
