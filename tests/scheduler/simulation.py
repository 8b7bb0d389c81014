"""A stand-in for a group that keeps a real paged cache, so that a wrong block or position changes the answer."""

import zlib

from rankguard.rpc.messages import Result
from rankguard.scheduler.request import Request
from rankguard.scheduler.scheduler import Capacity, Scheduler, StepRule
from rankguard.spec.deployment import BLOCK_TOKENS, SCRATCH_BLOCK, SCRATCH_STATE
from rankguard.spec.sampling import Logprobs, Sampling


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


def scheduler(num_blocks=64, max_num_seqs=4, prefix_caching=True, num_states=0, **options):
    return Scheduler(Capacity(num_blocks, max_num_seqs, 8, num_states), prefix_caching=prefix_caching, **options)


class Ranks:
    def __init__(self):
        self.cache, self.rows = {}, {}  # A state is in the cache too, as all the tokens that went into it.

    def replace_group(self):
        self.rows = {}

    def scribble(self, plan):
        """What a step that is cut off may leave behind."""
        for slots, segment in zip(self._slots(plan), plan.segments, strict=True):
            self.cache |= dict.fromkeys(slots[segment.start :], 255)
            self.cache[segment.writes_state] = [255]

    def run(self, plan):
        sampled, scores = [], {}
        for slots, segment in zip(self._slots(plan), plan.segments, strict=True):
            (tokens, _, prompt_length), index = self.rows[segment.row], len(sampled)
            first = segment.stop - len(segment.drafts)
            tokens[first : segment.stop] = segment.drafts
            self.cache |= zip(slots[segment.start :], tokens[segment.start : segment.stop], strict=True)
            context = [self.cache[slot] for slot in slots]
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

    def _slots(self, plan):
        self.rows |= {entry.row: (list(entry.tokens), [], entry.prompt_length) for entry in plan.admissions}
        for segment in plan.segments:
            blocks = self.rows[segment.row][1]
            blocks += segment.new_blocks or []
            assert SCRATCH_BLOCK not in blocks
            yield [(blocks[at // BLOCK_TOKENS], at % BLOCK_TOKENS) for at in range(segment.stop)]


def plan_in_place(pool, request, segment):
    """A planted bug for `StatePool.plan`."""
    segment.reads_state = segment.writes_state = request.states[-1]
    pool.share(request.states[-1:])
    request.states.append(segment.writes_state)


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
