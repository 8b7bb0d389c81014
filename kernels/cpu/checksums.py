"""Checksums of the cache's blocks and states.

A second read of a long prefix would delay its first token by a sixth. So attention sums each page that is asked for
while that is in the core's cache, and only the blocks that it did not read whole are read again.
"""

import numpy as np
import torch
from torch import Tensor

from rankguard.kernels.cpu import structs
from rankguard.kernels.cpu.recorder import Recorder
from rankguard.kernels.cpu.structs import CHECKSUM_WORDS, address_of
from rankguard.kernels.cpu.threads import Phase, Program, Team


class CacheSums:
    def __init__(self, recording: Recorder, team: Team) -> None:
        self._cache, self._step, self._team = recording.cache, recording.step, team
        self._pages_in_block = recording.pages_in_block
        self._sums, self._tasks = structs.Checksums(), structs.Rows()
        self._program = Program(Phase("sum_words", self._sums, self._tasks, (self._tasks, "count")))
        self._places = np.full(self._cache.num_blocks, -1, np.int32)
        self._expected: list[int] = []
        self._step.sum_places = address_of(self._places)

    def expect(self, blocks: list[int]) -> None:
        if self._expected:
            self._places[self._expected], self._step.page_sums = -1, 0
        self._expected = blocks
        if blocks:
            self._places[blocks] = np.arange(len(blocks))
            self._pages = np.zeros((self._pages_in_block, len(blocks), 2), np.int64)
            self._step.page_sums, self._step.places = address_of(self._pages), len(blocks)

    def checksum(self, words: Tensor, indices: Tensor) -> Tensor:
        if words is not self._cache.block_words or indices.tolist() != self._expected:
            return self._read(words, indices)
        sums, counts = torch.from_numpy(self._pages.sum(0)).unbind(1)
        if (is_partial := counts != words.shape[2]).any():
            sums[is_partial] = self._read(words, indices[is_partial])
        self.expect([])
        return sums

    def _read(self, words: Tensor, indices: Tensor) -> Tensor:
        sums, width = self._sums, words.shape[2]
        result = words.new_empty(len(indices), -(-width // CHECKSUM_WORDS))
        sums.words, sums.width, sums.indices = words.data_ptr(), width, indices.data_ptr()
        sums.result, sums.tasks_per_row, self._tasks.count = result.data_ptr(), result.shape[1], result.numel()
        self._team.run(self._program)
        return result.sum(1)
