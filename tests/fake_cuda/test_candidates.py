"""Tuning among kernels and libraries, in the real server over the stand-in driver."""

import json

import pytest

from tests.fake_cuda.test_server import FLAGS, outlives_a_kill, pids
from tests.support.quantized import quantization_config, with_dynamic_inputs
from tests.support.server import Server, wait_until
from tests.support.shapes import LLAMA_8B, QWEN3_30B_A3B

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1800)]

TUNED = ["--kernel-tuning-seconds", 1200, "--dtype", "bfloat16"]
FP8_ROWS = {"quantization_config": with_dynamic_inputs(quantization_config("compressed fp8 channel", 0))}
FP8_BLOCKS = {"quantization_config": with_dynamic_inputs(quantization_config("fp8 block", 128))}
EXPERTS = {"model_type": "qwen3_moe", "architectures": None, "num_experts": 16, "num_experts_per_tok": 4}
EXPERTS |= {"moe_intermediate_size": 128}


def launched(log, processes=("*",)):
    return {line.split()[0] for pid in processes for line in log.of("kernel", pid) + log.of("library", pid)}


def serve_through_a_kill(model, environment, *flags):
    """The ranks and the standby's."""
    with Server(model, *FLAGS, *TUNED, *flags, env=environment, wait=False) as server:
        wait_until(lambda: "serving on" in server.log() or server.process.poll() is not None, 1500)
        status = server.wait_for_standby()
        assert not status["fallbacks"]
        outlives_a_kill(server)
    return pids(status) + status["standby_pids"]


@pytest.mark.parametrize(
    ("overrides", "candidate", "rival"),
    [
        ({}, "_linear", "cuBLAS"),
        (FP8_ROWS, "scaled_gemm", "_linear"),
        (EXPERTS, "grouped_gemm", "_linear_picks"),
        (EXPERTS | FP8_ROWS, "grouped_gemm", "_linear_picks"),
        ({}, "flash", "_prefill"),
    ],
    ids=["linear", "scaled_mm", "grouped_mm", "scaled_grouped_mm", "varlen_attn"],
)
def test_a_faster_candidate_serves_unless_it_fails_its_proof(model, environment, log, overrides, candidate, rival):
    flags = "--hf-overrides", json.dumps(overrides), "--max-num-batched-tokens", 16
    for is_wrong in (True, False):
        settings = {"FAKE_CUDA_SLOW": rival, "FAKE_CUDA_WRONG": candidate * is_wrong}
        settings["FAKE_CUDA_FAST_WITH_CALL"] = candidate  # Attention's library leaves some work to its rival.
        settings["XDG_CACHE_HOME"] = f"{environment['XDG_CACHE_HOME']}-{is_wrong}"
        ranks = serve_through_a_kill(model, environment | settings, *flags)
        assert candidate in launched(log)
        assert [candidate in launched(log, [pid]) for pid in ranks] == [not is_wrong] * 2


@pytest.mark.parametrize(
    ("config", "tried"),
    [(LLAMA_8B, {"_linear", "flash"}), (QWEN3_30B_A3B | FP8_BLOCKS, {"_linear", "_linear_picks", "cuBLASLt", "flash"})],
    ids=["llama-3.1-8b", "qwen3-30b-a3b-fp8"],
)
def test_a_whole_published_shape_is_tuned_and_fails_over(model, environment, log, config, tried):
    (model / "config.json").write_text(json.dumps(config))
    serve_through_a_kill(model, environment, "--max-model-len", 4096)
    assert launched(log) >= tried
