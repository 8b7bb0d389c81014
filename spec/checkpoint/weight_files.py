"""A checkpoint's safetensors files, and where each tensor lies in them. It reads their headers, with no torch."""

import math
from pathlib import Path
from typing import NamedTuple

import msgspec

from rankguard.spec.errors import SetupError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_ITEM_BYTES = {"F32": 4, "I32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "U8": 1}  # Of the types that are ever read.


class StoredTensor(NamedTuple):
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int
    # What is read from there: it may be turned, and then cut to one half of its rows, which leaves these dimensions.
    dimensions: tuple[int, ...]
    transposed: bool = False
    half: int | None = None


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


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    return {name: tensor for file in weight_files(folder) for name, tensor in _read_header(folder / file).items()}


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
    tensors = {}
    for name, entry in entries.items():
        (start, stop), item = entry.data_offsets, _ITEM_BYTES.get(entry.dtype)
        if item and (start < 0 or stop - start != math.prod(entry.shape) * item):
            raise SetupError(f"{path} is damaged: the bytes of {name} do not match its shape")
        tensors[name] = StoredTensor(name, path, entry.dtype, entry.shape, base + start, base + stop, entry.shape)
    return tensors
