"""The whole decoder, for every family and every backend. It computes only through the operations of kernels/ops.py.

A rank holds some of the heads, MLP columns and vocabulary, so each result is partial until the ranks add theirs up.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from rankguard.kernels.ops import Activations, Collectives, Experts, Heads, Matrix, Operations, Update


@dataclass(frozen=True)
class Attention:
    qkv: Matrix  # This rank's query heads, then its key heads, then its value heads.
    heads: Heads
    output: Matrix

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        queries = ops.rotate_and_store(ops.product(x, self.qkv), self.heads)
        return ops.product(ops.attend(queries, self.heads), self.output)


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        return ops.product(ops.gated_product(x, self.gate_up), self.down)


@dataclass(frozen=True)
class MixtureOfExperts:
    router: Matrix
    experts: Experts
    shared: Mlp | None

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        routed = ops.run_experts(x, ops.product(x, self.router), self.experts)
        return ops.add(routed, self.shared.forward(ops, x)) if self.shared else routed


@dataclass(frozen=True)
class Sublayer:
    norm: Tensor
    block: Attention | Mlp | MixtureOfExperts
    update: Update


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    sublayers: list[Sublayer]
    final_norm: Tensor
    head: Matrix  # The same object as `embedding` when they are tied.
    embedding_scale: float = 1.0

    def forward(self, ops: Operations[Activations], ranks: Collectives[Activations]) -> Activations:
        return self.logits(ops, ranks, self.hidden_states(ops, ranks))

    def hidden_states(self, ops: Operations[Activations], ranks: Collectives[Activations]) -> Activations:
        residual, partial = ops.embed(self.embedding)
        update = Update(self.embedding_scale)
        for sublayer in self.sublayers:
            x = ops.add_and_norm(residual, ranks.all_reduce(partial), update, sublayer.norm)
            partial, update = sublayer.block.forward(ops, x), sublayer.update
        return ops.add_and_norm(residual, ranks.all_reduce(partial), update, self.final_norm, logit_rows_only=True)

    def logits(self, ops: Operations[Activations], ranks: Collectives[Activations], x: Activations) -> Activations:
        return ranks.gather_logits(ops.product(x, self.head))

    def only_layers(self, layers: Iterable[int]) -> "Decoder":
        return replace(self, sublayers=[each for layer in layers for each in self.sublayers[2 * layer : 2 * layer + 2]])
