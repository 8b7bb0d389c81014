"""Choosing tokens, as `sample_rows` in kernels/reference.py defines it, without a sort.

Each filter shortens a list of candidates, which stays in the order of the ids.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.core import types

from rankguard.kernels import reference
from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.native.emit import F32
from rankguard.kernels.cpu.native.language import Pointer, Struct, as_floats, as_int32s, inlined, phase, primitive
from rankguard.kernels.cpu.native.vectors import (
    LANES,
    LOG2_E,
    Vector,
    any_of,
    bits_of,
    exp2,
    larger,
    largest_of,
    load,
    log,
    spread,
    spread_word,
    store,
    sum_of,
    to_floats,
    where,
)
from rankguard.kernels.cpu.structs import CANDIDATE_PADDING

LARGEST = float(np.finfo(np.float32).max)
LARGEST_BITS = 0x7F7FFFFF
STRIDE = 4 * LANES  # Four vectors at a time hide each operation's latency.

float_of = primitive(types.float32, types.int32)(lambda b, bits: b.bitcast(bits, F32))


class Candidates(NamedTuple):
    """Logits of -inf follow the last one, so that whole vectors can be read."""

    logits: Pointer
    ids: Pointer
    weights: Pointer


@phase(structs.Masking)
def mask_logits(masking: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is a mask. Most of its words allow all of their tokens, or none."""
    vocab = masking.vocab
    for index in range(first, stop):
        mask = masking.masks + index * masking.words
        for start in range(0, vocab, 32):
            word, logits = mask[1 + start // 32], masking.logits + (mask[0] * vocab + start)
            if word == 0 and start + 32 <= vocab:
                for offset in range(0, 32, LANES):
                    store(logits + offset, spread(np.float32(-math.inf)))
            elif word != -1:
                for bit in range(min(32, vocab - start)):
                    logits[bit] = logits[bit] if word >> bit & 1 else np.float32(-math.inf)


@phase(structs.Sampler)
def sample_tokens(sampler: Struct, step: Struct, rows: Struct, first: int, stop: int, scratch: Pointer) -> None:
    """A task is a row."""
    vocab, room = sampler.vocab, sampler.vocab + CANDIDATE_PADDING
    for row in range(first, stop):
        logits, sampling_params = sampler.logits + row * vocab, sampler.sampling_params + 4 * row
        best = _argmax(logits, vocab)
        if sampler.sampled and sampling_params[0] > 0 and logits[best] > -math.inf:
            candidates = Candidates(scratch, as_int32s(scratch + room), scratch + 2 * room)
            peak = np.float32(min(logits[best], LARGEST))
            count = _filter(candidates, logits, vocab, peak, sampling_params)
            _add_noise(candidates, count, peak, sampling_params[0], sampler.keys[2 * row], sampler.keys[2 * row + 1])
            best = candidates.ids[_argmax(candidates.weights, count)]
        sampler.result[row] = best


@inlined
def _argmax(values: Pointer, count: int) -> int:
    """The index of the first maximum. NaN never wins, and the answer is 0 if all are NaN or -inf."""
    peak, start, whole = np.float32(-math.inf), 0, count - count % STRIDE
    for index in range(0, whole, STRIDE):
        lanes = spread(peak)
        for offset in range(0, STRIDE, LANES):
            lanes = larger(lanes, load(values + (index + offset)))
        if any_of(lanes > peak):
            peak, start = largest_of(lanes), index
    for index in range(whole, count):
        if values[index] > peak:
            peak, start = values[index], index
    while peak > -math.inf and values[start] != peak:
        start += 1
    return start


@inlined
def _filter(candidates: Candidates, logits: Pointer, count: int, peak: float, sampling_params: Pointer) -> Any:
    temperature, top_k, top_p, min_p = sampling_params[0], sampling_params[1], sampling_params[2], sampling_params[3]
    for index in range(count):
        candidates.logits[index] = min(logits[index], np.float32(LARGEST)) if logits[index] > -math.inf else -math.inf
        candidates.ids[index] = index
    _pad(candidates, count)
    if min_p > 0:
        count = _keep_from(candidates, count, min(peak + temperature * math.log(min_p), peak), count)
    if 1 <= top_k < count:
        for index in range(count):
            candidates.weights[index] = 1.0
        count = _keep_heaviest(candidates, count, top_k)
    if top_p < 1:
        total = _weigh(candidates, count, peak, temperature)
        # All the tokens lighter than this together weigh less than what top_p leaves out.
        light = (1 - top_p) * total / (2 * count)
        count = _keep_from(candidates, count, peak + temperature * math.log(light), count)
        _weigh(candidates, count, peak, temperature)
        count = _keep_heaviest(candidates, count, max(top_p * total, 0.5))
    return count


@inlined
def _pad(candidates: Candidates, count: int) -> None:
    for index in range(count, count + STRIDE):
        candidates.logits[index] = -math.inf


@inlined
def _weigh(candidates: Candidates, count: int, peak: float, temperature: float) -> Any:
    total = spread(0.0)
    for index in range(0, count, LANES):
        weights = exp2((load(candidates.logits + index) - peak) / temperature * LOG2_E)
        store(candidates.weights + index, weights)
        total = total + weights
    return sum_of(total)


@inlined
def _keep_from(candidates: Candidates, count: int, lowest: float, ties: int) -> int:
    """Keeps the logits above `lowest`, and the first `ties` that equal it."""
    floor, kept = np.float32(max(lowest, -LARGEST)), 0
    for start in range(0, count, LANES):
        if any_of(load(candidates.logits + start) >= floor):
            for index in range(start, min(start + LANES, count)):
                logit = candidates.logits[index]
                candidates.logits[kept], candidates.ids[kept] = logit, candidates.ids[index]
                ties -= logit == floor
                kept += (logit > floor) | ((logit == floor) & (ties >= 0))
    _pad(candidates, kept)
    return kept


@inlined
def _keep_heaviest(candidates: Candidates, count: int, wanted: float) -> Any:
    """Keeps the fewest leading candidates that weigh `wanted`. The last one's logit is found by bisection."""
    low, high, above = -LARGEST_BITS, LARGEST_BITS + 1, 0.0
    while high - low > 1:
        middle = (low + high) >> 1
        weight = _weight_from(candidates, count, _nth_float(middle))
        if weight < wanted:
            high, above = middle, weight
        else:
            low = middle
            if weight == wanted:
                break
    lowest, ties = _nth_float(low), count
    if high - low == 1:
        ties = 0
        for index in range(count):
            if candidates.logits[index] == lowest and above < wanted:
                ties, above = ties + 1, above + candidates.weights[index]
    return _keep_from(candidates, count, lowest, ties)


@inlined
def _nth_float(place: int) -> Any:
    return float_of(place) if place >= 0 else -float_of(-place)


@inlined
def _weight_from(candidates: Candidates, count: int, lowest: float) -> Any:
    total = spread(0.0)
    for start in range(0, count, STRIDE):
        part = spread(-0.0)
        for offset in range(0, STRIDE, LANES):
            index = start + offset
            part = part + where(load(candidates.logits + index) >= lowest, load(candidates.weights + index), 0.0)
        total = total + part
    return sum_of(total)


@inlined
def _mix(word: Vector) -> Vector:
    word = (word ^ word >> 16) * reference.MIX_FIRST
    word = (word ^ word >> 13) * reference.MIX_SECOND
    return word ^ word >> 16


@inlined
def _add_noise(candidates: Candidates, count: int, peak: float, temperature: float, seed: int, position: int) -> None:
    """Leaves each scaled logit plus its Gumbel noise in the weights."""
    low, high, place = spread_word(seed), spread_word(seed >> 32), spread_word(position)
    inner = _mix(_mix(_mix(place + reference.KEY_OFFSET) ^ low) ^ high)
    outer = _mix(_mix(_mix(high + reference.KEY_OFFSET) ^ low) + place)
    for index in range(0, count, LANES):
        bits = _mix(_mix(bits_of(load(as_floats(candidates.ids + index))) ^ inner) + outer)
        uniform = (to_floats(bits >> 32 - reference.NOISE_BITS) + 0.5) * 2.0**-reference.NOISE_BITS
        store(
            candidates.weights + index, (load(candidates.logits + index) - peak) / temperature - log(0.0 - log(uniform))
        )
