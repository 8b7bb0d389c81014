"""Short runs of benchmarks/workloads.py, which checks the lengths, the incident and every token itself."""

import pytest

from benchmarks.workloads import long_chats, long_prompts

pytestmark = pytest.mark.slow


def test_five_chats_on_eight_ranks_outlive_a_hung_one(tmp_path):
    assert long_chats(tmp_path, tokens_in=300, tokens_out=500)["tokens"] == 2500


def test_long_prompts_on_awq_outlive_a_kill_during_the_prefill(tmp_path):
    assert long_prompts(tmp_path, tokens_in=8192, slowdown=30)["tokens"] == 300
