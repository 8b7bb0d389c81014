"""Slices of a model's matrices, read from a checkpoint or made up."""

import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rankguard.spec.checkpoint.tensor_index import index_tensors
from rankguard.spec.deployment import Deployment
from rankguard.spec.errors import SetupError
from rankguard.spec.weight_formats import Projection

_BLOCK_WORDS = 2**17


class CheckpointWeights:
    """A file is mapped for one tensor at a time, so the pages that were read do not pile up in this process."""

    def __init__(self, deployment: Deployment) -> None:
        self._index = index_tensors(Path(deployment.folder), deployment.shape)

    def norm(self, name: str, size: int) -> Tensor:
        return self.read(f"{name}.weight", slice(size))

    def bias(self, projection: Projection, rows: slice) -> Tensor:
        return self.read(f"{projection.name}.bias", rows)

    def matrix(self, projection: Projection, rows: slice, inputs: slice) -> tuple[Tensor, ...]:
        return projection.format.read(self, projection, rows, inputs)

    def path(self, name: str) -> Path | None:
        return self._index[name].path if name in self._index else None

    def read(self, name: str, *ranges: slice) -> Tensor:
        stored = self._index[name]
        try:
            with safe_open(stored.path, framework="pt") as file:
                tensor: Tensor = file.get_slice(stored.name)[ranges]
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read {stored.name} from {stored.path}: {error}") from None
        return tensor

    def unpack_outputs(self, words: Tensor, order: tuple[int, ...]) -> Tensor:
        codes = np.empty((words.shape[1], 8, len(words)), np.uint8)
        for columns, block in _transposed_blocks(words):
            for nibble, output in enumerate(order):
                codes[columns, output] = block >> 4 * nibble
            codes[columns] &= 15
        return torch.from_numpy(codes).flatten(0, 1)

    def unpack_inputs(self, words: Tensor) -> Tensor:
        codes = np.empty((words.shape[1], 4 * len(words)), np.uint16)
        for columns, block in _transposed_blocks(words):
            pairs = block.view(np.uint8).astype(np.uint16)
            codes[columns] = (pairs | pairs << 4) & 0x0F0F
        return torch.from_numpy(codes.view(np.uint8))


def _transposed_blocks(words: Tensor) -> Iterator[tuple[slice, NDArray[np.int32]]]:
    """Some columns at a time, so that the work on them stays in the core's cache."""
    array, width = words.numpy(), max(16, _BLOCK_WORDS // len(words))
    for first in range(0, array.shape[1], width):
        yield slice(first, first + width), np.ascontiguousarray(array[:, first : first + width].copy().T)


class DummyWeights:
    """Each matrix is overlapping windows on one pool of noise, so any slice of it costs no more than a copy."""

    _ROW_STEP = 7
    _OFFSETS = 2**16

    def __init__(self, deployment: Deployment) -> None:
        shape = deployment.shape
        widest = max(shape.vocab, shape.intermediate, shape.hidden, shape.heads * shape.head_dim)
        size = self._OFFSETS + widest * (self._ROW_STEP + 1)
        self._pool = torch.rand(size, generator=torch.Generator().manual_seed(deployment.seed)) * 2 - 1

    def norm(self, name: str, size: int) -> Tensor:
        return torch.ones(size)

    def bias(self, projection: Projection, rows: slice) -> Tensor:
        return self._noise(f"{projection.name}.bias", rows, slice(0, 1))[:: self._ROW_STEP] / 16

    def matrix(self, projection: Projection, rows: slice, inputs: slice) -> tuple[Tensor, ...]:
        noise, bound = self._noise(projection.name, rows, inputs), projection.inputs**-0.5
        size, strides = (rows.stop - rows.start, inputs.stop - inputs.start), (self._ROW_STEP, 1)
        if not (group_size := projection.format.packed_group(inputs)):
            return ((noise * bound).bfloat16().as_strided(size, strides),)
        codes, groups = (noise * 7.49 + 8).round().byte().as_strided(size, strides), (size[0], size[1] // group_size)
        return codes, torch.full(groups, bound / 7, dtype=torch.float16), torch.full(groups, 8, dtype=torch.uint8)

    def _noise(self, name: str, rows: slice, inputs: slice) -> Tensor:
        pool = self._pool[zlib.crc32(name.encode()) % self._OFFSETS :]
        return pool[rows.start * self._ROW_STEP + inputs.start : (rows.stop - 1) * self._ROW_STEP + inputs.stop]
