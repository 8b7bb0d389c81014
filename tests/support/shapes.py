"""The config.json of large models, for tests that need their shapes and none of their weights."""

import json

from tests.support.checkpoints import quantization_config

_QWEN = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000.0,
    "sliding_window": 131072,
    "use_sliding_window": False,
    "tie_word_embeddings": False,
}
QWEN_72B = _QWEN | {
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "torch_dtype": "bfloat16",
}
QWEN_1_5B = _QWEN | {
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
QWEN_32B_AWQ = _QWEN | {
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "hidden_size": 5120,
    "intermediate_size": 27648,
    "torch_dtype": "float16",
    "quantization_config": quantization_config("awq", 128) | {"modules_to_not_convert": None},
}


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
