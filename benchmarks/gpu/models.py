"""The shapes that are served, and the bytes and FLOPs that their work cannot avoid."""

import json
from typing import NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.quantized import quantization_config, with_dynamic_inputs
from tests.support.shapes import LLAMA_8B, QWEN3_30B_A3B, QWEN_32B_AWQ

# A weight's bytes with its share of the scales and zeros, and the `quantization_config`.
_FORMATS = {
    "bfloat16": (2, None),
    "fp8 rows": (1, with_dynamic_inputs(quantization_config("compressed fp8 channel", 0))),
    "fp8 blocks": (1 + 4 / 128**2, with_dynamic_inputs(quantization_config("fp8 block", 128))),
    "awq": (0.5 + 2.5 / 128, quantization_config("awq", 128)),
}
_TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 16384,
}


class Model(NamedTuple):
    config: dict
    format: str = "bfloat16"

    def tiny(self):
        return self._replace(config={key: _TINY.get(key, value) for key, value in self.config.items()})

    def write(self, folder):
        """All that `--load-format dummy` needs. Each token is a word, so a client can count them in the text."""
        config = self.config | {"quantization_config": _FORMATS[self.format][1]}
        (folder / "config.json").write_text(json.dumps(config))
        words = {f"w{token}": token for token in range(config["vocab_size"])}
        tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(folder / "tokenizer.json"))

    def weight_bytes_per_token(self):
        """The layers' matrices that a token meets, and the head. It reads only one row of the embedding."""
        projections, routers = self._weights_met()
        head = self.config["vocab_size"] * self.config["hidden_size"]
        return projections * _FORMATS[self.format][0] + 2 * (routers + head)

    def cache_bytes(self, tokens):
        """Keys and values in 16 bits."""
        config = self.config
        return 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"] * tokens

    def prompt_flops(self, tokens):
        """The linear layers, and both matmuls of attention for each pair under the causal mask."""
        config, pairs = self.config, tokens * (tokens + 1) // 2
        attention = 4 * config["num_hidden_layers"] * config["num_attention_heads"] * config["head_dim"] * pairs
        return 2 * sum(self._weights_met()) * tokens + attention

    def _weights_met(self):
        """By one token in all the layers: in projections, and in routers, which are never quantized."""
        config = self.config
        attention = 2 * (config["num_attention_heads"] + config["num_key_value_heads"]) * config["head_dim"]
        experts, width = config.get("num_experts", 0), config["intermediate_size"]
        if experts:
            width = config["num_experts_per_tok"] * config["moe_intermediate_size"]
        rows = config["num_hidden_layers"] * config["hidden_size"]
        return rows * (attention + 3 * width), rows * experts


class Part(NamedTuple):
    """One server, and what is measured on it."""

    model: Model
    measures: tuple[str, ...]
    baseline: str | None = None  # The part that has the same shape in 16 bits.


_SPEED = "one", "prompts", "many"
FAULTS = "kill", "freeze", "hang"
_QWEN_32B = QWEN_32B_AWQ | {"head_dim": 128, "max_position_embeddings": 131072}
PARTS = {
    "llama": Part(Model(LLAMA_8B), ("transformers", *_SPEED, "many-long", *FAULTS, "relaunch")),
    "llama-fp8-rows": Part(Model(LLAMA_8B, "fp8 rows"), (*_SPEED, "many-long"), "llama"),
    "llama-fp8-blocks": Part(Model(LLAMA_8B, "fp8 blocks"), (*_SPEED, "many-long"), "llama"),
    "moe": Part(Model(QWEN3_30B_A3B), ("transformers", *_SPEED)),
    "moe-fp8": Part(Model(QWEN3_30B_A3B, "fp8 blocks"), _SPEED, "moe"),
    "workload-b": Part(Model(_QWEN_32B, "awq"), ("long-prompt",)),
}
MEASURES = list(dict.fromkeys(measure for part in PARTS.values() for measure in part.measures))
