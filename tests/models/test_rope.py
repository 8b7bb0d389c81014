import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from rankguard.runtime.weights.rope import fill_rope_table
from rankguard.spec.families import read_shape
from tests.support.shapes import QWEN_72B

YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 3.0},
        LLAMA3 | {"factor": 8.0, "original_max_position_embeddings": 8192},
        YARN,
        {"rope_type": "yarn", "factor": 2.0},
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.5},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    ],
)
def test_the_table_is_that_of_transformers_up_to_131072_positions(scaling):
    config = QWEN_72B | {"model_type": "llama", "architectures": None, "rope_scaling": scaling}
    table = torch.empty(131072, 128)
    fill_rope_table(table, read_shape(config).rope)
    positions = torch.arange(131071, -1, -97)
    rotary = LlamaRotaryEmbedding(LlamaConfig(**config | {"rope_scaling": scaling and dict(scaling)}))
    cosines, sines = rotary(torch.empty(0), positions[None])
    expected = torch.cat([cosines[0, :, :64], sines[0, :, :64]], dim=1)
    torch.testing.assert_close(table[positions], expected, atol=1e-6, rtol=0)


def test_yarns_attn_factor_multiplies_the_magnitude():
    """DeepSeek-R1-0528-Qwen3-8B has this one, to cancel the magnitude that a factor of 4 brings."""
    table = torch.empty(1, 128)
    fill_rope_table(table, read_shape(QWEN_72B | {"rope_scaling": YARN | {"attn_factor": 0.8782488562869419}}).rope)
    assert table[0, :64].tolist() == pytest.approx([1.0] * 64)
