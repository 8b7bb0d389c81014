"""The whole decoder, for every family and every backend. It computes only through the operations of kernels/ops.py.

A rank holds some of the heads, MLP columns and vocabulary, so each result is partial until the ranks add theirs up.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from rankguard.kernels.ops import Activations, Collectives, Heads, Matrix, Operations


@dataclass(frozen=True)
class Attention:
    norm: Tensor
    qkv: Matrix  # This rank's query heads, then its key heads, then its value heads.
    heads: Heads
    output: Matrix

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        queries = ops.rotate_and_store(ops.product(x, self.qkv), self.heads)
        return ops.product(ops.attend(queries, self.heads), self.output)


@dataclass(frozen=True)
class Mlp:
    norm: Tensor
    gate_up: Matrix
    down: Matrix

    def forward(self, ops: Operations[Activations], x: Activations) -> Activations:
        return ops.product(ops.gated_product(x, self.gate_up), self.down)


@dataclass(frozen=True)
class Decoder:
    embedding: Matrix
    sublayers: list[Attention | Mlp]
    final_norm: Tensor
    head: Matrix  # The same object as `embedding` when they are tied.

    def forward(self, ops: Operations[Activations], ranks: Collectives[Activations]) -> Activations:
        return self.logits(ops, ranks, self.hidden_states(ops, ranks))

    def hidden_states(self, ops: Operations[Activations], ranks: Collectives[Activations]) -> Activations:
        residual, partial = ops.embed(self.embedding)
        for sublayer in self.sublayers:
            x = ops.add_and_norm(residual, ranks.all_reduce(partial), sublayer.norm)
            partial = sublayer.forward(ops, x)
        return ops.add_and_norm(residual, ranks.all_reduce(partial), self.final_norm, logit_rows_only=True)

    def logits(self, ops: Operations[Activations], ranks: Collectives[Activations], x: Activations) -> Activations:
        return ranks.gather_logits(ops.product(x, self.head))

    def first_layers(self, count: int) -> "Decoder":
        return replace(self, sublayers=self.sublayers[: 2 * count])
