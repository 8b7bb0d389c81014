from contextlib import ExitStack

import pytest

from rankguard.api import relay
from rankguard.gateway import forwarding
from tests.api.conftest import marked_model, plain_model  # noqa: F401
from tests.api.scripted import ScriptedServer
from tests.gateway.support import Wire

REPLICA_KEY = "the-replicas-own"
PARSERS = {"enable_auto_tool_choice": True, "tool_call_parser": "hermes", "reasoning_parser": "qwen3"}


@pytest.fixture(scope="package")
def _replicas(marked_model):  # noqa: F811
    """The second has another template and other defaults, as a newer release may."""
    others = {"chat_template": "Today: {{ messages[0].content }}", "override_generation_config": {"temperature": 0.5}}
    with (
        ScriptedServer(marked_model, api_key=REPLICA_KEY, **PARSERS) as first,
        ScriptedServer(marked_model, api_key=REPLICA_KEY, **PARSERS, **others) as second,
    ):
        for replica in (first, second):
            replica.http.headers["authorization"] = f"Bearer {REPLICA_KEY}"
        yield first, second


@pytest.fixture
def replicas(_replicas, monkeypatch):
    for module in (relay, forwarding):
        monkeypatch.setattr(module, "HEARTBEAT_SECONDS", 0.01)
    for replica in _replicas:
        replica.say("Hello there, all")
        replica.service.files_checksum = 1
    return _replicas


@pytest.fixture
def wires(replicas):
    with ExitStack() as stack:
        yield [stack.enter_context(Wire(replica.port)) for replica in replicas]
