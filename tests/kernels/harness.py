"""Holds any device's kernels to their twin. The trials live in the package, since `rankguard doctor` runs them."""

from rankguard.kernels.trial import (
    HOST,
    STEPS,
    errors_against_twin,
    make_batch,
    make_deployment,
    nan_cache,
    random_matrix,
    random_weights,
    sampling_cases,
    shuffled_block_tables,
    tolerance,
    wrong_draws,
)

__all__ = [
    "STEPS",
    "assert_matches_twin",
    "assert_samples_like_twin",
    "make_batch",
    "make_deployment",
    "nan_cache",
    "random_matrix",
    "random_weights",
    "sampling_cases",
    "shuffled_block_tables",
]


def assert_matches_twin(deployment, make_kernels, packing, **options):
    """`make_kernels(deployment, rank, weights, cache)`. Options: rank, steps as lists of (row, start, stop), device."""
    errors = errors_against_twin(deployment, make_kernels, packing, **options)
    assert max(errors.values()) <= tolerance(deployment), errors


def assert_samples_like_twin(kernels, vocab, repeats=1, device=HOST):
    wrong = wrong_draws(kernels, vocab, repeats, device)
    assert not wrong, f"rows {wrong} of sampling_cases({vocab}, {repeats})"
