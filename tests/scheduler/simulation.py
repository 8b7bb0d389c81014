"""A stand-in for a group that keeps a real paged cache, so that a wrong block or position changes the answer."""

import zlib

from rankguard.rpc.messages import Result
from rankguard.scheduler.blocks import BlockPool
from rankguard.scheduler.request import Request
from rankguard.scheduler.scheduler import Capacity, Scheduler, StepRule
from rankguard.spec.cache_kinds import BLOCK_TOKENS, CacheGroup
from rankguard.spec.deployment import SCRATCH_BLOCK, SCRATCH_STATE
from rankguard.spec.sampling import Logprobs, Sampling

GROWING, STEP_TOKENS = (CacheGroup(),), 40


def next_token(context):
    """After a token from 200 up, it mostly copies what followed that token before, so that many drafts are right."""
    if context[-1] >= 200 and context[-1] in context[:-1] and zlib.crc32(bytes(context)) % 6:
        return context[context.index(context[-1]) + 1]
    if context[0] >= 200:
        return 200 + zlib.crc32(bytes(context)) % 50
    return zlib.crc32(bytes(context)) % 200


def answer(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def request(prompt, max_tokens, **fields):
    return Request("id", list(prompt), max_tokens, fields.pop("sampling", Sampling()), **fields)


def scheduler(num_blocks=64, max_num_seqs=4, prefix_caching=True, num_states=0, groups=GROWING, **options):
    capacity = Capacity(num_blocks, max_num_seqs, 8, num_states, groups, STEP_TOKENS)
    return Scheduler(capacity, prefix_caching=prefix_caching, **options)


class Ranks:
    def __init__(self, groups=GROWING):
        self.groups = groups
        self.cache, self.rows = {}, {}  # A state is in the cache too, as all the tokens that went into it.

    def replace_group(self):
        self.rows = {}

    def scribble(self, plan):
        """What a step that is cut off may leave behind."""
        self._hear(plan)
        for segment in plan.segments:
            self._store(segment, [None] * segment.stop)
            self.cache[segment.writes_state] = [255]

    def run(self, plan):
        sampled, scores = [], {}
        self._hear(plan)
        self._write(plan)
        for segment in plan.segments:
            (tokens, _, prompt_length), index = self.rows[segment.row], len(sampled)
            first = segment.stop - len(segment.drafts)
            assert self._reads_its_own(segment), "a step reads entries that are not its own"
            context = tokens[: segment.stop]
            if segment.writes_state != SCRATCH_STATE:
                before = self.cache[segment.reads_state] if segment.start else []
                state = self.cache[segment.writes_state] = before + context[segment.start :]
                context = context if state == context else state + context
            sampled += [next_token(context[: len(context) - left]) for left in range(len(segment.drafts), -1, -1)]
            if segment.samples:
                tokens[first:] = sampled[index:]
            if segment.scores:
                scores[index] = [
                    Logprobs(at, [], []) for at in range(segment.start + 1, min(segment.stop + 1, prompt_length))
                ]
        return Result(0, 0, plan.id, 0, 0, 0, sampled, [], {}, scores)

    def _hear(self, plan):
        self.rows |= {entry.row: (list(entry.tokens), {}, entry.prompt_length) for entry in plan.admissions}
        for segment in plan.segments:
            for new in segment.new_blocks or ():
                assert SCRATCH_BLOCK not in new.blocks
                self.rows[segment.row][1].update({(new.group, at): b for at, b in enumerate(new.blocks, new.first)})

    def _write(self, plan):
        """All segments write before any reads, as in a kernel."""
        for segment in plan.segments:
            tokens = self.rows[segment.row][0]
            tokens[segment.stop - len(segment.drafts) : segment.stop] = segment.drafts
            self._store(segment, tokens)

    def _store(self, segment, tokens):
        for block, slots, positions in self._pages(segment, lambda group: segment.start):
            self.cache.setdefault(("block", block), [None] * 4 * BLOCK_TOKENS)[slots] = tokens[positions]

    def _reads_its_own(self, segment):
        pages = self._pages(segment, lambda group: max(0, segment.start + 1 - group.window) if group.window else 0)
        tokens = self.rows[segment.row][0]
        return all(self.cache.get(("block", block), [])[slots] == tokens[at] for block, slots, at in pages)

    def _pages(self, segment, first_of):
        """Each block from a position to the segment's end, with the slots in it and their positions."""
        table = self.rows[segment.row][1]
        blocks = [table[key] for key in table if key[1] >= self.groups[key[0]].first_block(segment.start)]
        assert len(set(blocks)) == len(blocks), "a request has one block twice"
        for index, group in enumerate(self.groups):
            first, size = first_of(group), group.block_tokens
            for base in range(first - first % size, segment.stop, size):
                start, stop = max(first, base), min(segment.stop, base + size)
                yield table.get((index, base // size)), slice(start - base, stop - base), slice(start, stop)


def plan_in_place(pool, request, segment):
    """A planted bug for `StatePool.plan`."""
    indices = request.states.indices
    segment.reads_state = segment.writes_state = indices[-1]
    pool.share(indices[-1:])
    indices.append(segment.writes_state)


def slide_ahead(pool, request, slide=BlockPool.slide_windows):
    """A planted bug for `BlockPool.slide_windows`: it counts on a step that is still in flight."""
    computed, request.computed = request.computed, request.planned
    slide(pool, request)
    request.computed = computed


def oldest(scheduler):
    return next(iter(scheduler.in_flight.values()))


def run_to_the_end(scheduler, ranks, budget=40):
    """Returns the outputs."""
    outputs = []
    for _ in range(20_000):
        while len(scheduler.in_flight) < 2 and scheduler.plan(StepRule(budget)):
            pass
        if not scheduler.in_flight:
            assert not scheduler.running and not scheduler.waiting, "requests wait, and nothing is planned"
            return outputs
        outputs += scheduler.commit(ranks.run(oldest(scheduler)))
    raise AssertionError("the scheduler never finishes")
