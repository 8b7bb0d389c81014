"""Rows times a packed matrix, with its bias and SwiGLU, and the lookup of embeddings in one."""

from numba.core import types

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.formats import place_of, read_item
from rankguard.kernels.cpu.native.language import Pointer, Struct, caller, inlined, phase
from rankguard.kernels.cpu.native.vectors import LANES, LOG2_E, exp2, larger, load, store
from rankguard.kernels.cpu.structs import HALF_PANEL, INT4, PANEL, ROW_BLOCK, ROW_GROUP, STRANDS

DENSE_PREFETCH_BYTES, QUANTIZED_PREFETCH_BYTES = 512, 6144
STREAMING_ROWS = 2  # So few rows cross a panel once, and wait for memory rather than for arithmetic.

# The function's address, then tiles.PARAMETERS.
multiply = caller(None, types.int64, types.int64, None, types.int64, types.int64, *[None, types.int64] * 2, None)


@phase(structs.Product)
def multiply_panels(product: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is one block of rows times one panel."""
    matrix, width = product.matrix, product.width
    columns = HALF_PANEL if product.gated else PANEL
    for task in range(first, stop):
        first_row, panel = task // matrix.panel_count * ROW_BLOCK, task % matrix.panel_count
        count, kept = min(ROW_BLOCK, rows.count - first_row), min(columns, width - panel * columns)
        source, result = product.source + first_row * matrix.inputs, product.result + first_row * width
        if kept == PANEL:
            _multiply_panel(matrix, panel, source, count, result + panel * columns, width)
        else:
            _multiply_panel(matrix, panel, source, count, scratch, PANEL)
            for row in range(count):
                _finish(scratch + row * PANEL, product.gated, result + (row * width + panel * columns), kept)


@inlined
def _multiply_panel(matrix: Struct, panel: int, source: Pointer, rows: int, result: Pointer, stride: int) -> None:
    inputs, streaming = matrix.inputs, rows <= STREAMING_ROWS
    weights = matrix.panels + panel * matrix.panel_bytes
    start, start_stride = matrix.bias + panel * matrix.bias_stride, 0
    distance = QUANTIZED_PREFETCH_BYTES if matrix.format == INT4 else DENSE_PREFETCH_BYTES
    done = 0
    while done < inputs:
        depth = inputs if streaming else min(matrix.part_inputs, inputs - done)
        upcoming = weights + (distance if streaming else min(matrix.part_bytes, matrix.panel_bytes))
        multiply(
            matrix.multiply, source + done, inputs, rows, weights, depth, matrix.spacing,
            start, start_stride, result, stride, upcoming,
        )  # fmt: skip
        done, weights, start, start_stride = done + depth, weights + matrix.part_bytes, result, stride


@inlined
def _finish(sums: Pointer, gated: int, result: Pointer, count: int) -> None:
    if gated:
        gates = result if count == HALF_PANEL else sums
        for column in range(0, HALF_PANEL, LANES):
            gate = load(sums + column)
            decay = exp2(0.0 - larger(gate * LOG2_E, -126.0))
            store(gates + column, gate / (decay + 1.0) * load(sums + (HALF_PANEL + column)))
        if count == HALF_PANEL:
            return
    for column in range(count):
        result[column] = sums[column]


@phase(structs.Lookup)
def look_up_tokens(lookup: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is a group of tokens. Their residual starts at zero."""
    matrix, width = lookup.matrix, lookup.matrix.inputs
    for token in range(first * ROW_GROUP, min(stop * ROW_GROUP, rows.count)):
        result, residual = lookup.result + token * width, lookup.residual + token * width
        for index in range(width):
            result[index] = residual[index] = 0.0
        output = step.token_ids[token] - lookup.first_id
        if 0 <= output < lookup.ids:
            panel = matrix.panels + output // PANEL * matrix.panel_bytes
            place = place_of(output % PANEL, PANEL, matrix.format)
            for index in range(width):
                strand = panel + index % STRANDS * matrix.spacing
                result[index] = read_item(strand, index // STRANDS * PANEL + place, matrix.format)
