"""Lays a rank's weights out in one region of memory, and fills it a matrix at a time."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankguard.kernels.ops import LayerWeights, Matrix, MatrixForm, MatrixValues, Packing, Weights
from rankguard.runtime.device import Device, Region
from rankguard.runtime.weights.rope import fill_rope_table
from rankguard.runtime.weights.sources import CheckpointWeights, DummyWeights, WeightSource
from rankguard.spec.checkpoint.weight_plan import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    MatrixPlan,
    layer_matrices,
    layer_norms,
    vocabulary_matrix,
)
from rankguard.spec.deployment import Deployment

ALIGNMENT = 256


def load_weights(
    deployment: Deployment, rank: int, device: Device[Any], descriptor: int | None, on_progress: Callable[[float], None]
) -> tuple[Weights, Region]:
    """With a descriptor, maps a region that is already filled, and reads no checkpoint."""
    size = _Arrangement(deployment, rank, device.packing, None).size
    if descriptor is not None:
        region = device.map_region(descriptor, size, writable=False)
        return _Arrangement(deployment, rank, device.packing, region.data).weights, region
    shape = deployment.shape
    source: WeightSource = (
        DummyWeights(shape, deployment.seed)
        if deployment.dummy_weights
        else CheckpointWeights(deployment.folder, shape)
    )
    region = device.create_region(size)
    arrangement = _Arrangement(deployment, rank, device.packing, region.data)
    fill_rope_table(arrangement.weights.rope, shape.rope)
    for name, norm in arrangement.norms:
        norm.copy_(source.norm(name, len(norm)))
    done, total = 0, sum(plan.outputs * plan.inputs.size for plan, _ in arrangement.matrices)
    for plan, matrix in arrangement.matrices:
        device.packing.pack(_values(plan, source), matrix)
        done += plan.outputs * plan.inputs.size
        on_progress(done / total)
    device.seal_region(region)
    return arrangement.weights, region


class _Arrangement:
    """Views of `data` for every weight, in an order that is the same in every process. With none, just their size."""

    def __init__(self, deployment: Deployment, rank: int, packing: Packing, data: Tensor | None) -> None:
        self._shape, self._shard = shape, shard = deployment.shape, deployment.shards[rank]
        self._packing, self._data = packing, data
        self.size = 0
        self.matrices: list[tuple[MatrixPlan, Matrix]] = []
        self.norms: list[tuple[str, Tensor]] = []
        embedding = self._matrix(vocabulary_matrix(EMBEDDING, shape, shard))
        self.weights = Weights(
            embedding=embedding,
            layers=[self._layer(layer) for layer in range(shape.layers)],
            final_norm=self._norm(FINAL_NORM, shape.hidden),
            head=embedding if shape.tied else self._matrix(vocabulary_matrix(HEAD, shape, shard)),
            rope=self._tensor((deployment.max_model_len, shape.head_dim), torch.float32),
        )

    def _layer(self, layer: int) -> LayerWeights:
        norms = {role: self._norm(*stored) for role, stored in layer_norms(self._shape, layer).items()}
        matrices = {role: self._matrix(plan) for role, plan in layer_matrices(self._shape, self._shard, layer).items()}
        return LayerWeights(
            attention_norm=norms["attention_norm"],
            qkv=matrices["qkv"],
            query_norm=norms.get("query_norm"),
            key_norm=norms.get("key_norm"),
            output=matrices["output"],
            mlp_norm=norms["mlp_norm"],
            gate_up=matrices["gate_up"],
            down=matrices["down"],
            window=self._shape.window if layer in self._shape.windowed_layers else 0,
        )

    def _matrix(self, plan: MatrixPlan) -> Matrix:
        form = MatrixForm(plan.outputs, plan.inputs.size, plan.group_size, plan.biased, plan.gated)
        matrix = Matrix(form, {name: self._tensor(*part) for name, part in self._packing.layout(form).items()})
        self.matrices.append((plan, matrix))
        return matrix

    def _norm(self, name: str, size: int) -> Tensor:
        norm = self._tensor((size,), torch.float32)
        self.norms.append((name, norm))
        return norm

    def _tensor(self, dimensions: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, length = self.size, math.prod(dimensions) * dtype.itemsize
        self.size += -(-length // ALIGNMENT) * ALIGNMENT
        if self._data is None:
            return torch.empty(0)
        return self._data[start : start + length].view(dtype).view(dimensions)


def _values(plan: MatrixPlan, source: WeightSource) -> MatrixValues:
    parts = [source.matrix(projection, rows, plan.inputs) for projection, rows in plan.slices]
    weight = _stacked([part.weight for part in parts])
    bias = _stacked([source.bias(projection, rows) for projection, rows in plan.slices]) if plan.biased else None
    if not plan.group_size:
        return MatrixValues(weight, bias=bias)
    stored_groups = torch.arange(plan.inputs.start, plan.inputs.stop, plan.group_size) // plan.slices[0][0].group_size
    scales = _stacked([part.scales[:, stored_groups] for part in parts if part.scales is not None])
    zeros = _stacked([part.zeros[:, stored_groups] for part in parts if part.zeros is not None])
    return MatrixValues(weight, scales, zeros, bias)


def _stacked(tensors: list[Tensor]) -> Tensor:
    return (torch.cat(tensors) if len(tensors) > 1 else tensors[0]).contiguous()
