"""Proves the small all-reduce against NCCL, and times both. Never run across real cards.

All ranks of a group run this together, and agree on every finding, so they make the same calls and the same choice.
"""

import time
import zlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rankguard.rpc.messages import Launch
from rankguard.runtime.cuda.card import open_card
from rankguard.runtime.cuda.cases import relative_errors
from rankguard.runtime.cuda.small_all_reduce import Method, SymmetricBuffer
from rankguard.runtime.distributed import Communicator
from rankguard.runtime.self_check import TOLERANCES
from rankguard.spec.deployment import ITEM_BYTES, Deployment
from rankguard.spec.kernel_choices import SmallAllReduce

MAX_BYTES = 4 * 2**20  # Above this, bandwidth sets the time, and not latency.
_MARGIN = 0.95  # The candidate must take at most this share of NCCL's time.
_CALLS_IN_A_GRAPH, _ROUNDS = 20, 5


def candidate_sizes(deployment: Deployment) -> list[int]:
    """The sizes to try, in tokens."""
    row_bytes = deployment.shape.hidden * ITEM_BYTES[deployment.dtype]
    most = max(1, min(deployment.max_step_tokens, MAX_BYTES // row_bytes))
    return [2**power for power in range((most - 1).bit_length())] + [most]


class AllReduceProof:
    def __init__(self, launch: Launch, communicator: Communicator, buffer: SymmetricBuffer) -> None:
        self._deployment, self._communicator, self._buffer = launch.deployment, communicator, buffer
        self._card = open_card(launch.device_id)  # A new graph pool, which is freed with these graphs.
        self._replays: list[Callable[[], None]] = []  # Kept, as torch cannot reuse a pool whose last graph is gone.
        self._generator = torch.Generator().manual_seed(launch.rank)

    def choose(self) -> SmallAllReduce:
        """Goes up through the sizes until NCCL is as fast. One-shot serves the smallest, until two-shot beats it."""
        buffer, tokens, one_shot_tokens = self._buffer, 0, 0
        for size in candidate_sizes(self._deployment):
            methods: list[Method] = [buffer.one_shot] * (one_shot_tokens == tokens)
            methods += [buffer.two_shot] * buffer.has_two_shot
            for method in methods:
                if problem := self.problem_of(method, size):
                    return SmallAllReduce(reason=f"for {size} tokens {problem}", has_failed=True)
            times = {method: self.nanoseconds(method, size) for method in methods}
            best, nccl = min(methods, key=times.__getitem__), self.nanoseconds(None, size)
            if times[best] > _MARGIN * nccl:
                reason = f"for {size} tokens it takes {times[best] / 1e3:.1f} µs, and NCCL {nccl / 1e3:.1f}"
                return SmallAllReduce(tokens, one_shot_tokens, reason)
            tokens, one_shot_tokens = size, size if best == buffer.one_shot else one_shot_tokens
        return SmallAllReduce(tokens, one_shot_tokens)

    def problem_of(self, method: Method, size: int) -> str | None:
        """Compares a method with NCCL, and says what is wrong with it, if anything.

        Each call gets new values, so a stale read shows. The eager call is a token short, as eager steps have any size.
        """
        communicator, values = self._communicator, self._zeros(size)
        replay = self._capture(method, values, 1)
        for in_graph in (False, True, True):
            part = values if in_graph else values[: max(1, size - 1)]
            part.copy_(torch.randn(part.shape, generator=self._generator))
            expected = communicator.all_reduce(part.clone())
            if in_graph:
                replay()
            else:
                communicator.all_reduce(part, method)
            error = float(relative_errors(part, expected).max())
            if not communicator.min_over_ranks(int(error <= TOLERANCES[self._deployment.dtype])):
                return "its sums differ from NCCL's"
            if len(set(communicator.gather(zlib.crc32(part.cpu().view(torch.uint8).numpy().tobytes())))) > 1:
                return "its sums differ between the ranks, which could then sample different tokens"
        return None

    def nanoseconds(self, method: Method | None, size: int) -> int:
        """The time of one call on the slowest rank. A `method` of None is NCCL."""
        replay, times = self._capture(method, self._zeros(size), _CALLS_IN_A_GRAPH), []
        for _ in range(_ROUNDS):  # Each round lines the ranks up for the next.
            began = time.perf_counter_ns()
            replay()
            self._card.synchronize()
            times.append(time.perf_counter_ns() - began)
        return max(self._communicator.gather(min(times) // _CALLS_IN_A_GRAPH))

    def _capture(self, method: Method | None, values: Tensor, calls: int) -> Callable[[], None]:
        call = partial(self._communicator.all_reduce, values, method)

        def work() -> None:
            for _ in range(calls):
                call()

        self._replays.append(work if self._deployment.enforce_eager else self._card.capture(work, call))
        return self._replays[-1]

    def _zeros(self, size: int) -> Tensor:
        rows = self._buffer.rows
        return torch.zeros(size, rows.shape[1], dtype=rows.dtype, device=rows.device)
