"""A real checkpoint that calls a tool, and answers once it has the result. Each of its tokens has one successor."""

import itertools
import json

import torch
from tokenizers import Tokenizer

from tests.support.checkpoints import END_TOKEN_ID, TOKENIZER_SIZE, rewrite, write_checkpoint

THOUGHT, ANSWER = "I will ask.", "It is sunny."
_SYLLABLES = [f"Q{number}Z" for number in range(150)]
CITY = "".join(_SYLLABLES)
_HEAD = ["<think>", THOUGHT, "</think>", "<tool_call>", '\n{"name": "weather", "arguments": {"city": "']
_CHAINS = [["<|ask|>", *_HEAD, *_SYLLABLES, '"}}\n', "</tool_call>"], ["<|tell|>", ANSWER]]
IN_ARGUMENTS = range(len(_HEAD) + 1, len(_HEAD) + len(_SYLLABLES))  # Counts of tokens written.
PARSERS = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"]
# It writes a past answer just as the model did, and tells the model whether a result has come.
_TEMPLATE = """\
{%- macro answer(before) %}<|im_start|>assistant{{ '<|tell|>' if before.role == 'tool' else '<|ask|>' }}{% endmacro %}
{{- tools | tojson }}
{%- for message in messages %}
{{- answer(loop.previtem) if message.role == 'assistant' else '<|im_start|>' + message.role + ' ' }}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{%- endfor %}{{ answer(messages[-1]) }}"""


def write_talking_checkpoint(folder):
    pieces = [piece for chain in _CHAINS for piece in chain]
    write_checkpoint(folder, vocab_size=TOKENIZER_SIZE + len(pieces))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(pieces)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": _TEMPLATE}))

    def chain_tokens(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
                tensor.zero_()
        tensors["model.norm.weight"].fill_(1)
        directions = torch.nn.functional.normalize(tensors["model.embed_tokens.weight"])
        for chain in _CHAINS:
            for token, successor in itertools.pairwise([*map(tokenizer.token_to_id, chain), END_TOKEN_ID]):
                tensors["lm_head.weight"][successor] += 20 * directions[token]

    return rewrite(folder, chain_tokens)
