# mypy: allow-untyped-decorators
"""Progress counters that the device advances, so they show the work done and not the work queued."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from rankguard.kernels.cuda.target import INTERPRETED
from rankguard.kernels.ops import FIRST_BAD_TICK, PROGRESS_FIELDS, TICKS, WAITED_NS

_TICKS = tl.constexpr(TICKS)
_WAITED_NS = tl.constexpr(WAITED_NS)
_FIRST_BAD_TICK = tl.constexpr(FIRST_BAD_TICK)
_ENTERED_AT = tl.constexpr(PROGRESS_FIELDS)
_ROWS = tl.constexpr(256)


class Ticker:
    """The counters live on the device. Each tick also writes them to `published`, which is pinned host memory."""

    def __init__(self, published: Tensor, device: torch.device, ranks: int) -> None:
        self._published, self._alone = published, ranks == 1
        self._counters = torch.zeros(PROGRESS_FIELDS + 1, dtype=torch.int64, device=device)

    @contextmanager
    def ticking(self, partial: Tensor) -> Iterator[None]:
        """A lone rank waits for nobody, so one kernel makes both its ticks."""
        _enter[(1,)](self._counters, self._published, partial, *partial.shape, _host_clock(), 1 + self._alone)
        yield
        if not self._alone:
            _leave[(1,)](self._counters, self._published, _host_clock(), num_warps=1)

    def tally(self) -> Tensor:
        counters = self._counters[:PROGRESS_FIELDS].clone()
        self._counters[FIRST_BAD_TICK].zero_()
        return counters


def keep_counting(counter: Tensor, limit: int) -> None:
    """Launches one kernel that counts in an int64 until it is killed, or reaches `limit`."""
    _keep_counting[(1,)](counter, limit, num_warps=1)


def _host_clock() -> int | None:
    return time.monotonic_ns() if INTERPRETED else None


@triton.jit(do_not_specialize=["partial", "count"])
def _enter(
    counters: tl.tensor,
    published: tl.tensor,
    partial: tl.tensor,
    count: tl.int32,
    WIDTH: tl.constexpr,
    host_clock: tl.tensor,
    STEP: tl.constexpr,
) -> None:
    bad = tl.full([_ROWS], 0, tl.int32)
    for first in range(0, count, _ROWS):
        row = first + tl.arange(0, _ROWS).to(tl.int64)
        column = tl.load(partial + row * WIDTH, row < count, other=0.0).to(tl.float32)
        bad |= tl.where(tl.abs(column) < float("inf"), 0, 1)
    ticks, first_bad = tl.load(counters + _TICKS), tl.load(counters + _FIRST_BAD_TICK)
    first_bad = tl.where((first_bad == 0) & (tl.max(bad, 0) > 0), ticks + 1, first_bad)
    tl.store(counters + _TICKS, ticks + STEP)
    tl.store(counters + _FIRST_BAD_TICK, first_bad)
    tl.store(counters + _ENTERED_AT, globaltimer() if host_clock is None else host_clock)
    tl.store(published + _FIRST_BAD_TICK, first_bad)
    tl.store(published + _TICKS, ticks + STEP)


@triton.jit
def _leave(counters: tl.tensor, published: tl.tensor, host_clock: tl.tensor) -> None:
    now = globaltimer() if host_clock is None else host_clock
    waited = tl.load(counters + _WAITED_NS) + tl.maximum(now - tl.load(counters + _ENTERED_AT), 0)
    ticks = tl.load(counters + _TICKS) + 1
    tl.store(counters + _WAITED_NS, waited)
    tl.store(counters + _TICKS, ticks)
    tl.store(published + _WAITED_NS, waited)
    tl.store(published + _TICKS, ticks)


@triton.jit
def _keep_counting(counter: tl.tensor, LIMIT: tl.constexpr) -> None:
    count = tl.atomic_add(counter, 1, scope="sys")
    while count + 1 < LIMIT:
        count = tl.atomic_add(counter, 1, scope="sys")
