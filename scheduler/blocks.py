"""The KV cache's blocks: who holds them, and which ones remember a prefix."""

from array import array
from collections import OrderedDict
from hashlib import sha256

from rankguard.scheduler.request import Request
from rankguard.spec.deployment import BLOCK_TOKENS, SCRATCH_BLOCK


class BlockPool:
    """Each block is held by requests, or idle with a prefix in it, or blank."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks - 1
        # A stack, so that memory which was touched before is used first.
        self._blank = list(range(num_blocks - 1, SCRATCH_BLOCK, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: list[int]) -> None:
        # The end of a prefix is evicted before its start, which more requests share.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def count_idle(self, blocks: list[int]) -> int:
        return sum(block in self._idle for block in blocks)

    def find_prefix(self, request: Request, most_tokens: int) -> list[int]:
        found = []
        for index in range(most_tokens // BLOCK_TOKENS):
            block = self._block_of.get(_key(request, index))
            if block is None:
                break
            found.append(block)
        return found

    def publish(self, request: Request, start: int, stop: int) -> None:
        """Offers the blocks that committing the tokens in [start, stop) has filled."""
        for index in range(start // BLOCK_TOKENS, stop // BLOCK_TOKENS):
            key, block = _key(request, index), request.blocks[index]
            if key not in self._block_of:
                self._block_of[key], self._key_of[block] = block, key

    def forget_prefixes(self) -> None:
        self._blank.extend(self._idle)
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()


def _key(request: Request, index: int) -> bytes:
    """Stands for the salt and every token up to the end of a block. A collision would hand out another user's cache."""
    keys = request.block_keys
    while len(keys) <= index:
        start = len(keys) * BLOCK_TOKENS
        parent = keys[-1] if keys else sha256(b"salt:" + request.cache_salt.encode(errors="surrogatepass")).digest()
        keys.append(sha256(parent + array("i", request.tokens[start : start + BLOCK_TOKENS]).tobytes()).digest())
    return keys[index]
