"""Sums of rows, gates, and RMSNorm."""

import math

import numpy as np

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.language import Pointer, Struct, inlined, is_null, phase
from rankguard.kernels.cpu.native.vectors import LANES, first_lane, fma, load, sigmoid, spread, store, sum_of
from rankguard.kernels.cpu.structs import ROW_GROUP


@phase(structs.Norm)
def add_and_normalize(norm: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is a group of rows."""
    width, scale = norm.width, np.float32(norm.delta_scale)
    for row in range(first * ROW_GROUP, min(stop * ROW_GROUP, rows.count)):
        token = step.logit_tokens[row] if norm.logit_rows_only else row
        residual, delta = norm.residual + token * width, norm.delta + token * width
        if not is_null(norm.delta_norm):
            normalize(delta, norm.delta_norm, width, norm.epsilon, delta)
        for index in range(width):
            residual[index] += delta[index] * scale
        normalize(residual, norm.weight, width, norm.epsilon, norm.result + row * width)


@phase(structs.Norm)
def normalize_rows(norm: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is a group of rows."""
    for row in range(first * ROW_GROUP, min(stop * ROW_GROUP, rows.count)):
        normalize(
            norm.delta + row * norm.delta_stride, norm.weight, norm.width, norm.epsilon, norm.result + row * norm.width
        )


@phase(structs.Gate)
def gate_rows(gate: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is a group of rows. Rows with a gate for each column are whole heads, so whole vectors fit them."""
    width = gate.width
    for row in range(first * ROW_GROUP, min(stop * ROW_GROUP, rows.count)):
        values = gate.values + row * width
        if gate.gates_stride == 1:
            share = first_lane(sigmoid(spread(gate.gates[row])))
            for index in range(width):
                values[index] *= share
        else:
            gates = gate.gates + ((row + 1) * gate.gates_stride - width)
            for index in range(0, width, LANES):
                store(values + index, load(values + index) * sigmoid(load(gates + index)))


@phase(structs.Sum)
def add_rows(terms: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is a group of rows."""
    total, other = terms.total, terms.other
    for index in range(first * ROW_GROUP * terms.width, min(stop * ROW_GROUP, rows.count) * terms.width):
        total[index] += other[index]


@inlined
def normalize(source: Pointer, weight: Pointer, width: int, epsilon: float, result: Pointer) -> None:
    whole = width - width % LANES
    squares = spread(0.0)
    for index in range(0, whole, LANES):
        squares = fma(load(source + index), load(source + index), squares)
    total = sum_of(squares)
    for index in range(whole, width):
        total += source[index] * source[index]
    scale = np.float32(1.0 / math.sqrt(total / width + epsilon))
    for index in range(0, whole, LANES):
        store(result + index, load(source + index) * scale * load(weight + index))
    for index in range(whole, width):
        result[index] = source[index] * scale * weight[index]
