"""The KV cache's blocks, and each request's tables of them: one table for each cache group.

A group that grows with the context gets the blocks of all known tokens at admission, so a prompt never runs out of
those half-way. A group with a window takes blocks step by step, and releases each once the last commit no longer
reads it. A released block stays in the prefix cache until its memory is needed.
"""

from collections.abc import Callable, Sequence
from math import lcm
from typing import NamedTuple

from rankguard.rpc.messages import NewBlocks
from rankguard.scheduler.pool import Pool, prefix_key
from rankguard.scheduler.request import BlockTable, Request
from rankguard.spec.cache_kinds import BLOCK_TOKENS, CacheGroup, blocks_for


class Prefix(NamedTuple):
    """What the prefix cache holds of a request."""

    tokens: int  # The request can start here.
    seen_tokens: int  # Where the request could start if no window's block or snapshot were missing.
    tables: list[BlockTable]


class BlockPool(Pool):
    def __init__(self, size: int, groups: Sequence[CacheGroup]) -> None:
        super().__init__(size)
        self.groups = groups
        self.has_windows = any(group.window for group in groups)
        self._prefix_unit = lcm(*(group.block_tokens for group in groups))
        # Groups have different blocks for one prefix. The first needs no tag, which saves a copy of each key.
        self._tags = [b"" if index == 0 else b"%d" % index for index in range(len(groups))]

    def find_prefix(self, request: Request, most_tokens: int, has_snapshot: Callable[[int], bool]) -> Prefix:
        """The longest prefix that has all its growing blocks, each windowed group's last window, and any snapshot."""
        seen, found = most_tokens, {}
        for index, group in enumerate(self.groups):
            if not group.window:
                found[index] = blocks = self._find_run(request, index, range(seen // group.block_tokens))
                seen = len(blocks) * group.block_tokens
        tokens = seen = seen - seen % self._prefix_unit
        while tokens and (usable := self._rule_out(request, tokens, has_snapshot)) < tokens:
            tokens = usable - usable % self._prefix_unit
        tables = []
        for index, group in enumerate(self.groups):
            first, stop = group.first_block(tokens), tokens // group.block_tokens
            blocks = self._find_run(request, index, range(first, stop)) if group.window else found[index][:stop]
            tables.append(BlockTable(group, first, blocks))
        return Prefix(tokens, seen, tables)

    def admit(self, request: Request, prefix: Prefix, step_tokens: int, headroom: int) -> bool:
        """Gives the request its tables, if the pool has room for its windows too, and `headroom` blocks more."""
        length, needed = len(request.tokens), headroom
        for table in prefix.tables:
            whole = blocks_for(length, table.group.block_tokens) - table.first
            needed += min(whole, table.group.most_blocks(length, step_tokens)) - len(table.blocks)
            needed += sum(block in self._idle for block in table.blocks)
        if needed > self.free:
            return False
        request.tables = prefix.tables
        for table in request.tables:
            self.share(table.blocks)
        for table in request.tables:
            if not table.group.window:
                table.blocks += [self.take() for _ in range(table.missing(length))]
        self.extend(request, prefix.tokens + 1)
        return True

    def extend(self, request: Request, stop: int, headroom: int = 0) -> int:
        """Takes blocks for the positions before `stop`, and leaves `headroom` free. Returns how far it got."""
        while (reach := request.reach) < stop:
            short = [table for table in request.tables if table.reach == reach]
            if len(short) + headroom > self.free:
                return reach
            for table in short:
                table.blocks.append(self.take())
        return stop

    def publish(self, request: Request, start: int, stop: int) -> None:
        """Adds to the prefix cache the blocks that the tokens in [start, stop) have filled."""
        for index, table in enumerate(request.tables):
            for block in range(start // table.group.block_tokens, stop // table.group.block_tokens):
                self._offer(self._key(request, index, block), table.blocks[block - table.first])

    def slide_windows(self, request: Request) -> None:
        """Releases the blocks that no step from the last commit on will read."""
        for table in request.tables:
            if behind := table.group.first_block(request.computed) - table.first:
                self.release(table.blocks[:behind])
                del table.blocks[:behind]
                table.first += behind

    def leave(self, request: Request) -> None:
        for table in request.tables:
            self.release(table.blocks)
        request.tables = []

    def _rule_out(self, request: Request, tokens: int, has_snapshot: Callable[[int], bool]) -> int:
        """`tokens` if the request can start there, or else the longest shorter prefix that is still worth a look."""
        if not has_snapshot(tokens):
            return tokens - 1
        for index, group in enumerate(self.groups):
            if group.window:
                for block in range(group.first_block(tokens), tokens // group.block_tokens):
                    if self._key(request, index, block) not in self._place_of:
                        return block * group.block_tokens
        return tokens

    def _find_run(self, request: Request, group: int, blocks: range) -> list[int]:
        """The cached blocks, up to the first that is missing."""
        found = []
        for block in blocks:
            if (place := self._place_of.get(self._key(request, group, block))) is None:
                break
            found.append(place)
        return found

    def _key(self, request: Request, group: int, block: int) -> bytes:
        end = (block + 1) * self.groups[group].block_tokens
        return prefix_key(request, end // BLOCK_TOKENS - 1) + self._tags[group]


def unsent_blocks(request: Request) -> list[NewBlocks]:
    """Returns the entries of the request's block tables that the ranks lack, and marks them as sent."""
    unsent = []
    for index, table in enumerate(request.tables):
        first = max(table.sent, table.first)
        if blocks := table.blocks[first - table.first :]:
            unsent.append(NewBlocks(index, first, blocks))
            table.sent = first + len(blocks)
    return unsent
