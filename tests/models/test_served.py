"""Models and launch settings, through the real command."""

import json
import os
import subprocess
import sys

import pytest

from rankguard.cli.main import main
from tests.support import reference
from tests.support.checkpoints import write_checkpoint
from tests.support.prompts import prompt
from tests.support.server import COMMAND, Server, completion_body

pytestmark = pytest.mark.slow

LENGTH = 160
BLOCK_BYTES = 32 * 2 * 2 * 2 * 32 * 4  # Tokens, layers, keys and values, a rank's KV heads, head_dim, float32.
SMALLEST_CACHE = (LENGTH // 32 + 1) * BLOCK_BYTES
YARN = {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4096}
SECOND_END_TOKEN = 77
CONFIG = f"""\
tensor-parallel-size: 2
standby: false
enable-prefix-caching: false
seed: 0
served-model-name: [a, b]
max-model-len: {LENGTH}
kv-cache-memory-bytes: {SMALLEST_CACHE}
hf-overrides:
  rope_scaling: {YARN}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model, the same with the overrides written into it, and a config file."""
    root = tmp_path_factory.mktemp("served")
    how = {"family": "qwen3", "quantization": "gptq", "tie_word_embeddings": True, "shard_size": "300KB"}
    write_checkpoint(root / "model", **how)
    write_checkpoint(root / "overridden", **how, rope_scaling=YARN)
    generation = {"eos_token_id": [2, SECOND_END_TOKEN], "temperature": 0.9, "top_k": 1}
    (root / "model/generation_config.json").write_text(json.dumps(generation))
    (root / "launch.yaml").write_text(CONFIG)
    return root


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder / "model", f"--config={folder / 'launch.yaml'}") as server:
        yield server
        assert server.client.get("/health").status_code == 200 and server.status()["incidents"] == []


def complete(server, body):
    return server.client.post("/v1/completions", json=body).raise_for_status().json()


def assert_as_planned(server, capsys, *arguments):
    assert main(["plan", *map(str, arguments), "--device", "cpu", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["ranks"]
    for plan, held in zip(planned, server.status()["ranks"], strict=True):
        assert plan["weight_bytes"] == pytest.approx(held["weight_bytes"], rel=0.02)
        assert plan["cache_bytes"] == pytest.approx(held["cache_bytes"], rel=0.02)


def test_the_smallest_cache_serves_a_full_request_and_one_behind_it(server, folder):
    asked = [(prompt(100, 0), LENGTH - 100), (prompt(5, 1), 8)]
    streams = [server.stream(*request) for request in asked]
    expected = [reference.greedy(folder / "overridden", *request) for request in asked]
    assert [stream.finish() for stream in streams] == expected
    assert expected[0] != reference.greedy(folder / "model", *asked[0])


def test_switches_that_the_file_turns_off_are_off(server):
    assert server.status()["standby"] == "off"
    usages = [complete(server, completion_body(prompt(100, 2), 1))["usage"] for _ in range(2)]
    assert not (usages[1].get("prompt_tokens_details") or {}).get("cached_tokens")


def test_both_names_answer_and_are_listed(server):
    assert [model["id"] for model in server.client.get("/v1/models").json()["data"]] == ["a", "b"]
    assert server.complete([5, 6], 4, model="a") == server.complete([5, 6], 4, model="b")


def test_generation_config_gives_defaults_and_a_second_end_token(server):
    assert server.complete([5, 6], 20, temperature=None) == server.complete([5, 6], 20)
    forced = completion_body([5, 6], 6, logit_bias={SECOND_END_TOKEN: 100})
    stopped, ignored = (complete(server, forced | {"ignore_eos": ignore})["choices"][0] for ignore in (False, True))
    assert (stopped["finish_reason"], stopped["token_ids"]) == ("stop", [SECOND_END_TOKEN])
    assert (ignored["finish_reason"], ignored["token_ids"]) == ("length", [SECOND_END_TOKEN] * 6)


def test_the_plan_is_what_a_4_bit_server_holds(server, folder, capsys):
    assert_as_planned(server, capsys, folder / "model", "--config", folder / "launch.yaml")


def test_the_plan_is_what_a_real_shape_with_dummy_weights_holds(real_model, capsys):
    flags = ["-tp", 2, "--load-format", "dummy", "--kv-cache-dtype", "int8", "--max-num-seqs", 4, "--no-standby"]
    with Server(real_model, *flags) as server:
        assert_as_planned(server, capsys, real_model, *flags)
        assert len(server.complete([5, 6], 2)) == 2 and server.status()["incidents"] == []


def refusal(*arguments):
    done = subprocess.run(
        [*COMMAND, "serve", *map(str, arguments), "--port", "0"], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    return [line for line in done.stderr.splitlines() if " INFO " not in line]


def test_a_smaller_cache_is_refused_at_the_start(folder):
    lines = refusal("--config", folder / "launch.yaml", folder / "model", "--kv-cache-memory-bytes", SMALLEST_CACHE - 1)
    assert len(lines) == 1 and f"it would fit with --kv-cache-memory-bytes {SMALLEST_CACHE}" in lines[0]


def test_a_damaged_checkpoint_is_refused_by_name(tmp_path):
    write_checkpoint(tmp_path, tie_word_embeddings=True)
    (line,) = refusal(tmp_path, "--hf-overrides", '{"tie_word_embeddings": false}')
    assert "lacks the tensor lm_head.weight" in line
    os.truncate(tmp_path / "model.safetensors", 500_000)
    (line,) = refusal(tmp_path)
    assert "model.safetensors is truncated" in line


def test_what_only_a_rank_finds_is_not_retried(tmp_path):
    file = write_checkpoint(tmp_path, quantization="gptq") / "model.safetensors"
    in_order = b"".join(group.to_bytes(4, sys.byteorder) for group in (0, 1, 1))
    file.write_bytes(file.read_bytes().replace(in_order, in_order[4:] + in_order[:4], 1))
    lines = refusal(tmp_path, "-tp", 2)
    assert [line for line in lines if "g_idx is out of order" in line] == lines[-1:]
