from pathlib import Path

import pytest

from rankguard.cli import gateway
from rankguard.cli.options import Parser, given_flags
from rankguard.spec.errors import SetupError
from rankguard.spec.settings.gateway import GATEWAY_SETTINGS, gather_gateway_settings
from rankguard.spec.settings.values import flag_of


@pytest.fixture(autouse=True)
def no_keys_in_the_environment(monkeypatch):
    for name in ("RANKGUARD_API_KEY", "VLLM_API_KEY", "RANKGUARD_REPLICA_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def read(line):
    gateway.configure(parser := Parser())
    arguments = parser.parse_args(line.split())
    return gather_gateway_settings(given_flags(arguments, GATEWAY_SETTINGS), arguments.config)


def test_replicas_as_people_write_them(tmp_path):
    (file := tmp_path / "c.yaml").write_text("Replica:\r\n  - a:1\r\n  - HTTPS://b/v1/\r\nport: 9\r\n")
    lines = ("--replica a:1 https://b", "--replica http://a:1/ --replica https://b,a:1", f"--config {file}")
    assert {read(line).replica for line in lines} == {("http://a:1", "https://b")}


def test_the_replicas_key_defaults_to_the_first_and_is_never_shown(monkeypatch):
    assert read("--replica a").replica_api_key is None
    assert read("--replica a --api-key one two").replica_api_key == "one"
    monkeypatch.setenv("RANKGUARD_REPLICA_API_KEY", "hunter2")
    settings = read("--replica a --api-key one")
    assert settings.replica_api_key == "hunter2" and "hunter2" not in repr(settings)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no replica was given"),
        ("--replica ftp://a", "has the form"),
        ("--replica http://me:hunter2@a", "has the form"),
        ("--replica a:port", "is not a URL"),
        ("--replica a --replica-api-key hunter2é", "printable ASCII"),
        ("--replica a --replica-api-key a hunter2", "an argument too many"),
        ("--replica a --ssl-keyfile k", "needs --ssl-certfile"),
        ("--replica a --dtype half", "unknown flag --dtype"),
    ],
)
def test_a_wrong_setting_is_named(line, message):
    with pytest.raises(SetupError, match=message) as caught:
        read(line)
    assert "hunter2" not in str(caught.value)


def test_the_docs_have_every_setting():
    page = (Path(__file__).parents[2] / "docs/gateway.md").read_text()
    assert [name for name in GATEWAY_SETTINGS if f"`{flag_of(name)}`" not in page] == []
