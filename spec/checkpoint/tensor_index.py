"""Where a checkpoint's tensors lie, and whether they are all there. It reads safetensors headers, with no torch."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankguard.spec.checkpoint.weight_plan import sublayer_plan
from rankguard.spec.errors import SetupError
from rankguard.spec.model_shape import ModelShape
from rankguard.spec.sharding import split
from rankguard.spec.weight_formats import FLOATS, Expected

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class StoredTensor(NamedTuple):
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def weight_files(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    try:
        return sorted(set(msgspec.json.decode((folder / INDEX_FILE).read_bytes(), type=_Index).weight_map.values()))
    except (OSError, msgspec.MsgspecError) as error:
        raise SetupError(f"cannot read {folder / INDEX_FILE}: {error}") from None


def index_tensors(folder: Path, shape: ModelShape) -> dict[str, StoredTensor]:
    """Raises SetupError for a truncated shard, or a tensor that is missing or is not what config.json says."""
    index: dict[str, StoredTensor] = {}
    for file in weight_files(folder):
        index |= _read_header(folder / file)
    head = f"{shape.names.head}.weight"
    if shape.tied and head in index:  # Tied weights are saved under either of their names.
        index.setdefault(f"{shape.names.embedding}.weight", index[head])
    for name, (dimensions, dtypes) in _expected_tensors(shape):
        if name not in index:
            untied = ", and tie_word_embeddings is false" if name == head else ""
            raise SetupError(f"the checkpoint in {folder} lacks the tensor {name}{untied}")
        found = index[name]
        where = f"{found.path}: {found.name}"
        if found.shape != dimensions:
            raise SetupError(f"{where} has the shape {list(found.shape)}, but config.json implies {list(dimensions)}")
        if found.dtype not in dtypes:
            raise SetupError(f"{where} has the type {found.dtype}, not {' or '.join(dtypes)}")
        if found.stop - found.start != math.prod(dimensions) * dtypes[found.dtype]:
            raise SetupError(f"{found.path} is damaged: the bytes of {found.name} do not match its shape")
    return index


def has_own_head(index: dict[str, StoredTensor], shape: ModelShape) -> bool:
    """Whether the checkpoint holds both a head and an embedding, and their bytes differ."""
    head, embedding = index.get(f"{shape.names.head}.weight"), index.get(f"{shape.names.embedding}.weight")
    if head is None or embedding is None or head is embedding:
        return False
    if (head.dtype, head.shape) != (embedding.dtype, embedding.shape):
        return True
    return any(left != right for left, right in zip(_chunks(head), _chunks(embedding), strict=False))


def _chunks(tensor: StoredTensor, size: int = 2**20) -> Iterator[bytes]:
    with tensor.path.open("rb") as file:
        file.seek(tensor.start)
        for start in range(tensor.start, tensor.stop, size):
            yield file.read(min(size, tensor.stop - start))


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = msgspec.json.decode(file.read(length) if length <= _MAX_HEADER_BYTES else b"", type=dict)
        header.pop("__metadata__", None)
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
        size = path.stat().st_size
    except FileNotFoundError:
        raise SetupError(f"{path} is missing (weights are read from safetensors files only)") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.MsgspecError, ValueError):
        raise SetupError(f"{path} is truncated, or is no safetensors file (a Git LFS pointer, perhaps)") from None
    base = 8 + length
    expected = base + max((entry.data_offsets[1] for entry in entries.values()), default=0)
    if size != expected:
        state = "truncated" if size < expected else "damaged"
        raise SetupError(f"{path} is {state}: it has {size:,} bytes, and its header describes {expected:,}")
    return {
        name: StoredTensor(name, path, entry.dtype, entry.shape, *(base + offset for offset in entry.data_offsets))
        for name, entry in entries.items()
    }


def _expected_tensors(shape: ModelShape) -> Iterator[tuple[str, Expected]]:
    (whole,), names = split(shape, 1), shape.names
    for name in [names.embedding] if shape.tied else [names.embedding, names.head]:
        yield f"{name}.weight", ((shape.vocab, shape.hidden), FLOATS)
    for layer in range(shape.layers):
        for spec in shape.layer(layer):
            matrices, norms = sublayer_plan(shape, whole, layer, spec)
            for name, size in norms.values():
                yield f"{name}.weight", ((size,), FLOATS)
            for stored in (projection for matrix in matrices.values() for projection, _ in matrix.slices):
                for part, expected in stored.format.tensors(stored.outputs, stored.inputs).items():
                    yield f"{stored.name}.{part}", expected
                if stored.biased:
                    yield f"{stored.name}.bias", ((stored.outputs,), FLOATS)
    yield f"{names.final_norm}.weight", ((shape.hidden,), FLOATS)
