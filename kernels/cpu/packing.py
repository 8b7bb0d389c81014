"""Matrices as panels of 32 outputs, in the order in which native/tiles.py reads them. The layout suits every chip.

    dense   [4 strands, panels, inputs / 4, 32]
    4-bit   [1, panels, groups, the bytes of a group]

A panel has two halves of 16 outputs. In a gated matrix they are 16 gates and the 16 outputs that those multiply.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from rankguard.kernels.cpu.structs import HALF_PANEL, PANEL, STRANDS
from rankguard.kernels.ops import Layout, Matrix, MatrixValues
from rankguard.spec.model_shape import DType
from rankguard.spec.weight_formats import MatrixForm

SCALE_BYTES, ZERO_BYTES = 2 * PANEL, PANEL
PANELS_AT_ONCE = 64  # Bounds the temporary copies.


class CpuPacking:
    def __init__(self, dtype: DType) -> None:
        self._dtype: torch.dtype = getattr(torch, dtype)

    def layout(self, form: MatrixForm) -> Layout:
        panels = -(-form.outputs // PANEL)
        layout: Layout = {"panels": ((STRANDS, panels, -(-form.inputs // STRANDS), PANEL), self._dtype)}
        if form.group_size:
            group_bytes = SCALE_BYTES + ZERO_BYTES + form.group_size * HALF_PANEL
            layout["panels"] = (1, panels, form.inputs // form.group_size, group_bytes), torch.uint8
        if form.biased:
            layout["bias"] = (panels, 1, PANEL), torch.float32
        return layout

    def pack(self, values: MatrixValues, into: Matrix) -> None:
        form, panels = into.form, into.parts["panels"]
        if values.bias is not None:
            _fill(into.parts["bias"], values.bias[:, None].to(self._dtype), form)
        if values.scales is not None and values.zeros is not None:
            codes, scales, zeros = panels[0].split_with_sizes(
                [form.group_size * HALF_PANEL, SCALE_BYTES, ZERO_BYTES], 2
            )
            _fill(scales.view(torch.float16), values.scales, form)
            _fill(zeros, values.zeros, form)
            lines = torch.unflatten(codes, 2, (form.group_size, HALF_PANEL))
            for part, low, high in _halves(values.weight, form):
                lines[part] = torch.unflatten((low | high << 4).mT, 1, (-1, form.group_size))
        else:
            for index, strand in enumerate(panels):
                inputs = values.weight[:, index::STRANDS]
                _fill(strand[:, : inputs.shape[1]], inputs, form)


def _fill(panels: Tensor, rows: Tensor, form: MatrixForm) -> None:
    """Copies rows [outputs, depth] into panels [count, depth, 32]."""
    interleaved = panels.dtype == torch.bfloat16
    halves = (
        torch.unflatten(panels, 2, (HALF_PANEL, 2)).mT if interleaved else torch.unflatten(panels, 2, (2, HALF_PANEL))
    )
    for part, low, high in _halves(rows, form):
        halves[part, :, 0] = low.mT
        halves[part, :, 1] = high.mT


def _halves(rows: Tensor, form: MatrixForm) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields some panels' two halves, each [panels, 16, depth]."""
    for first in range(0, -(-form.outputs // PANEL), PANELS_AT_ONCE):
        part = slice(first, first + PANELS_AT_ONCE)
        if form.gated:
            low, high = (_panels(half, part, HALF_PANEL) for half in rows.chunk(2))
        else:
            low, high = _panels(rows, part, PANEL).chunk(2, dim=1)
        yield part, low, high


def _panels(rows: Tensor, part: slice, size: int) -> Tensor:
    rows = rows[part.start * size : part.stop * size]
    if missing := -len(rows) % size:
        rows = torch.nn.functional.pad(rows, (0, 0, 0, missing))
    return torch.unflatten(rows, 0, (-1, size))
