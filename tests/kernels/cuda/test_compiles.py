import pytest

from rankguard.spec.model_shape import AttentionSpec, MlpSpec
from tests.kernels.cuda.offline import compile_for
from tests.kernels.cuda.workers import start_workers
from tests.kernels.harness import layers_of

pytestmark = pytest.mark.slow

# The most that one block may take, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
QWEN = {
    "layers": 1,
    "head_dim": 128,
    "kv_heads": 8,
    "vocab": 152_064,
    "layer_pattern": ((AttentionSpec(qkv_bias=True), MlpSpec()),),
}
QWEN_32B = QWEN | {"hidden": 5120, "heads": 40, "intermediate": 27_648}
QWEN_72B = QWEN | {"hidden": 8192, "heads": 64, "intermediate": 29_568}
FOUR_BITS = {"group_size": 128}
WINDOWED = {"layer_pattern": ((AttentionSpec(qkv_bias=True, window=4096), MlpSpec()),)}
# Two of its four products have the same sizes, which shortens the test.
SQUARE = QWEN | {"hidden": 2048, "heads": 16, "intermediate": 2048, **layers_of()}
CASES = {
    (80, "float16"): QWEN_32B | FOUR_BITS | {"cache_dtype": "int8"},
    (90, "bfloat16"): SQUARE | FOUR_BITS | {"cache_dtype": "fp8"},
    (89, "float16"): SQUARE | FOUR_BITS | {"cache_dtype": "fp8", **layers_of(head_norms=True)},
    (80, "bfloat16"): QWEN_32B | WINDOWED | {"head_dim": 80, "ranks": 3},
    (89, "bfloat16"): QWEN_72B | {"ranks": 8},
    (90, "float16"): QWEN_32B | {"head_dim": 256},
}
EVERY_PASS = {"_embed", "_add_and_norm", "_rotate_and_store", "_prefill", "_decode", "_merge", "_swiglu", "_sample"}


@pytest.fixture(scope="module")
def compiled():
    with start_workers(2) as workers:
        yield {key: workers.submit(compile_for, key[0], case | {"dtype": key[1]}) for key, case in CASES.items()}


@pytest.mark.parametrize(("arch", "dtype"), CASES)
def test_warm_up_compiles_all_that_steps_need(compiled, arch, dtype):
    kernels, compiled_later = compiled[arch, dtype].result()
    assert not compiled_later
    assert {kernel.name for kernel in kernels} >= EVERY_PASS
    for kernel in kernels:
        assert f".target sm_{arch}" in kernel.ptx
        assert kernel.shared_bytes <= SHARED_BYTES[arch], kernel.name
        assert kernel.spilled_bytes <= 256, kernel.name
        if kernel.name in ("_prefill", "_decode", "_multiply_4bit"):
            assert "mma" in kernel.ptx, f"{kernel.name} uses no tensor cores"
            assert "cp.async.cg" in kernel.ptx, f"{kernel.name} does not prefetch 16 bytes at a time"
