"""Tiny random checkpoints in Hugging Face's formats, made without a download."""

import itertools
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rankguard.spec.units import parse_size

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_TOKEN_ID = 2
TOKENIZER_SIZE = 512
TWIN = "dequantized"
CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_checkpoint(
    folder, family="llama", *, quantization=None, group_size=32, shard_size=None, dtype="float32", seed=0, **config
):
    """`config` replaces entries of config.json. A 4-bit checkpoint gets a float32 twin in its folder TWIN."""
    folder = Path(folder)
    config = _default_config(family, dtype, head_dim=32 if quantization else 16) | config
    generator = torch.Generator().manual_seed(seed)
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in _random_tensors(config, generator)}
    if quantization:
        tensors, twin = _quantize(tensors, quantization, group_size, generator)
        _save(folder / TWIN, config, twin, None)
        config = config | {"quantization_config": quantization_config(quantization, group_size)}
    _save(folder, config, tensors, shard_size)
    write_tokenizer(folder)
    return folder


def quantization_config(method, group_size):
    common = {"bits": 4, "group_size": group_size}
    if method == "awq":
        return common | {"quant_method": "awq", "version": "gemm", "zero_point": True}
    return common | {"quant_method": "gptq", "checkpoint_format": method, "desc_act": False, "sym": False}


def write_tokenizer(folder):
    """Special tokens, then the 256 bytes, then pairs of common letters. It adds no BOS."""
    singles = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product("Ġetaoinshrdlcumw", "etaoinshrdlcumwf"))[: TOKENIZER_SIZE - len(singles)]
    vocabulary = {token: index for index, token in enumerate(singles + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": SPECIAL_TOKENS[END_TOKEN_ID],
        "pad_token": SPECIAL_TOKENS[0],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _default_config(family, dtype, head_dim):
    config = {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": head_dim,
        "hidden_size": 9 * head_dim,
        "intermediate_size": 256,
        "vocab_size": TOKENIZER_SIZE,
        "max_position_embeddings": 4096,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 50000.0,
        "tie_word_embeddings": False,
        "torch_dtype": dtype,
        "bos_token_id": 1,
        "eos_token_id": END_TOKEN_ID,
    }
    return config | ({"sliding_window": None} if family == "mistral" else {})


def _random_tensors(config, generator):
    """Attention is sharp and outweighs the embedding, so greedy answers vary and hang on tokens far back."""

    def normal(*size, deviation):
        return torch.randn(size, generator=generator) * deviation

    def norm(size, gain=1.0):
        return gain * (1 + normal(size, deviation=0.2))

    family, hidden, head_dim = config["model_type"], config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    columns, vocab = config["intermediate_size"], config["vocab_size"]
    attention_bias, mlp_bias = config.get("attention_bias", False), config.get("mlp_bias", False)
    qkv_bias = attention_bias or family == "qwen2"
    projections = {
        "self_attn.q_proj": (queries, hidden, 1.7, qkv_bias),
        "self_attn.k_proj": (keys, hidden, 1.7, qkv_bias),
        "self_attn.v_proj": (keys, hidden, 1.0, qkv_bias),
        "self_attn.o_proj": (hidden, queries, 1.0, attention_bias),
        "mlp.gate_proj": (columns, hidden, 1.0, mlp_bias),
        "mlp.up_proj": (columns, hidden, 1.0, mlp_bias),
        "mlp.down_proj": (hidden, columns, 1.0, mlp_bias),
    }
    yield "model.embed_tokens.weight", normal(vocab, hidden, deviation=0.15)
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        yield f"{prefix}.input_layernorm.weight", norm(hidden)
        yield f"{prefix}.post_attention_layernorm.weight", norm(hidden)
        if family == "qwen3":
            yield f"{prefix}.self_attn.q_norm.weight", norm(head_dim, 1.7)
            yield f"{prefix}.self_attn.k_norm.weight", norm(head_dim, 1.7)
        for name, (outputs, inputs, gain, biased) in projections.items():
            yield f"{prefix}.{name}.weight", normal(outputs, inputs, deviation=gain * inputs**-0.5)
            if biased:
                yield f"{prefix}.{name}.bias", normal(outputs, deviation=0.1)
    yield "model.norm.weight", norm(hidden)
    if not config["tie_word_embeddings"]:
        head = normal(vocab, hidden, deviation=2 * hidden**-0.5)
        head[: len(SPECIAL_TOKENS)] = 0  # No greedy answer ends by chance.
        yield "lm_head.weight", head


def _quantize(tensors, method, group_size, generator):
    """Draws codes, zeros and scales of each projection's magnitude. Returns them packed, and multiplied out."""
    packed, twin = {}, {}
    for name, tensor in tensors.items():
        if not name.endswith("_proj.weight"):
            packed[name], twin[name] = tensor, tensor.float()
            continue
        outputs, inputs = tensor.shape
        groups = torch.arange(inputs, dtype=torch.int32) // (inputs if group_size == -1 else group_size)
        per_group = (int(groups[-1]) + 1, outputs)
        lowest_zero = 1 if method == "gptq" else 0
        zeros = torch.randint(lowest_zero, lowest_zero + 16, per_group, generator=generator)
        codes = (zeros[groups] + torch.randint(-7, 8, (inputs, outputs), generator=generator)).clamp(0, 15)
        scales = (tensor.float().std() / 3.7 * (0.5 + torch.rand(per_group, generator=generator))).half()
        twin[name] = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
        if method == "awq":
            order = (0, 2, 4, 6, 1, 3, 5, 7)
            parts = {"qweight": _pack(codes, order), "qzeros": _pack(zeros, order)}
        else:
            words = _pack(codes.T, range(8)).T.contiguous()
            parts = {"qweight": words, "qzeros": _pack(zeros - lowest_zero, range(8)), "g_idx": groups}
        packed |= {name.removesuffix("weight") + part: value for part, value in (parts | {"scales": scales}).items()}
    return packed, twin


def _pack(nibbles, order):
    """Nibble i of word c is column 8c + order[i]."""
    return sum(nibbles[:, column::8] << (4 * index) for index, column in enumerate(order)).to(torch.int32).contiguous()


def _save(folder, config, tensors, shard_size):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": config["eos_token_id"]}))
    if shard_size is None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    shards = [{}]
    for name, tensor in tensors.items():
        if shards[-1] and sum(held.nbytes for held in shards[-1].values()) + tensor.nbytes > parse_size(
            str(shard_size)
        ):
            shards.append({})
        shards[-1][name] = tensor
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
