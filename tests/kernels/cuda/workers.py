"""Triton reads TRITON_INTERPRET when it is imported, so each mode gets processes of its own."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor


def start_workers(count=1, first_path=None, **environment):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _enter, (first_path, environment))


def _enter(first_path, environment):
    sys.path[:0] = [str(first_path)] if first_path else []
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(environment, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
