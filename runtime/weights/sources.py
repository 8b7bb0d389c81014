"""Slices of a model's matrices, read from a checkpoint or made up."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from rankguard.kernels.ops import MatrixValues
from rankguard.spec.checkpoint.tensor_index import embedding_name, index_tensors
from rankguard.spec.checkpoint.weight_plan import EMBEDDING, Projection
from rankguard.spec.errors import SetupError
from rankguard.spec.model_shape import ModelShape
from rankguard.spec.sharding import Span

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_PLAIN_ORDER = tuple(range(8))


class WeightSource(Protocol):
    def norm(self, name: str, size: int) -> Tensor: ...

    def bias(self, projection: Projection, rows: Span) -> Tensor: ...

    def matrix(self, projection: Projection, rows: Span, inputs: Span) -> MatrixValues:
        """Without its bias. Scales and zeros are those of every group of the whole projection's inputs."""


class CheckpointWeights:
    """A file is mapped for one tensor at a time, so the pages that were read do not pile up in this process."""

    def __init__(self, folder: str, shape: ModelShape) -> None:
        self._index = index_tensors(Path(folder), shape)
        self._embedding = embedding_name(self._index, shape)
        self._method = shape.quantization.method if shape.quantization else None

    def norm(self, name: str, size: int) -> Tensor:
        return self._read(name, slice(size))

    def bias(self, projection: Projection, rows: Span) -> Tensor:
        return self._read(f"{projection.name}.bias", _range(rows))

    def matrix(self, projection: Projection, rows: Span, inputs: Span) -> MatrixValues:
        name = self._embedding if projection.name == EMBEDDING else projection.name
        if not projection.group_size:
            return MatrixValues(self._read(f"{name}.weight", _range(rows), _range(inputs)))
        scales = self._read(f"{name}.scales", slice(None), _range(rows)).T.half()
        zero_words = self._read(f"{name}.qzeros", slice(None), _range(rows, 8))
        if self._method == "awq":
            words = self._read(f"{name}.qweight", _range(inputs), _range(rows, 8))
            return MatrixValues(_unpack_outputs(words, _AWQ_ORDER), scales, _unpack_outputs(zero_words, _AWQ_ORDER))
        self._check_group_order(projection)
        words = self._read(f"{name}.qweight", _range(inputs, 8), _range(rows))
        zeros = _unpack_outputs(zero_words, _PLAIN_ORDER)
        return MatrixValues(_unpack_inputs(words), scales, zeros + 1 if self._method == "gptq" else zeros)

    def _check_group_order(self, projection: Projection) -> None:
        name = f"{projection.name}.g_idx"
        in_order = torch.arange(projection.inputs) // projection.group_size
        if name in self._index and not torch.equal(self._read(name, slice(None)).long(), in_order):
            raise SetupError(f"{self._index[name].path}: {name} is out of order (desc_act), which is not supported")

    def _read(self, name: str, *ranges: slice) -> Tensor:
        path = self._index[name].path
        try:
            with safe_open(path, framework="pt") as file:
                tensor: Tensor = file.get_slice(name)[ranges]
        except (OSError, SafetensorError) as error:
            raise SetupError(f"cannot read {name} from {path}: {error}") from None
        return tensor


class DummyWeights:
    """Each matrix is overlapping windows on one pool of noise, so any slice of it costs no more than a copy."""

    _ROW_STEP = 7
    _OFFSETS = 2**16

    def __init__(self, shape: ModelShape, seed: int) -> None:
        widest = max(shape.vocab, shape.intermediate, shape.hidden, shape.heads * shape.head_dim)
        size = self._OFFSETS + widest * (self._ROW_STEP + 1)
        self._pool = torch.rand(size, generator=torch.Generator().manual_seed(seed)) * 2 - 1

    def norm(self, name: str, size: int) -> Tensor:
        return torch.ones(size)

    def bias(self, projection: Projection, rows: Span) -> Tensor:
        return self._noise(f"{projection.name}.bias", rows, Span(0, 1))[:: self._ROW_STEP] / 16

    def matrix(self, projection: Projection, rows: Span, inputs: Span) -> MatrixValues:
        noise, bound = self._noise(projection.name, rows, inputs), projection.inputs**-0.5
        size, strides = (rows.size, inputs.size), (self._ROW_STEP, 1)
        if not projection.group_size:
            return MatrixValues((noise * bound).bfloat16().as_strided(size, strides))
        codes = (noise * 7.49 + 8).round().to(torch.uint8).as_strided(size, strides)
        groups = (rows.size, projection.inputs // projection.group_size)
        scales, zeros = torch.full(groups, bound / 7, dtype=torch.float16), torch.full(groups, 8, dtype=torch.uint8)
        return MatrixValues(codes, scales, zeros)

    def _noise(self, name: str, rows: Span, inputs: Span) -> Tensor:
        start = zlib.crc32(name.encode()) % self._OFFSETS + rows.start * self._ROW_STEP + inputs.start
        return self._pool[start : start + (rows.size - 1) * self._ROW_STEP + inputs.size]


def _range(span: Span, per_word: int = 1) -> slice:
    return slice(span.start // per_word, span.stop // per_word)


def _unpack_outputs(words: Tensor, order: tuple[int, ...]) -> Tensor:
    """From int32 [n, outputs / 8], whose nibble i of word c is output 8c + order[i], to uint8 [outputs, n]."""
    words = words.T.contiguous()
    codes = torch.empty((words.shape[0], 8, words.shape[1]), dtype=torch.uint8)
    for nibble, output in enumerate(order):
        codes[:, output] = (words >> 4 * nibble) & 15
    return codes.flatten(0, 1)


def _unpack_inputs(words: Tensor) -> Tensor:
    """From int32 [inputs / 8, outputs], with nibbles in plain order, to uint8 [outputs, inputs]."""
    pairs = words.T.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
