"""Holds any device's kernels to their twin. The trials live in the package, since `rankguard doctor` runs them."""

import torch

from rankguard.kernels.ops import Matrix
from rankguard.runtime.trial import (
    HOST,
    STEPS,
    Tap,
    errors_against_twin,
    make_batch,
    make_deployment,
    nan_cache,
    random_decoder,
    random_values,
    sampling_cases,
    shuffled_block_tables,
    tolerance,
    wrong_samples,
)
from rankguard.spec.model_shape import AttentionSpec, MlpSpec

__all__ = [
    "STEPS",
    "Tap",
    "assert_matches_twin",
    "assert_samples_like_twin",
    "layers_of",
    "make_batch",
    "make_deployment",
    "nan_cache",
    "random_decoder",
    "random_matrix",
    "sampling_cases",
    "shuffled_block_tables",
]


def layers_of(*windows, biased=False, head_norms=False):
    """Keywords for `make_deployment`: a pattern with a layer for each window, or one layer with none."""
    norms = ("q_norm", "k_norm") if head_norms else None
    attentions = (
        AttentionSpec(head_norms=norms, qkv_bias=biased, output_bias=biased, window=w) for w in windows or [0]
    )
    return {"layer_pattern": tuple((attention, MlpSpec(bias=biased)) for attention in attentions)}


def random_matrix(form, packing, generator, device=HOST):
    layout = packing.layout(form).items()
    matrix = Matrix(form, {name: torch.zeros(dims, dtype=dtype, device=device) for name, (dims, dtype) in layout})
    packing.pack(random_values(form, generator), matrix)
    return matrix


def assert_matches_twin(deployment, make_backend, packing, **options):
    """`make_backend(deployment, rank, decoder, cache)`. Options: rank, steps as lists of (row, start, stop), device."""
    errors = errors_against_twin(deployment, make_backend, packing, **options)
    assert max(errors.values()) <= tolerance(deployment), errors


def assert_samples_like_twin(backend, vocab, repeats=1, device=HOST):
    wrong = wrong_samples(backend, vocab, repeats, device)
    assert not wrong, f"rows {wrong} of sampling_cases({vocab}, {repeats})"
