"""Decides what fits on the devices before any weight is loaded, and says what would make the rest fit."""

import logging
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from rankguard.spec.checkpoint import Checkpoint
from rankguard.spec.deployment import BLOCK_TOKENS, ITEM_BYTES, CacheDType, Deployment, DeviceReport
from rankguard.spec.errors import SetupError
from rankguard.spec.footprint import footprint
from rankguard.spec.model_shape import DType
from rankguard.spec.settings import Settings
from rankguard.spec.sharding import split
from rankguard.spec.units import format_bytes

log = logging.getLogger("rankguard")

STEP_TOKENS = {"cpu": 256, "cuda": 2048}
CPU_CACHE_BYTES = 4 * 2**30
USEFUL_LENGTH = 4096  # A length that is ours to choose is cut this far before the standby is given up.
_MOST_RANKS_SUGGESTED = 64


@dataclass(frozen=True)
class MemoryPlan:
    deployment: Deployment
    longest_request: int
    problem: str | None  # Why it does not fit.
    shortfall_bytes: int
    notes: tuple[str, ...]


def deploy(
    settings: Settings,
    checkpoint: Checkpoint,
    device: DeviceReport,
    ranks: int,
    ranks_per_device: int = 1,
    *,
    shrunk: bool = False,
) -> Deployment:
    """For a `shrunk` group --max-model-len is only a ceiling, since serving shorter requests beats serving none."""
    planner = Planner(settings, checkpoint, device, ranks, ranks_per_device, shrunk)
    plan = planner.plan()
    if plan.problem:
        cures = " or ".join(planner.cures())
        raise SetupError(plan.problem + (f"; it would fit with {cures}" if cures else ""))
    for note in plan.notes:
        log.warning("%s", note)
    return plan.deployment


@dataclass(frozen=True)
class Planner:
    settings: Settings
    checkpoint: Checkpoint
    device: DeviceReport
    ranks: int
    ranks_per_device: int = 1
    shrunk: bool = False

    @property
    def usable_bytes(self) -> int:
        """Of one device. As in vLLM, a stated cache size sets --gpu-memory-utilization aside."""
        if self.device.kind == "cpu" or self.settings.kv_cache_memory_bytes:
            return self.device.free_bytes
        return min(self.device.free_bytes, int(self.device.total_bytes * self.settings.gpu_memory_utilization))

    def plan(self) -> MemoryPlan:
        wanted = self._wanted()
        flexible = self.shrunk or self.settings.max_model_len is None
        needed = min(wanted.max_model_len, USEFUL_LENGTH) if flexible else wanted.max_model_len
        chosen, longest, notes = wanted, self._longest(wanted), []
        if longest < needed and wanted.standby:
            lean = replace(wanted, standby=False)
            if (lean_longest := self._longest(lean)) > longest:
                chosen, longest = lean, lean_longest
                if flexible or longest >= needed:
                    notes.append(
                        "The standby is off, since the model would not fit beside it. A failover will be slower."
                    )
        if flexible and longest < wanted.max_model_len:
            chosen = replace(chosen, max_model_len=longest or min(wanted.max_model_len, BLOCK_TOKENS))
            notes += [f"Requests are limited to {longest:,} tokens, which is what the KV cache holds."] * bool(longest)
        shortfall, problem = self._shortfall(chosen)
        if problem and not notes:
            chosen = replace(chosen, standby=chosen.standby and bool(self.settings.kv_cache_memory_bytes))
            shortfall, problem = self._shortfall(chosen)
        return MemoryPlan(replace(chosen, num_blocks=self._blocks(chosen)), longest, problem, shortfall, tuple(notes))

    def cures(self) -> list[str]:
        """Changes of one setting, each of which is enough."""
        return list(self._cures())

    def _cures(self) -> Iterator[str]:
        plan = self.plan()
        deployment = plan.deployment
        if self.settings.kv_cache_memory_bytes:
            smallest = (deployment.blocks_per_row + 1) * self._largest_block(deployment)
            if self._fits_with(kv_cache_memory_bytes=smallest):
                yield f"--kv-cache-memory-bytes {smallest}"
        if self._fits_with(kv_cache_dtype="int8"):
            yield "--kv-cache-dtype int8"
        if deployment.dtype == "float32" and self._fits_with(dtype="bfloat16", kv_cache_dtype="auto"):
            yield "--dtype bfloat16"
        if plan.longest_request:
            yield f"--max-model-len {plan.longest_request}"
        if self.device.kind == "cuda":
            shares = (percent / 100 for percent in range(int(self.settings.gpu_memory_utilization * 100) + 1, 99))
            if share := next((share for share in shares if self._fits_with(gpu_memory_utilization=share)), None):
                yield f"--gpu-memory-utilization {share}"
            sizes = range(self.ranks + 1, _MOST_RANKS_SUGGESTED + 1)
            if not self.shrunk and (size := next((size for size in sizes if self._fits_with(ranks=size)), None)):
                yield f"--tensor-parallel-size {size}"

    def _fits_with(self, ranks: int | None = None, **changes: Any) -> bool:
        settings = replace(self.settings, **changes)
        other = Planner(settings, self.checkpoint, self.device, ranks or self.ranks, self.ranks_per_device, self.shrunk)
        try:
            return other.plan().problem is None
        except SetupError:
            return False

    def _wanted(self) -> Deployment:
        """What the settings ask for, before memory has its say."""
        settings, shape, kind = self.settings, self.checkpoint.shape, self.device.kind
        if settings.max_model_len and settings.max_model_len > shape.max_positions:
            raise SetupError(
                f"--max-model-len {settings.max_model_len} is above the model's {shape.max_positions} positions; "
                "if the model allows RoPE scaling, give its rope_scaling in --hf-overrides"
            )
        stored: DType = "bfloat16" if kind == "cuda" and shape.dtype == "float32" else shape.dtype
        dtype = stored if settings.dtype == "auto" else settings.dtype
        step_tokens = settings.max_num_batched_tokens or max(STEP_TOKENS[kind], settings.max_num_seqs)
        return Deployment(
            folder=self.checkpoint.folder,
            shape=shape,
            shards=split(shape, self.ranks),
            device=kind,
            dtype=dtype,
            cache_dtype=self._cache_dtype(dtype),
            max_model_len=settings.max_model_len or shape.max_positions,
            max_num_seqs=min(settings.max_num_seqs, step_tokens),  # Each running request has a token in every step.
            max_step_tokens=step_tokens,
            num_blocks=0,
            standby=settings.standby,
            dummy_weights=settings.load_format == "dummy",
            enforce_eager=settings.enforce_eager,
            seed=settings.seed,
        )

    def _cache_dtype(self, dtype: DType) -> CacheDType:
        asked = self.settings.kv_cache_dtype
        if asked == "auto":
            return dtype
        if asked == "fp8" and not self.device.has_fp8:
            raise SetupError(f"--kv-cache-dtype fp8 needs a card of sm_89 or later; on {self.device.name}, use int8")
        if ITEM_BYTES[asked] > 1 and asked != dtype:
            raise SetupError(f"--kv-cache-dtype {asked} must be 8-bit, or the same as --dtype, which is {dtype}")
        return asked

    def _devices(self, deployment: Deployment) -> list[tuple[int, int]]:
        """The bytes left for the cache, and those of one block, for each run of ranks that may share a device."""
        fixed = [footprint(deployment, rank).total for rank in range(self.ranks)]
        blocks = [deployment.block_bytes(rank) for rank in range(self.ranks)]
        together = min(self.ranks_per_device, self.ranks)
        runs = [slice(first, first + together) for first in range(self.ranks - together + 1)]
        return [(self.usable_bytes - sum(fixed[run]), sum(blocks[run])) for run in runs]

    def _largest_block(self, deployment: Deployment) -> int:
        return max(deployment.block_bytes(rank) for rank in range(self.ranks))

    def _blocks(self, deployment: Deployment) -> int:
        devices = self._devices(deployment)
        room = max(0, min(left // block for left, block in devices))
        if stated := self.settings.kv_cache_memory_bytes:
            blocks = stated // self._largest_block(deployment)
            return min(blocks, room) if self.shrunk else blocks
        if self.device.kind == "cuda":
            return room
        # A host's memory is not ours alone.
        modest = min(room // 2, CPU_CACHE_BYTES // max(block for _, block in devices))
        all_requests = deployment.max_num_seqs * deployment.blocks_per_row + 1
        return min(room, all_requests, max(modest, deployment.blocks_per_row + 1))

    def _shortfall(self, deployment: Deployment) -> tuple[int, str | None]:
        needed, blocks, length = deployment.blocks_per_row + 1, self._blocks(deployment), deployment.max_model_len
        stated = self.settings.kv_cache_memory_bytes
        if stated and (smallest := needed * self._largest_block(deployment)) > stated:
            return smallest - stated, (
                f"--kv-cache-memory-bytes {stated} is {format_bytes(smallest - stated)} too small "
                f"for one request of {length:,} tokens (--max-model-len)"
            )
        missing, cache = max(
            (max(needed, blocks) * block - left, max(needed, blocks) * block)
            for left, block in self._devices(deployment)
        )
        if missing <= 0:
            return 0, None
        purpose = "--kv-cache-memory-bytes" if stated else f"one request of {length:,} tokens (--max-model-len)"
        return missing, (
            f"the model does not fit on {self.device.name}, by {format_bytes(missing)}: of "
            f"{format_bytes(self.usable_bytes)} usable, weights and working memory take "
            f"{format_bytes(self.usable_bytes + missing - cache)}, and the KV cache for {purpose} {format_bytes(cache)}"
        )

    def _longest(self, deployment: Deployment) -> int:
        def too_long(length: int) -> bool:
            return self._shortfall(replace(deployment, max_model_len=length))[1] is not None

        limit = deployment.shape.max_positions
        return bisect_left(range(1, limit + 1), True, key=too_long) if too_long(limit) else limit
