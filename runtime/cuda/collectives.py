"""Collectives between two ticks of the device's progress counter. They only queue work, so a graph can hold them."""

from torch import Tensor

from rankguard.kernels.cuda.progress import Ticker
from rankguard.runtime.distributed import Communicator


class CudaCollectives:
    def __init__(self, communicator: Communicator, ticker: Ticker) -> None:
        self._communicator = communicator
        self._ticker = ticker
        self._alone = communicator.ranks == 1  # One kernel then makes both ticks.

    def all_reduce(self, partial: Tensor) -> Tensor:
        self._ticker.enter(partial, and_leave=self._alone)
        if not self._alone:
            self._communicator.add_up(partial)
            self._ticker.leave()
        return partial

    def gather_logits(self, partial: Tensor) -> Tensor:
        self._ticker.enter(partial, and_leave=self._alone)
        logits = self._communicator.gather_logits(partial)
        if not self._alone:
            self._ticker.leave()
        return logits

    def tally(self) -> Tensor:
        return self._ticker.tally()
