"""What a window gives back, and what the prefix cache then still holds."""

import random

from rankguard.scheduler.blocks import LEAST_CHECKPOINT_SPACING
from rankguard.scheduler.scheduler import StepRule
from rankguard.spec.cache_kinds import BLOCK_TOKENS, CacheGroup
from tests.scheduler.simulation import STEP_TOKENS, Ranks, answer, oldest, request, run_to_the_end, scheduler

GROUPS = CacheGroup(), CacheGroup(40), CacheGroup(40)
TEXT = [position * 7 % 191 for position in range(1000)]
FEWEST_BLOCKS = 1 + sum(group.most_blocks(len(TEXT) + 10, STEP_TOKENS) for group in GROUPS)


def served(under_test, ranks, *prompts, max_tokens=10):
    requests = [request(prompt, max_tokens) for prompt in prompts]
    for each in requests:
        under_test.add(each)
    run_to_the_end(under_test, ranks)
    assert [each.tokens for each in requests] == [prompt + answer(prompt, max_tokens) for prompt in prompts]
    return requests


def test_a_prompt_takes_its_windowed_blocks_step_by_step():
    under_test, ranks, held = scheduler(999, groups=GROUPS), Ranks(GROUPS), []
    under_test.add(long := request(TEXT, 100))
    while under_test.plan(StepRule(STEP_TOKENS)):
        held.append(len(long.tables[1].blocks))
        under_test.commit(ranks.run(oldest(under_test)))
    assert long.finished and max(held) <= GROUPS[1].most_blocks(len(TEXT), STEP_TOKENS) < len(TEXT) // BLOCK_TOKENS // 4


def test_prompts_that_each_fill_the_cache_take_turns_with_no_preemption():
    under_test = scheduler(FEWEST_BLOCKS, groups=GROUPS)
    served(under_test, Ranks(GROUPS), TEXT, TEXT[::-1])
    assert not under_test.totals.preemptions


def test_a_prefix_hit_needs_only_its_last_window():
    under_test, ranks = scheduler(FEWEST_BLOCKS, groups=GROUPS), Ranks(GROUPS)
    served(under_test, ranks, TEXT)  # Its later steps have reused the early blocks of its windows.
    (same,) = served(under_test, ranks, TEXT)
    (half,) = served(under_test, ranks, TEXT[:500])
    assert (same.cached_tokens, half.cached_tokens) == (992, 0)


def test_a_released_window_serves_a_shared_prefix_until_its_memory_is_needed():
    under_test, ranks = scheduler(999, groups=GROUPS), Ranks(GROUPS)
    served(under_test, ranks, TEXT)
    (half,) = served(under_test, ranks, TEXT[:500])
    assert half.cached_tokens == 480


def test_a_prefix_ends_with_a_block_of_every_group():
    groups = CacheGroup(40), CacheGroup(0, 4 * BLOCK_TOKENS)
    under_test, ranks = scheduler(999, groups=groups), Ranks(groups)
    served(under_test, ranks, TEXT)
    (half,) = served(under_test, ranks, TEXT[:500])
    assert half.cached_tokens == 384


def text(length, seed):
    return random.Random(seed).choices(range(200), k=length)


def test_a_prefix_that_has_lost_its_end_is_found_at_its_last_checkpoint():
    under_test, ranks, long = scheduler(130, groups=GROUPS), Ranks(GROUPS), text(3000, 0)
    served(under_test, ranks, long)
    served(under_test, ranks, text(1200, 1))
    (again,) = served(under_test, ranks, long)
    assert again.cached_tokens == LEAST_CHECKPOINT_SPACING


def test_windows_that_nobody_will_start_from_do_not_evict_other_prefixes():
    under_test, ranks = scheduler(130, groups=GROUPS), Ranks(GROUPS)
    turns = [text(1000, seed) for seed in range(3)]  # Whole, each would take 96 blocks.
    for prompt in turns:
        served(under_test, ranks, prompt)
    following = [served(under_test, ranks, prompt[:990] + text(30, 9))[0] for prompt in turns]
    assert [each.cached_tokens for each in following] == [960] * 3


def test_in_a_full_cache_a_shared_prefix_is_kept_once_it_is_seen_again():
    under_test, ranks, system = scheduler(60, groups=GROUPS), Ranks(GROUPS), text(900, 0)
    served(under_test, ranks, text(1400, 9))
    asked = [served(under_test, ranks, system + text(400, seed))[0] for seed in range(1, 5)]
    assert [each.cached_tokens for each in asked[2:]] == [896, 896]


def test_prompts_are_admitted_only_as_far_as_their_windows_will_fit():
    groups = (CacheGroup(400),)
    under_test = scheduler(1 + 2 * 17, 8, groups=groups, longest_segment=8)
    served(under_test, Ranks(groups), *(text(900 - 30 * seed, seed) for seed in range(5)), max_tokens=1)
    assert not under_test.totals.preemptions


def test_a_snapshot_of_a_state_is_left_where_every_group_has_whole_blocks():
    groups = CacheGroup(), CacheGroup(0, 4 * BLOCK_TOKENS)
    under_test, ranks = scheduler(999, num_states=20, groups=groups), Ranks(groups)
    served(under_test, ranks, TEXT)
    (following,) = served(under_test, ranks, TEXT[:990] + text(30, 0))
    assert following.cached_tokens == 896
