import random

import pytest

from rankguard.scheduler.blocks import BlockPool
from rankguard.scheduler.drafts import NgramDrafter
from rankguard.scheduler.scheduler import StepRule
from rankguard.scheduler.states import StatePool
from rankguard.spec.cache_kinds import BLOCK_TOKENS, CacheGroup
from rankguard.spec.deployment import STATES_PER_REQUEST
from rankguard.spec.sampling import Sampling
from rankguard.spec.speculation import Speculation
from tests.scheduler.simulation import (
    GROWING,
    STEP_TOKENS,
    Ranks,
    answer,
    oldest,
    plan_in_place,
    request,
    run_to_the_end,
    scheduler,
    slide_ahead,
)

KINDS_OF_CACHE = [
    (CacheGroup(), CacheGroup(20), CacheGroup(20)),
    (CacheGroup(33),),
    (CacheGroup(1), CacheGroup(64), CacheGroup()),
    (CacheGroup(0, 4 * BLOCK_TOKENS), CacheGroup(40), CacheGroup(70, 2 * BLOCK_TOKENS)),
    (CacheGroup(), CacheGroup(0, 2 * BLOCK_TOKENS)),
]
LONGEST_REQUEST = 250


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize(("seed", "has_groups"), [(seed, seed >= 150) for seed in range(270)])
def test_any_order_of_events_gives_each_request_its_answer_and_returns_every_block(seed, has_states, has_groups):
    rng = random.Random(seed)
    options, rows = {"by_priority": seed % 3 == 0, "longest_segment": rng.choice([0, 0, 5])}, rng.choice([1, 3, 6])
    options["num_states"] = has_states * (1 + STATES_PER_REQUEST * rows + rng.choice([0, 2, 20]))
    options["drafter"] = NgramDrafter(Speculation(), 64) if seed % 2 else None
    groups = KINDS_OF_CACHE[seed % len(KINDS_OF_CACHE)] if has_groups else GROWING
    fewest = 1 + sum(group.most_blocks(LONGEST_REQUEST, STEP_TOKENS) for group in groups)
    under_test = scheduler(fewest + rng.choice([0, 2, 21]), rows, seed % 4 > 0, groups=groups, **options)
    ranks, requests = Ranks(groups), []
    outputs, aborted = [], set()
    stem = [rng.randrange(200, 250) if seed % 2 else rng.randrange(200) for _ in range(160)]
    for _ in range(400):
        event = rng.choices(["add", "plan", "commit", "abort", "fault", "replay"], [2, 30, 30, 0.5, 1, 0.3])[0]
        if event == "add":
            prompt = stem[: rng.randrange(160)] + [rng.randrange(200) for _ in range(rng.randint(1, 20))]
            requests.append(request(prompt, rng.choice([0, 1, 5, 70]), score_prompt=rng.random() < 0.2))
            requests[-1].priority = rng.randrange(3)
            under_test.add(requests[-1])
        elif event == "plan" and len(under_test.in_flight) < 2:
            budget = rng.choice([1, 7, 40, 300])
            only = rng.sample(requests, len(requests) // 2) if rng.random() < 0.1 else None
            plan = under_test.plan(StepRule(budget, only=only))
            assert not plan or (plan.tokens <= budget and plan.logit_rows <= 8)
            assert not plan or only is None or set(plan.requests) <= set(only)
        elif event == "commit" and under_test.in_flight:
            outputs += under_test.commit(ranks.run(oldest(under_test)))
        elif event == "abort" and requests and not (leaving := rng.choice(requests)).finished:
            under_test.finish(leaving)
            aborted.add(leaving)
        elif event in ("fault", "replay"):
            for plan in under_test.in_flight.values():
                ranks.scribble(plan)
            under_test.roll_back()
            ranks.replace_group()
            for block in under_test.pool._blank:
                ranks.cache.pop(("block", block), None)
            if event == "replay":
                under_test.replay(under_test.running)
                ranks.cache.clear()
    outputs += run_to_the_end(under_test, ranks)

    for each in requests:
        heard = [output for output in outputs if output.request is each]
        tokens = [output.token for output in heard if output.token is not None]
        expected = answer(each.tokens[: each.prompt_length], each.max_tokens)
        assert [output.finish_reason for output in heard if output.finish_reason] == ["length"] * (each not in aborted)
        assert tokens == (expected[: len(tokens)] if each in aborted else expected)
        if each.score_prompt and each not in aborted:
            scores = [entry.chosen for output in heard for entry in output.prompt_logprobs]
            assert scores == list(range(1, each.prompt_length))
    assert all(pool.free == pool.capacity for pool in (under_test.pool, under_test.states) if pool)


def test_a_state_that_is_written_in_place_would_be_caught(monkeypatch):
    monkeypatch.setattr(StatePool, "plan", plan_in_place)
    with pytest.raises(AssertionError, match="At index"):
        for seed in range(0, 40, 4):  # With no prefix cache, so that only the faults do harm.
            test_any_order_of_events_gives_each_request_its_answer_and_returns_every_block(seed, True, False)


def test_a_window_that_slides_before_the_commit_would_be_caught(monkeypatch):
    monkeypatch.setattr(BlockPool, "slide_windows", slide_ahead)
    with pytest.raises(AssertionError, match="not its own"):
        for seed in range(0, 200, 4):
            test_any_order_of_events_gives_each_request_its_answer_and_returns_every_block(seed, False, True)


def cached_tokens_of_second(first, second):
    under_test, ranks = scheduler(), Ranks()
    for each in (first, second):
        under_test.add(each)
        run_to_the_end(under_test, ranks)
    return second.cached_tokens


def test_a_prefix_hit_stops_before_the_block_of_the_last_prompt_token():
    assert cached_tokens_of_second(request(range(96), 1), request(range(96), 1)) == 64
    assert cached_tokens_of_second(request(range(96), 1), request(range(97), 1)) == 96


def test_prefixes_are_separate_for_each_salt():
    assert cached_tokens_of_second(request(range(96), 1, cache_salt="a"), request(range(96), 1, cache_salt="b")) == 0
    assert cached_tokens_of_second(request(range(96), 1, cache_salt="a"), request(range(96), 1, cache_salt="a")) == 64


def test_a_running_stream_is_in_every_step_of_a_long_prefill():
    under_test, ranks, stream = scheduler(), Ranks(), request([1], 100)
    under_test.add(stream)
    under_test.commit(ranks.run(under_test.plan(StepRule(16))))
    under_test.add(request([2] * 600, 1))
    for _ in range(30):
        plan = under_test.plan(StepRule(16))
        assert [segment.stop - segment.start for segment in plan.segments] == [1, 15]
        under_test.commit(ranks.run(plan))
    assert stream.generated == 31


def test_the_token_drawn_in_flight_after_a_stop_token_is_dropped():
    tokens = answer([1, 2], 9)
    under_test, stopping = scheduler(), request([1, 2], 9, sampling=Sampling(stop_token_ids=frozenset({tokens[3]})))
    under_test.add(stopping)
    heard = [(output.token, output.finish_reason) for output in run_to_the_end(under_test, Ranks())]
    assert heard == list(zip(tokens, [None, None, None, "stop"], strict=False))


def test_a_constrained_step_goes_ahead_of_its_masks_and_no_step_passes_them():
    under_test, ranks = scheduler(), Ranks()
    under_test.add(request([1], 5))
    under_test.add(request([2], 5, constrained=True))
    first, second = under_test.plan(StepRule(40)), under_test.plan(StepRule(40))
    assert [(plan.constrained, plan.owes_masks) for plan in (first, second)] == [([1], False), ([1], True)]
    under_test.commit(ranks.run(first))
    assert under_test.plan(StepRule(40)) is None
    second.owes_masks = False
    assert under_test.plan(StepRule(40)).owes_masks


def test_masks_that_depend_on_no_token_in_flight_travel_with_their_step():
    under_test = scheduler()
    under_test.add(request([1] * 60, 5, constrained=True))
    plans = [under_test.plan(StepRule(40)) for _ in range(2)]
    assert [(plan.constrained, plan.owes_masks) for plan in plans] == [([], False), ([0], False)]


def step(under_test, ranks, budget=64):
    """Each request's tokens in the next step."""
    plan = under_test.plan(StepRule(budget))
    under_test.commit(ranks.run(plan))
    return {each: segment.stop - segment.start for each, segment in zip(plan.requests, plan.segments, strict=True)}


def test_a_short_prompt_passes_a_long_one_and_its_copies_which_still_share_its_blocks():
    under_test, ranks = scheduler(200, 8), Ranks()
    long, *copies = (request([2] * 1000, 1) for _ in range(4))
    for each in (long, *copies):
        under_test.add(each)
    assert step(under_test, ranks) == {long: 64}
    under_test.add(short := request([3] * 3, 1))
    assert step(under_test, ranks) == {short: 3, long: 61}
    run_to_the_end(under_test, ranks)
    assert short.finished and all(each.cached_tokens >= 1000 - 3 * 40 for each in copies)


def test_the_next_turn_of_a_long_conversation_counts_as_short():
    under_test, ranks = scheduler(200, 8), Ranks()
    under_test.add(request([1] * 2000, 1))
    run_to_the_end(under_test, ranks)
    under_test.add(long := request([2] * 1000, 1))
    step(under_test, ranks)
    under_test.add(turn := request([1] * 2000 + [5] * 4, 1))
    assert step(under_test, ranks) == {turn: 20, long: 44}


def test_no_flood_of_short_prompts_starves_a_long_one():
    under_test, ranks = scheduler(400, 64), Ranks()
    under_test.add(long := request([2] * 1000, 1))
    for index in range(30):
        for _ in range(5):
            under_test.add(request([index] * 20, 1))
        assert step(under_test, ranks)[long] >= 32


def test_no_prompt_gets_more_of_a_step_than_the_threshold():
    under_test, requests = scheduler(longest_segment=10), [request([index] * 100, 1) for index in range(3)]
    for each in requests:
        under_test.add(each)
    assert step(under_test, Ranks()) == dict.fromkeys(requests, 10)


@pytest.mark.parametrize(("by_priority", "order"), [(False, [5, -1, 2, 2]), (True, [-1, 2, 2, 5])])
def test_a_lower_priority_goes_first_only_under_that_policy(by_priority, order):
    under_test = scheduler(max_num_seqs=1, by_priority=by_priority)
    given = {request([index], 1, priority=priority): priority for index, priority in enumerate([5, -1, 2, 2])}
    for each in given:
        under_test.add(each)
    assert [given[output.request] for output in run_to_the_end(under_test, Ranks())] == order


def test_the_least_urgent_request_is_the_one_preempted():
    under_test, ranks = scheduler(num_blocks=4, by_priority=True), Ranks()
    under_test.add(patient := request([1] * 20, 70, priority=1))
    step(under_test, ranks)
    under_test.add(urgent := request([2] * 20, 70))
    finished = [output.request for output in run_to_the_end(under_test, ranks) if output.finish_reason]
    assert (finished, under_test.totals.preemptions > 0) == ([urgent, patient], True)


def test_after_a_failover_large_requests_are_told_to_the_ranks_a_few_at_a_time():
    under_test, ranks = scheduler(max_num_seqs=6), Ranks()
    requests = [request([index], 9, sampling=Sampling(logit_bias=bytes(2**21))) for index in range(6)]
    for each in requests:
        under_test.add(each)
    assert [len(step(under_test, ranks)) for _ in range(3)] == [2, 4, 6]
    under_test.roll_back()
    ranks.replace_group()
    assert [len(step(under_test, ranks)) for _ in range(3)] == [2, 4, 6]


@pytest.mark.parametrize("behind_a_long_prompt", [False, True])
def test_a_step_looks_up_few_prefixes_however_many_choices_wait(monkeypatch, behind_a_long_prompt):
    monkeypatch.setattr("rankguard.scheduler.scheduler.MOST_FOUND_BLOCKS", 20)
    under_test, ranks, prompt = scheduler(num_blocks=400, max_num_seqs=32), Ranks(), [3] * (10 * BLOCK_TOKENS + 1)
    under_test.add(request(prompt, 1))
    run_to_the_end(under_test, ranks)
    choices, lookups, find_prefix = [request(prompt, 2) for _ in range(30)], [], under_test.pool.find_prefix
    for each in [request([7] * 2000, 1)] * behind_a_long_prompt + choices:
        under_test.add(each)
    monkeypatch.setattr(under_test.pool, "find_prefix", lambda *given: lookups.append(1) or find_prefix(*given))
    while plan := under_test.plan(StepRule(40)):
        assert len(lookups) <= 5
        lookups.clear()
        under_test.commit(ranks.run(plan))
    assert all(each.finished and each.cached_tokens == 10 * BLOCK_TOKENS for each in choices)
