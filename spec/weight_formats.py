"""How a checkpoint stores a matrix. A format names its tensors, says where ranks may cut it, and reads a slice of it.

The front imports this file and loads no torch, so a format reads through `Tensors`, which a rank supplies.
"""

import math
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from msgspec import Struct

from rankguard.spec.errors import SetupError

# A tensor's dimensions, and the bytes of each safetensors type that it may have.
Expected = tuple[tuple[int, ...], dict[str, int]]
FLOATS = {"BF16": 2, "F16": 2, "F32": 4}
_WORDS = {"I32": 4}
_ALL = slice(None)


class MatrixForm(NamedTuple):
    """A rank's part of a matrix as every backend packs it, whatever format it was read from."""

    outputs: int
    inputs: int
    group_size: int = 0  # Inputs that share a scale and a zero in a 4-bit matrix, a multiple of 16. 0 is dense.
    biased: bool = False
    gated: bool = False  # The first half of the outputs is SwiGLU's gate, and the second what it multiplies.

    def packed_bytes(self, item_bytes: int) -> int:
        weights, bias = self.outputs * self.inputs, 4 * self.outputs * self.biased
        return bias + (weights // 2 + 3 * weights // self.group_size if self.group_size else weights * item_bytes)


class Projection(NamedTuple):
    """A whole matrix, as the checkpoint has it."""

    name: str
    outputs: int
    inputs: int
    format: "WeightFormat"
    biased: bool = False


class Tensors(Protocol):
    """A checkpoint's tensors, as torch's."""

    def path(self, name: str) -> Path | None: ...

    def read(self, name: str, *ranges: slice) -> Any: ...

    def unpack_outputs(self, words: Any, order: tuple[int, ...]) -> Any:
        """From int32 [n, outputs / 8], whose nibble i of word c is output 8c + order[i], to uint8 [outputs, n]."""

    def unpack_inputs(self, words: Any) -> Any:
        """From int32 [inputs / 8, outputs], with nibbles in plain order, to uint8 [outputs, inputs]."""


class Dense(Struct, frozen=True, tag=True):
    method: ClassVar[str] = "not quantized"
    group_size: ClassVar[int] = 0  # Ranks split the MLP between groups of this many columns. 0 is anywhere.

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return {"weight": ((outputs, inputs), FLOATS)}

    def packed_group(self, inputs: slice) -> int:
        """The `MatrixForm.group_size` of a rank that holds these inputs."""
        return 0

    def read(self, tensors: Tensors, projection: Projection, rows: slice, inputs: slice) -> tuple[Any, ...]:
        """The leading fields of a `MatrixValues`."""
        return (tensors.read(f"{projection.name}.weight", rows, inputs),)


class _FourBit(Struct, frozen=True, tag=True):
    """Codes, and a scale and a zero for each output and group of inputs. An int32 word holds eight codes or zeros."""

    group_size: int
    whole_rows: bool = False  # The checkpoint has one group for each output, which loading repeats.

    def packed_group(self, inputs: slice) -> int:
        """Where a rank's heads cut a group, its scale is repeated over smaller ones."""
        return math.gcd(self.group_size, inputs.start, inputs.stop)

    def _group_of(self, column: int) -> int:
        return 0 if self.whole_rows else column // self.group_size

    def _group_tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = self._group_of(inputs - 1) + 1
        return {"qzeros": ((groups, outputs // 8), _WORDS), "scales": ((groups, outputs), FLOATS)}

    def _read_groups(self, tensors: Tensors, name: str, rows: slice, inputs: slice, order: tuple[int, ...]) -> Any:
        groups = [self._group_of(first) for first in range(inputs.start, inputs.stop, self.packed_group(inputs))]
        zeros = tensors.unpack_outputs(tensors.read(f"{name}.qzeros", _ALL, _words(rows)), order)
        return tensors.read(f"{name}.scales", _ALL, rows).T.half()[:, groups], zeros[:, groups]


class Awq(_FourBit, frozen=True):
    method: ClassVar[str] = "awq"
    order: ClassVar[tuple[int, ...]] = (0, 2, 4, 6, 1, 3, 5, 7)

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return {"qweight": ((inputs, outputs // 8), _WORDS)} | self._group_tensors(outputs, inputs)

    def read(self, tensors: Tensors, projection: Projection, rows: slice, inputs: slice) -> tuple[Any, ...]:
        codes = tensors.unpack_outputs(tensors.read(f"{projection.name}.qweight", inputs, _words(rows)), self.order)
        return codes, *self._read_groups(tensors, projection.name, rows, inputs, self.order)


class Gptq(_FourBit, frozen=True):
    method: ClassVar[str] = "gptq"
    zero_offset: int = 1  # The first version stores each zero less one, and `gptq_v2` as it is.

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return {"qweight": ((inputs // 8, outputs), _WORDS)} | self._group_tensors(outputs, inputs)

    def read(self, tensors: Tensors, projection: Projection, rows: slice, inputs: slice) -> tuple[Any, ...]:
        name, in_order = projection.name, list(map(self._group_of, range(projection.inputs)))
        if (path := tensors.path(f"{name}.g_idx")) and tensors.read(f"{name}.g_idx", _ALL).tolist() != in_order:
            raise SetupError(f"{path}: {name}.g_idx is out of order (desc_act), which is not supported")
        scales, zeros = self._read_groups(tensors, name, rows, inputs, tuple(range(8)))
        codes = tensors.unpack_inputs(tensors.read(f"{name}.qweight", _words(inputs), rows))
        return codes, scales, zeros + self.zero_offset


WeightFormat = Dense | Awq | Gptq


def _words(codes: slice) -> slice:
    return slice(codes.start // 8, codes.stop // 8)
