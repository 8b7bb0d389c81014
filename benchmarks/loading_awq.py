"""The host's time to load Qwen2.5-32B-AWQ for a GPU, on one core and on each doubling of them.

python -m benchmarks.loading_awq

It writes an eighth of such a checkpoint (2.4 GB), which the page cache holds. Host memory stands in for the card's.
"""

import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from rankguard.kernels.cuda.matrices import CudaPacking
from rankguard.runtime.weights.loader import load_weights
from rankguard.spec.weight_formats import Awq
from rankguard.tools.doctor.failover import write_dummy_model
from tests.models.in_process import HostDevice, deployment_of
from tests.support.quantized import quantization_config

PARTS, HIDDEN, INTERMEDIATE, KEYS = 8, 5120, 27_648, 1024
LAYERS, VOCAB = 64 // PARTS, 152_064 // PARTS
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEYS, HIDDEN),
    "self_attn.v_proj": (KEYS, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}


def write_checkpoint(folder):
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE, "vocab_size": VOCAB, "num_hidden_layers": LAYERS}
    write_dummy_model(folder, num_attention_heads=40, num_key_value_heads=8, head_dim=128, **sizes)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": quantization_config("awq", 128)}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"{name}.weight": torch.ones(VOCAB, HIDDEN).half() for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = torch.ones(HIDDEN).half()
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = torch.ones(HIDDEN).half()
        for name, size in PROJECTIONS.items():
            for part, (dimensions, types) in Awq(128).tensors(*size).items():
                dtype = torch.int32 if "I32" in types else torch.float16
                tensors[f"{layer}.{name}.{part}"] = torch.ones(dimensions, dtype=dtype)
    save_file(tensors, folder / "model.safetensors")


class CardInHostMemory(HostDevice):
    def seal_region(self, region):
        """A CPU rank would now copy it all into huge pages, which a GPU rank does not."""


def seconds_to_load(deployment):
    if not (child := os.fork()):  # A region's mapping lasts as long as its process.
        load_weights(deployment, 0, CardInHostMemory(CudaPacking("float16")), None, lambda share: None)
        os._exit(0)
    began = time.monotonic()
    assert os.waitpid(child, 0)[1] == 0
    return time.monotonic() - began


def main():
    torch.set_num_threads(1)
    cores = sorted(os.sched_getaffinity(0))
    weights = LAYERS * sum(outputs * inputs for outputs, inputs in PROJECTIONS.values()) + 2 * VOCAB * HIDDEN
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder))
        deployment = deployment_of(folder, 1, dtype="float16")
        for count in (2**power for power in range(len(cores).bit_length())):
            os.sched_setaffinity(0, cores[:count])
            seconds = statistics.median(seconds_to_load(deployment) for _ in range(3))
            rate = f"{weights / seconds / 1e6:,.0f} million weights a second"
            print(f"cores: {count}, {rate}, so {PARTS * seconds:.0f} s for the whole model")


if __name__ == "__main__":
    main()
