"""Which snapshots of linear attention's state the prefix cache keeps."""

import random

import pytest

from rankguard.scheduler.scheduler import Capacity, StepRule
from tests.scheduler.simulation import Ranks, answer, oldest, request, run_to_the_end, scheduler


def text(length, seed):
    return random.Random(seed).choices(range(200), k=length)


class Served:
    def __init__(self, num_states=17, budget=256):
        self.scheduler, self.ranks, self._budget = scheduler(2000, 4, num_states=num_states), Ranks(), budget

    def ask(self, *prompts, count=1):
        requests = [request(prompt, count) for prompt in prompts]
        for each in requests:
            self.scheduler.add(each)
        run_to_the_end(self.scheduler, self.ranks, self._budget)
        assert [each.tokens for each in requests] == [prompt + answer(prompt, count) for prompt in prompts]
        return requests[-1]


@pytest.mark.parametrize("budget", [50, 256, 2048])
@pytest.mark.parametrize(("kept", "most"), [(4300, 32), (4000, 48), (3990, 48), (4150, 256)])
def test_the_next_turn_computes_few_old_tokens_again(budget, kept, most):
    """It has the whole answer, none of it, not even the tokens that opened it, or a part."""
    served = Served(budget=budget)
    first = served.ask(text(4000, 0), count=300)
    assert kept - most <= served.ask(first.tokens[:kept] + text(40, 1)).cached_tokens <= kept


def test_a_long_request_does_not_push_out_the_snapshots_of_other_conversations():
    served = Served()
    turns = [served.ask(text(500, seed), count=40) for seed in range(5)]
    served.ask(text(4500, 9), count=300)
    assert [served.ask([*turn.tokens, 1]).cached_tokens for turn in turns] == [512] * 5


def test_where_two_prompts_part_a_snapshot_is_left_for_the_third():
    served, system = Served(budget=2048), text(1000, 0)
    assert [served.ask(system + text(300, seed)).cached_tokens for seed in (1, 2, 3)] == [0, 0, 992]


def test_copies_of_a_long_prompt_wait_for_its_snapshots():
    served = Served(budget=250)
    assert served.ask(*[text(3000, 0)] * 3).cached_tokens >= 3000 - 2 * 250


def test_a_snapshot_is_published_at_its_commit_and_pinned_until_its_readers():
    served, prompt = Served(num_states=13), text(100, 0)
    served.scheduler.add(writer := request(prompt, 1))
    served.scheduler.plan(StepRule(64))
    assert not any(served.scheduler.states.has_snapshot(writer, position) for position in (32, 64))
    run_to_the_end(served.scheduler, served.ranks)

    served.scheduler.add(reader := request(prompt, 1))
    (segment,) = served.scheduler.plan(StepRule(64)).segments
    taken = [served.scheduler.states.take() for _ in range(served.scheduler.states.free)]
    assert segment.start == 64 and segment.reads_state not in taken
    served.scheduler.commit(served.ranks.run(oldest(served.scheduler)))
    assert reader.tokens[100:] == answer(prompt, 1)


def test_a_smaller_cache_runs_fewer_requests_at_once():
    served, requests = Served(), [request(text(20, seed), 30) for seed in range(4)]
    for each in requests:
        served.scheduler.add(each)
    served.scheduler.commit(served.ranks.run(served.scheduler.plan(StepRule(100))))
    assert served.scheduler.resize(Capacity(50, 1, 8, num_states=5)) == 80
    run_to_the_end(served.scheduler, Ranks())
    assert all(each.tokens[20:] == answer(each.tokens[:20], 30) for each in requests)
