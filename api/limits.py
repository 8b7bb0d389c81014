"""What one request may ask for. Each limit is far above real use, and docs/api.md lists them."""

MAX_NESTING = 128
MAX_CONTAINERS = 2**20  # Each `[` or `{` costs a hundred times its size once parsed.
MAX_VALUES = 2**22  # Parsing holds the GIL.
BODY_SECONDS = 300
MAX_N = 128
MAX_CHOICES = 2048  # Prompts times n.
MAX_PROMPT_TOKENS = 2**24  # Over all choices, each of which holds its own copy.
MAX_STOP_STRINGS = 256
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_SALT_CHARACTERS = 1024
MAX_TOOLS = 1024
MAX_GRAMMAR_BYTES = 2**20
MASK_SECONDS = 0.25  # Of processor time, for a grammar's verdict on the next token.
MAX_TOKENIZED = 2**19  # By /tokenize and /detokenize, unless the context is longer.
