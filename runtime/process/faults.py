"""Faults that `/chaos` asks a rank to suffer. Each leaves the same evidence as the real thing, and no other."""

import math
import os
import random
import signal
import threading
import time

import torch
from torch import Tensor

from rankguard.kernels.cache import KVCache
from rankguard.kernels.ops import Collectives
from rankguard.rpc.messages import Inject, LastingFaults, Launch, Step
from rankguard.runtime.device import Device, DeviceError, Region
from rankguard.runtime.step.runner import Runner
from rankguard.spec.deployment import ITEM_BYTES

FAULT_AT_COLLECTIVE = 2  # The all-reduce after the first sublayer, which every model has.
WRONG_FACTOR = 1 + 2**-7  # The least error that changes every value in bfloat16.


def check_device(*, lost: bool) -> None:
    if lost:
        raise DeviceError("the device does not answer (injected)")


def with_device_faults(lasting: LastingFaults, collectives: Collectives[Tensor]) -> Collectives[Tensor]:
    """A device's own faults strike all its work, inside a step or not."""
    if lasting.slow_factor == 1 and not lasting.wrong_arithmetic:
        return collectives
    return _FaultyCollectives(collectives, None, lasting.slow_factor, lasting.wrong_arithmetic)


class Faults:
    def __init__(self, launch: Launch, device: Device, weights: Region, cache: KVCache) -> None:
        self._device, self._weights, self._cache = device, weights, cache
        self._rank, self._lasting = launch.rank, launch.faults
        # A fault cannot strike inside a CUDA graph, and NCCL needs all ranks to leave their graphs together.
        self._follows_peers = launch.deployment.device == "cuda"
        self._once: dict[int, str] = {}
        self._slow: dict[int, float] = {}
        self._step_began = 0.0

    def inject(self, message: Inject) -> None:
        self._lasting = message.lasting
        check_device(lost=self._lasting.device_lost)
        if message.action == "slow":
            self._slow[message.victim] = message.slow_factor
        elif message.action == "end_slow":
            self._slow.pop(message.victim, None)
        elif message.action == "clear":
            self._once, self._slow = {}, {}
        elif message.action == "bit_flip":
            if message.victim == self._rank:
                self._flip_a_bit()
        elif message.action == "cache_flip":
            if message.victim == self._rank:
                self._flip_a_sign(message.block)
        elif message.action:
            self._once[message.victim] = message.action

    def before_step(self, step: Step, runner: Runner, collectives: Collectives[Tensor]) -> Collectives[Tensor] | None:
        """Returns collectives to run the step over, if a fault is to strike inside it."""
        self._step_began = time.monotonic()
        limit, poison = self._lasting.oom_above_tokens, self._lasting.poison_token_ids
        if self._lasting.bad_device:
            raise RuntimeError("the device fails in a step (injected)")
        if limit is not None and sum(segment.stop - segment.start for segment in step.segments) > limit:
            raise MemoryError(f"cannot allocate a step of more than {limit} tokens (injected)")
        if poison and runner.holds_any(step, poison):
            os.kill(os.getpid(), signal.SIGKILL)
        once, self._once = self._once, {}
        victims = once.keys() | self._slow.keys()
        if self._rank in victims or (self._follows_peers and (victims or self._lasting.strikes_group)):
            slow_factor = self._slow.get(self._rank, 1.0) * self._lasting.slow_factor
            return _FaultyCollectives(collectives, once.get(self._rank), slow_factor, self._lasting.wrong_arithmetic)
        return None if (faulty := self.on_device(collectives)) is collectives else faulty

    def starved_seconds(self) -> float:
        """`slow` stands for a busy host, which would show in the scheduler's statistics, so its steps say so too."""
        return time.monotonic() - self._step_began if self._rank in self._slow else 0.0

    def on_device(self, collectives: Collectives[Tensor]) -> Collectives[Tensor]:
        return with_device_faults(self._lasting, collectives)

    def _flip_a_sign(self, block: int) -> None:
        """Flips the highest bit of the block's first value, which every cache group uses."""
        self._cache.block_words[block, 0].view(torch.uint8)[ITEM_BYTES[self._cache.dtype] - 1] ^= 0x80

    def _flip_a_bit(self) -> None:
        """Flips a word's lowest bit, so a float stays finite. The rank's mapping is read-only, so this maps anew."""
        data, descriptor = self._weights.data, self._weights.descriptor
        if descriptor is not None:
            data = self._device.map_region(descriptor, len(data), writable=True).data
        # Within the first half, as the checksums lie at the end.
        data[4 * random.randrange(len(self._weights.data) // 8)] ^= 1


class _FaultyCollectives:
    def __init__(self, real: Collectives[Tensor], fault: str | None, slow_factor: float, is_wrong: bool) -> None:
        self._real = real
        self._is_wrong = is_wrong
        self._fault = fault
        self._slow_factor = slow_factor
        self._calls = 0
        self._computing_since = time.thread_time()

    def all_reduce(self, partial: Tensor) -> Tensor:
        self._calls += 1
        self._compute_badly(partial)
        match self._fault if self._calls == FAULT_AT_COLLECTIVE else None:
            case "hang":
                threading.Event().wait()
            case "error":
                raise RuntimeError("an injected error")
            case "nan":
                partial.fill_(math.nan)
            case "skip_collective":
                return partial
        total = self._real.all_reduce(partial)
        self._computing_since = time.thread_time()
        return total

    def gather_logits(self, partial: Tensor) -> Tensor:
        self._compute_badly(partial)
        return self._real.gather_logits(partial)

    def _compute_badly(self, partial: Tensor) -> None:
        """A slow device sleeps in proportion to CPU time, so that time spent descheduled is not multiplied too."""
        if self._is_wrong:
            partial.mul_(WRONG_FACTOR)
        if self._slow_factor > 1:
            time.sleep((self._slow_factor - 1) * (time.thread_time() - self._computing_since))
