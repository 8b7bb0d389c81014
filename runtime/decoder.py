"""The decoder, the same on every device: each half-layer is computed in parts, which the ranks then add up."""

from torch import Tensor

from rankguard.kernels.ops import Activations, Batch, Collectives, Kernels


def forward(kernels: Kernels[Activations], collectives: Collectives[Activations], layers: int, batch: Batch) -> Tensor:
    """Logits over the whole vocabulary, for the tokens that `batch` asks them for."""
    delta = collectives.all_reduce(kernels.embed(batch))
    for layer in range(layers):
        delta = collectives.all_reduce(kernels.attention(layer, delta))
        delta = collectives.all_reduce(kernels.mlp(layer, delta))
    return collectives.gather_logits(kernels.logits(delta))
