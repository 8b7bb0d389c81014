"""Triton reads TRITON_INTERPRET when it is imported, so each mode gets processes of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor


def start_workers(count=1, **environment):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _enter, (environment,))


def _enter(environment):
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(environment, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
