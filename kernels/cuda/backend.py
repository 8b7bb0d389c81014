"""One rank's arithmetic on a GPU. Nothing here waits for the device, so a whole pass can be captured in a graph."""

import torch
from torch import Tensor

from rankguard.kernels.cuda import rowwise, sampling
from rankguard.kernels.cuda.attention import attend
from rankguard.kernels.cuda.cache import layer_pages, rotate_and_store
from rankguard.kernels.cuda.matrices import linear
from rankguard.kernels.ops import Batch, SamplingBatch, Weights
from rankguard.spec.deployment import Deployment


class CudaKernels:
    def __init__(self, deployment: Deployment, rank: int, weights: Weights, cache: Tensor) -> None:
        self._shape = deployment.shape
        self._shard = deployment.shards[rank]
        self._weights = weights
        self._pages = layer_pages(deployment, rank, cache)

    def embed(self, batch: Batch) -> Tensor:
        embedded = rowwise.embed(batch.tokens, self._weights.embedding.parts["weight"], self._shard.vocab.start)
        self._batch = batch
        self._residual = torch.zeros_like(embedded, dtype=torch.float32)
        return embedded

    def attention(self, layer: int, delta: Tensor) -> Tensor:
        shape, weights, pages = self._shape, self._weights.layers[layer], self._pages[layer]
        qkv = linear(self._add_and_norm(delta, weights.attention_norm), weights.qkv)
        qkv = qkv.view(len(delta), -1, shape.head_dim)
        rotate_and_store(qkv, pages, self._batch, weights, self._weights.rope, shape.norm_eps)
        mixed = attend(qkv, pages, self._batch, shape.queries_per_kv, self._shard.head_offset, weights.window)
        return linear(mixed.flatten(1), weights.output)

    def mlp(self, layer: int, delta: Tensor) -> Tensor:
        weights = self._weights.layers[layer]
        gate_up = linear(self._add_and_norm(delta, weights.mlp_norm), weights.gate_up)
        return linear(rowwise.swiglu(gate_up), weights.down)

    def logits(self, delta: Tensor) -> Tensor:
        normed = self._add_and_norm(delta, self._weights.final_norm, self._batch.logit_tokens)
        return linear(normed, self._weights.head)

    def sample(self, logits: Tensor, draw: SamplingBatch | None) -> Tensor:
        return sampling.sample(logits, draw)

    def _add_and_norm(self, delta: Tensor, weight: Tensor, picks: Tensor | None = None) -> Tensor:
        return rowwise.add_and_norm(delta, self._residual, weight, self._shape.norm_eps, picks)
