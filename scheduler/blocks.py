"""The KV cache's blocks."""

from rankguard.scheduler.pool import Pool, prefix_key
from rankguard.scheduler.request import Request
from rankguard.spec.deployment import BLOCK_TOKENS


class BlockPool(Pool):
    def count_idle(self, blocks: list[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def find_prefix(self, request: Request, most_tokens: int) -> list[int]:
        found = []
        for index in range(most_tokens // BLOCK_TOKENS):
            block = self._place_of.get(prefix_key(request, index))
            if block is None:
                break
            found.append(block)
        return found

    def publish(self, request: Request, start: int, stop: int) -> None:
        """Offers the blocks that committing the tokens in [start, stop) has filled."""
        for index in range(start // BLOCK_TOKENS, stop // BLOCK_TOKENS):
            self._offer(prefix_key(request, index), request.blocks[index])
