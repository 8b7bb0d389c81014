"""The operations on a GPU. Each launches its kernels and waits for none, so a pass can be captured in a graph."""

from copy import copy
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from rankguard.kernels import reference
from rankguard.kernels.cuda.attention import AttentionPass
from rankguard.kernels.cuda.cache import slot_pages
from rankguard.kernels.cuda.catalog import chosen_kernels, experts_name, product_name
from rankguard.kernels.cuda.progress import Ticker
from rankguard.kernels.ops import (
    Batch,
    Collectives,
    Experts,
    Heads,
    Matrix,
    Model,
    Recurrence,
    SamplingBatch,
    Update,
    split_cache,
)
from rankguard.spec.deployment import Deployment


class CudaBackend:
    """Its batches may be padded: with tokens outside every segment, segment starts of 0, and logit tokens of -1."""

    product_by_head = staticmethod(reference.product_by_head)

    def __init__(self, deployment: Deployment, rank: int, model: Model, cache: Tensor, ticker: Ticker) -> None:
        self._shape, self._shard, self._model = deployment.shape, deployment.shards[rank], model
        self._begin_pass = partial(AttentionPass.of, deployment, rank)
        self._pages = slot_pages(deployment, rank, cache)
        self._states = split_cache(deployment, rank, cache)[0].unbind(1)
        self._kernels, self._ticker = chosen_kernels(deployment.kernels), ticker

    def forward(self, batch: Batch, collectives: Collectives[Tensor]) -> Tensor:
        return self.logits(self.hidden_states(batch, collectives), collectives)

    def hidden_states(self, batch: Batch, collectives: Collectives[Tensor]) -> Tensor:
        self._step = self._begin_pass(batch)
        self._ticker.starts_pass = True
        try:
            return self._model.hidden_states(self, collectives)
        finally:
            del self._step  # Or it would keep a graph's working memory from the next one.

    def logits(self, hidden_states: Tensor, collectives: Collectives[Tensor]) -> Tensor:
        return self._model.logits(self, collectives, hidden_states)

    def abridged(self) -> "CudaBackend":
        """Over only enough layers to meet every kernel."""
        other = copy(self)
        other._model = self._model.only_layers(self._shape.distinct_layers.values())
        return other

    def sample(self, logits: Tensor, sampling: SamplingBatch | None) -> Tensor:
        return self._run("sampler", logits, sampling)

    def embed(self, table: Matrix) -> tuple[Tensor, Tensor]:
        embedded = self._run("embedding", self._step.batch.tokens, table.parts["weight"], self._shard.vocab.start)
        return torch.zeros_like(embedded, dtype=torch.float32), embedded

    def add_and_norm(
        self, residual: Tensor, delta: Tensor, update: Update, weight: Tensor, logit_rows_only: bool = False
    ) -> Tensor:
        picks = self._step.batch.logit_tokens if logit_rows_only else None
        return self._run(
            "add and norm", self._ticker.take(), delta, residual, update, weight, self._shape.norm_eps, picks
        )

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._run("norm", x, weight, eps)

    def product(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.form.quantized:
            return self._run(product_name(len(x)), x, matrix)
        weight = matrix.parts["weight"]
        return functional.linear(x.to(weight.dtype), weight, matrix.parts.get("bias"))

    def gated_product(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._run("activation", self.product(x, matrix), self._shape.activation)

    def run_experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        routing = self._kernels["router"](scores, self._step.batch.tokens, experts.mixture, experts.router_bias)
        return self._run(experts_name(len(x), experts.mixture), x, *routing, experts, self._shape.activation)

    def add(self, total: Tensor, other: Tensor) -> Tensor:
        return total.add_(other)

    def gate(self, values: Tensor, gates: Tensor) -> Tensor:
        return self._run("gate", values, gates)

    def rotate_and_store(self, qkv: Tensor, heads: Heads) -> Tensor:
        qkv = qkv.view(len(qkv), -1, self._shape.head_dim)[:, : self._shard.heads.size + 2 * self._shard.kv_heads.size]
        self._run("rotate and store", qkv, self._pages[heads.cache_slot], self._step.batch, heads, self._shape.norm_eps)
        return qkv

    def rotate_and_store_latent(self, queries: Tensor, down: Tensor, heads: Heads) -> Tensor:
        queries, pages = queries.view(len(queries), -1, self._shape.head_dim), self._pages[heads.cache_slot]
        self._run("rotate and store latents", queries, down, pages, self._step.batch, heads, self._shape.latent)
        return queries

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        arguments = queries, self._pages[heads.cache_slot], self._step, heads.window
        self._run("decode attention", *arguments)
        if self._step.batch.longest_segment > 1:
            self._run("prefill attention", *arguments)
        return self._step.out.flatten(1)

    def delta_rule(self, qkvz: Tensor, rates: Tensor, recurrence: Recurrence) -> Tensor:
        shape, states = self._shape, self._states[recurrence.state_layer]
        return self._run(
            "linear attention", qkvz, rates, states, self._step, recurrence, shape.delta_net, shape.norm_eps
        )

    def _run(self, kernel: str, *arguments: object) -> Tensor:
        result: Tensor = self._kernels[kernel](*arguments)
        return result
