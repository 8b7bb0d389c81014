"""The checks that CI interprets, on a real card."""

import os

import pytest

from rankguard.spec.weight_formats import Awq
from tests.kernels.cuda import checks
from tests.kernels.cuda.workers import start_workers

pytestmark = pytest.mark.gpu

LLAMA_LIKE = {"layers": 1, "hidden": 1024, "heads": 8, "kv_heads": 2, "head_dim": 128, "max_model_len": 9000}
LONG = [[(0, start, start + 1500)] for start in range(0, 7500, 1500)] + [[(0, 7500, 7501), (1, 0, 1), (2, 0, 300)]]
# Not every tile fits every card, and benchmarks/gpu_kernels.py tries them all.
CASES = {name: case for name, case in checks.CASES.items() if "every tile" not in name} | {
    "reference: a long context": (checks.matches_reference, LLAMA_LIKE | {"dtype": "bfloat16", "steps": LONG}),
    "reference: a long context in int8": (
        checks.matches_reference,
        LLAMA_LIKE
        | {"dtype": "float16", "cache_dtype": "int8", "weight_format": Awq(128), "intermediate": 512, "steps": LONG},
    ),
    "proof at a real head size": (checks.passes_the_proof, LLAMA_LIKE | {"dtype": "bfloat16", "ranks": 2}, False),
    "sampler, a whole vocabulary": (checks.samples_like_reference, 152_064),
}


@pytest.fixture(scope="module")
def outcomes():
    """Compiling takes most of the time, so the cases run side by side. It also keeps CUDA out of pytest's process."""
    with start_workers(min(12, len(os.sched_getaffinity(0)))) as workers:
        has_fp8 = workers.submit(checks.has_fp8).result()
        yield {name: workers.submit(checks.run, *case) for name, case in CASES.items() if has_fp8 or "fp8" not in name}


@pytest.mark.parametrize("name", CASES)
def test_check(outcomes, name):
    if name not in outcomes:
        pytest.skip("fp8 needs sm_89 or later")
    outcomes[name].result()


def test_memory_outlives_a_killed_writer():
    with start_workers() as worker:
        worker.submit(checks.memory_is_found_lasting).result()
