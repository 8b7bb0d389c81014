"""How large the KV cache may be, from what the card was measured to hold."""

from dataclasses import dataclass

from rankguard.rpc.messages import Launch
from rankguard.runtime.cuda.graphs import LARGEST_BUCKET
from rankguard.spec.errors import SetupError
from rankguard.spec.units import format_bytes

# Allowances for what cannot be measured beforehand.
CONTEXT_BYTES = 600 * 2**20
GRAPH_BYTES = 192 * 2**20
GRAPH_BYTES_PER_LOGIT = 8


@dataclass(frozen=True)
class Profile:
    """The card's free bytes at three moments of a rank's start."""

    total: int
    opened: int
    connected: int
    at_peak: int  # With the weights loaded, and the largest step's working memory still held.


def blocks_that_fit(launch: Launch, profile: Profile) -> int:
    """Keeps to the memory share, unless only the rest of the card can hold the longest request."""
    deployment = launch.deployment
    sharers = launch.local_ranks if launch.shares_device else 1
    logits = min(deployment.max_num_seqs, LARGEST_BUCKET) * deployment.shape.vocab
    graphs = 0 if deployment.enforce_eager else GRAPH_BYTES + GRAPH_BYTES_PER_LOGIT * logits
    token_table = 4 * deployment.max_num_seqs * deployment.max_model_len
    to_come = sharers * graphs
    if deployment.standby:
        to_come += profile.opened - profile.connected + sharers * (CONTEXT_BYTES + graphs + token_table)
    used = sharers * CONTEXT_BYTES + profile.opened - profile.at_peak
    on_card = profile.at_peak - to_come
    in_share = min(on_card, int(launch.memory_share * profile.total) - used - to_come)

    block, needed = sharers * deployment.block_bytes(launch.rank), deployment.blocks_per_row + 1
    if on_card < needed * block:
        raise SetupError(
            f"the card is {format_bytes(needed * block - on_card)} short of the KV cache for one request of "
            f"{deployment.max_model_len:,} tokens; lower --max-model-len or --max-num-batched-tokens"
            + (", or use --no-standby" if deployment.standby else "")
        )
    return min(deployment.num_blocks, max(needed, in_share // block))
