"""The operations on a GPU. Each launches its kernels and waits for none, so a whole pass can be captured in a graph."""

import torch
from torch import Tensor

from rankguard.kernels.cuda import attention, matrices, rowwise, sampling
from rankguard.kernels.cuda.cache import rotate_and_store, slot_pages
from rankguard.kernels.ops import Batch, Collectives, Heads, Matrix, Model
from rankguard.spec.deployment import Deployment


class CudaBackend:
    product = staticmethod(matrices.linear)
    sample = staticmethod(sampling.sample)

    def __init__(self, deployment: Deployment, rank: int, model: Model, cache: Tensor) -> None:
        self._shape, self._shard, self._model = deployment.shape, deployment.shards[rank], model
        self._pages = slot_pages(deployment, rank, cache)

    def forward(self, batch: Batch, collectives: Collectives[Tensor]) -> Tensor:
        self._batch = batch
        return self._model.forward(self, collectives)

    def embed(self, table: Matrix) -> tuple[Tensor, Tensor]:
        embedded = rowwise.embed(self._batch.tokens, table.parts["weight"], self._shard.vocab.start)
        return torch.zeros_like(embedded, dtype=torch.float32), embedded

    def add_and_norm(self, residual: Tensor, delta: Tensor, weight: Tensor, logit_rows_only: bool = False) -> Tensor:
        picks = self._batch.logit_tokens if logit_rows_only else None
        return rowwise.add_and_norm(delta, residual, weight, self._shape.norm_eps, picks)

    def gated_product(self, x: Tensor, matrix: Matrix) -> Tensor:
        return rowwise.swiglu(self.product(x, matrix))

    def rotate_and_store(self, qkv: Tensor, heads: Heads) -> Tensor:
        qkv = qkv.view(len(qkv), -1, self._shape.head_dim)
        rotate_and_store(qkv, self._pages[heads.cache_slot], self._batch, heads, self._shape.norm_eps)
        return qkv

    def attend(self, queries: Tensor, heads: Heads) -> Tensor:
        pages, group = self._pages[heads.cache_slot], self._shape.queries_per_kv
        return attention.attend(queries, pages, self._batch, group, self._shard.head_offset, heads.window).flatten(1)
