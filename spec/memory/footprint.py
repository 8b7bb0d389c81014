"""The bytes that one rank needs. Weights and cache are arithmetic; the rest are allowances."""

from msgspec import Struct

from rankguard.spec.checkpoint.weight_plan import EMBEDDING, MatrixPlan, layer_matrices, layer_norms, vocabulary_matrix
from rankguard.spec.deployment import ITEM_BYTES, Deployment

# What a rank costs before it computes. On a card: a CUDA context, NCCL's buffers and the graphs.
PROCESS_BYTES = {"cpu": 128 * 2**20, "cuda": 2**30}
_LOGIT_COPIES = 4  # A rank's part, the gathered rows, and the sampler's.


class Footprint(Struct, frozen=True):
    weight_bytes: int
    working_bytes: int
    standby_bytes: int

    @property
    def total(self) -> int:
        return self.weight_bytes + self.working_bytes + self.standby_bytes


def footprint(deployment: Deployment, rank: int) -> Footprint:
    """All but the KV cache."""
    process = PROCESS_BYTES[deployment.device]
    step = _step_bytes(deployment, rank)
    return Footprint(_weight_bytes(deployment, rank), process + step, process if deployment.standby else 0)


def _weight_bytes(deployment: Deployment, rank: int) -> int:
    shape, shard, item = deployment.shape, deployment.shards[rank], ITEM_BYTES[deployment.dtype]
    layer = sum(_matrix_bytes(plan, item) for plan in layer_matrices(shape, shard, 0).values())
    layer += sum(4 * size for _, size in layer_norms(shape, 0).values())
    vocabulary = _matrix_bytes(vocabulary_matrix(EMBEDDING, shape, shard), item) * (1 if shape.tied else 2)
    rope_table = 4 * deployment.max_model_len * shape.head_dim
    return shape.layers * layer + vocabulary + 4 * shape.hidden + rope_table


def _matrix_bytes(plan: MatrixPlan, item: int) -> int:
    weights = plan.outputs * plan.inputs.size
    bias = 4 * plan.outputs if plan.biased else 0
    return bias + (weights // 2 + 3 * weights // plan.group_size if plan.group_size else weights * item)


def _step_bytes(deployment: Deployment, rank: int) -> int:
    shape = deployment.shape
    matrices = layer_matrices(shape, deployment.shards[rank], 0).values()
    activations = 4 * deployment.max_step_tokens * sum(plan.inputs.size + plan.outputs for plan in matrices)
    logits = 4 * _LOGIT_COPIES * deployment.max_logit_rows * shape.vocab
    block_tables = 4 * (deployment.max_num_seqs + 1) * deployment.blocks_per_row
    return activations + logits + block_tables
