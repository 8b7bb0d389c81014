import json
import subprocess
import sys

import pytest

from benchmarks.gpu.client import Answer, BenchmarkError
from benchmarks.gpu.models import PARTS
from benchmarks.gpu_report import BENCHMARK, ROOT


def run_tiny(*arguments):
    """The exit status, and each result by its subject."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", *arguments]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert "\nResults\n" in run.stdout, run.stderr
    print(run.stdout)
    lines = run.stdout.partition("\nResults\n")[2].splitlines()
    return run.returncode, dict(line.split(": ", 1) for line in lines if ": " in line)


def test_bytes_and_flops_agree_with_the_published_counts_of_parameters():
    llama, moe, qwen = (PARTS[name].model for name in ("llama", "moe", "workload-b"))
    # Each published total, less its embedding, its head, its norms and biases, and the experts that a token skips.
    llama_head, moe_head, qwen_head = 128_256 * 4096, 151_936 * 2048, 152_064 * 5120
    llama_layers = 8_030_261_248 - 2 * llama_head - 65 * 4096
    moe_layers = 30_532_122_624 - 2 * moe_head - 97 * 2048 - 96 * 128 - 48 * 120 * 3 * 768 * 2048
    qwen_layers = 32_763_876_352 - 2 * qwen_head - 129 * 5120 - 64 * 7168

    assert llama.weight_bytes_per_token() == 2 * (llama_layers + llama_head)
    assert PARTS["llama-fp8-rows"].model.weight_bytes_per_token() == llama_layers + 2 * llama_head
    assert moe.weight_bytes_per_token() == 2 * (moe_layers + moe_head)
    assert PARTS["moe-fp8"].model.weight_bytes_per_token() == pytest.approx(moe_layers + 2 * moe_head, rel=0.005)
    assert qwen.weight_bytes_per_token() == qwen_layers // 128 * (64 + 2 + 0.5) + 2 * qwen_head
    assert qwen.cache_bytes(81_920) == 20 * 2**30
    pairs = sum(range(1, 2049))
    assert llama.prompt_flops(2048) == 2 * llama_layers * 2048 + 32 * 2 * 2 * 4096 * pairs
    assert moe.prompt_flops(2048) == 2 * moe_layers * 2048 + 48 * 2 * 2 * 4096 * pairs


def test_the_client_counts_tokens_and_not_chunks():
    usage = {"completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 0}}
    events = [{"choices": [{"text": "w1 w22"}]}, {"choices": [{"text": " w3"}]}, {"choices": [], "usage": usage}]
    lines = [b"data: %b\n\n" % data for data in (*(json.dumps(event).encode() for event in events), b"[DONE]")]

    def parsed(lines):
        answer = Answer([1], 3)
        chunks = b"".join(b"%x\r\n%b\r\n" % (len(line), line) for line in lines)
        for byte in b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks:
            answer.data_received(bytes([byte]))
        answer.parse()
        return answer

    first, second, third = parsed(lines).times
    assert first == second < third
    with pytest.raises(BenchmarkError, match="has 1 of 3 tokens"):
        parsed(lines[1:])
    with pytest.raises(BenchmarkError, match="cut after 3 tokens"):
        parsed(lines[:-1])


@pytest.mark.slow
def test_it_measures_at_toy_sizes():
    status, results = run_tiny("--parts", "llama", "llama-fp8-blocks", "workload-b", "--skip", "relaunch")
    assert status == 0
    assert "of the bandwidth" in results["llama one"] and "transformers" in results["llama one"]
    assert "of the FP8 matmul rate" in results["llama-fp8-blocks prompts"]
    assert "times bfloat16's" in results["llama-fp8-blocks many-long"]
    for subject in ("llama kill", "llama freeze", "llama hang", "workload-b long-prompt"):
        assert "0 recomputed" in results[subject] and "none lost" in results[subject]


@pytest.mark.slow
def test_it_goes_on_past_a_failure():
    """With the report's own arguments, and a context that only some of the loads fit in."""
    status, results = run_tiny(*BENCHMARK, "--max-model-len", "48")
    assert status == 1
    failed = [subject for subject, result in results.items() if result.startswith("FAILED")]
    assert failed == ["llama prompts", "llama kill"]
    assert "output tokens a second" in results["llama many"]
