import pytest
import torch

from rankguard.rpc.messages import Inject, LastingFaults
from rankguard.runtime.cpu.device import CpuDevice
from rankguard.runtime.known_answer import KnownAnswer, WrongArithmeticError, time_exact_product
from rankguard.runtime.process.faults import Faults
from rankguard.runtime.self_check import SingleRankCollectives, make_deployment, random_decoder, standalone_launch
from rankguard.spec.model_shape import AttentionSpec, DeltaNet, LinearAttentionSpec, MlpSpec

SHAPES = {
    "plain": {},
    "one position": {"max_model_len": 1},
    "windows": {"layers": 4, "layer_pattern": ((AttentionSpec(), MlpSpec()), (AttentionSpec(window=8), MlpSpec()))},
    "states": {
        "layer_pattern": ((LinearAttentionSpec(), MlpSpec()), (AttentionSpec(), MlpSpec())),
        "delta_net": DeltaNet(key_heads=2, value_heads=4, key_dim=16, value_dim=16, taps=4),
    },
}


def on_cpu(deployment, **lasting):
    launch = standalone_launch(deployment)
    faults = Faults(launch, None, None, None)
    faults.inject(Inject(0, LastingFaults(**lasting)))
    return CpuDevice(launch, None), faults.on_device


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_answer_depends_on_the_arithmetic_and_not_on_old_memory_or_the_number_of_threads(monkeypatch, shape, dtype):
    deployment, empty = make_deployment(dtype=dtype, **SHAPES[shape]), torch.empty

    def answers(filler, threads, **lasting):
        device, with_faults = on_cpu(deployment, **lasting)
        device.threads, decoder = threads, random_decoder(deployment, 0, device.packing)
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", lambda *size, **options: empty(*size, **options).fill_(filler))
            check = KnownAnswer(deployment, 0, device, decoder)
        return {check.compute(with_faults, lambda: None).digest for _ in range(3)}

    (known,) = answers(0, 1)
    assert answers(255, 3) == {known}
    assert known not in answers(0, 1, wrong_arithmetic=True)


def test_the_exact_product_finds_one_wrong_value():
    def spoil(product):
        product[200, 17] += 1e-3

    deployment = make_deployment()
    device, with_faults = on_cpu(deployment)
    assert time_exact_product(deployment, device, with_faults) > 0
    with pytest.raises(WrongArithmeticError):
        time_exact_product(deployment, device, lambda _: SingleRankCollectives(spoil))
