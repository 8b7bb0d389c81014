import random

import pytest

from rankguard.scheduler.scheduler import StepRule
from rankguard.spec.sampling import Sampling
from tests.scheduler.simulation import Ranks, answer, oldest, request, run_to_the_end, scheduler


@pytest.mark.parametrize("seed", range(150))
def test_any_order_of_events_gives_each_request_its_answer_and_returns_every_block(seed):
    rng = random.Random(seed)
    under_test, ranks, requests = scheduler(rng.choice([7, 9, 30]), rng.choice([1, 3, 6]), seed % 4 > 0), Ranks(), []
    outputs, aborted = [], set()
    stem = [rng.randrange(200) for _ in range(100)]
    for _ in range(400):
        event = rng.choices(["add", "plan", "commit", "abort", "fault", "replay"], [2, 30, 30, 0.5, 1, 0.3])[0]
        if event == "add":
            prompt = stem[: rng.randrange(100)] + [rng.randrange(200) for _ in range(rng.randint(1, 20))]
            requests.append(request(prompt, rng.choice([0, 1, 5, 70]), score_prompt=rng.random() < 0.2))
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
    assert under_test.pool.free == under_test.pool.capacity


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


def test_a_constrained_request_has_one_step_in_flight():
    under_test, ranks = scheduler(), Ranks()
    under_test.add(request([1], 5, constrained=True))
    for _ in range(5):
        plan = under_test.plan(StepRule(8))
        assert under_test.plan(StepRule(8)) is None
        assert len(under_test.commit(ranks.run(plan))) == 1
