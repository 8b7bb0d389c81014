import pytest

from rankguard.supervisor.recovery import policy
from tests.simulator.invariants import CheckedPolicy


@pytest.fixture(autouse=True)
def check_invariants(monkeypatch):
    """Every simulated server's recovery is checked after each event."""
    checked = CheckedPolicy(policy.first_state, policy.decide, policy.step_rules)
    for name in ("first_state", "decide", "step_rules"):
        monkeypatch.setattr(policy, name, getattr(checked, name))
