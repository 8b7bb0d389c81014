"""The control: a request that the server makes up, to tell a bad request from a bad device."""

from collections.abc import Iterable
from itertools import chain, islice

from rankguard.scheduler.request import Request
from rankguard.spec.model_shape import ModelShape
from rankguard.spec.sampling import Sampling, pack_bias

PROMPT_TOKENS, ANSWER_TOKENS = 16, 2  # A prefill as large as a trial's, and a decode.
AHEAD = 64
STRIDE = 7919  # Untrained tokens lie together, so attempts lie far apart.


def control_request(shape: ModelShape, max_model_len: int, others: Iterable[Request], attempt: int) -> Request:
    """The control avoids the tokens that the others are about to compute, since one of those may be what kills a rank.
    Each attempt has other tokens, so that no single row of the embedding can condemn a device."""
    avoided = {token for request in others for token in request.tokens[request.furthest : request.furthest + AHEAD]}
    ids = [(attempt * STRIDE + offset) % shape.vocab for offset in range(len(avoided) + PROMPT_TOKENS)]
    length = max(1, min(PROMPT_TOKENS, max_model_len - ANSWER_TOKENS))
    prompt = list(islice(chain((token for token in ids if token not in avoided), ids), length))
    sampling = Sampling(logit_bias=pack_bias({prompt[0]: 1e4}))  # The bias keeps it from sampling an avoided token.
    control = Request("control", prompt, min(ANSWER_TOKENS, max_model_len - length), sampling)
    control.was_admitted = True  # No client sent the control, so the prefix cache's hit rate leaves it out.
    return control
