"""Where recurrent states are kept. That no history mixes them up is in `test_scheduler.py`."""

import random

import pytest

from samebit.engine_core.protocol import Add, Choice, ResetPrefixCache
from tests.engine_core.fakes import VOCAB_SIZE, WHEN_IDLE, FakeExecutor, run_core
from tests.engine_core.test_scheduler import NGRAM, request, true_output


def text(seed, length):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def recurrent(**shape):
    return FakeExecutor(**dict(states=16, blocks=1000, budget=64, seqs=8) | shape)


def one_by_one(executor, prompts, max_tokens=1):
    """The tokens that each prompt takes from the cache."""
    adds = [[Add([request(i, prompt, max_tokens)])] for i, prompt in enumerate(prompts)]
    link = run_core(executor, [turn for add in adds for turn in (add, WHEN_IDLE)])
    return [link.last(i).num_cached_tokens for i in range(len(prompts))]


def num_rows(executor):
    return sum(sum(step.counts) for step in executor.steps)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_second_turn_goes_on_from_the_end_of_the_reply(depth):
    first = text(0, 50)
    second = first + true_output(first, 30) + text(1, 9)
    assert one_by_one(recurrent(depth=depth), [first, second], 30) == [0, 76]


def test_a_second_turn_hits_though_its_template_rewrites_the_end_of_the_first():
    first = [*text(0, 46), 0, 0, 0, 0]
    assert one_by_one(recurrent(), [first, [*first[:46], 1, *text(1, 30)]], 30) == [0, 40]


def test_a_second_question_about_a_long_document_hits_and_a_third_skips_all_of_it():
    document = text(0, 600)
    prompts = [[*document, i, *text(i, 39)] for i in range(3)]
    assert one_by_one(recurrent(budget=256), prompts) == [0, 384, 600]


@pytest.mark.parametrize("budget", [16, 512])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(budget):
    executor = recurrent(budget=budget)
    prompts = [[*text(0, 60), i, *text(i, 19)] for i in range(4)]
    link = run_core(executor, [[Add([request(i, p, 1) for i, p in enumerate(prompts)])]])
    assert [link.last(i).num_cached_tokens for i in range(4)] == [0, 60, 60, 60]
    assert num_rows(executor) == 80 + 3 * 20


def test_choices_wait_one_step_for_their_prompt_and_hold_up_no_other_request():
    requests = [request(10 * i, text(i, 41), 1) for i in range(2)]
    for each in requests:
        each.choices = [Choice(each.choices[0].id + index, index) for index in range(3)]
    executor = recurrent(budget=512)
    run_core(executor, [[Add(requests)]])
    assert [step.counts for step in executor.steps] == [[41, 41], [1, 1, 1, 1]]


def test_a_long_reply_keeps_one_snapshot_at_a_time():
    executor = recurrent(states=64)
    one_by_one(executor, [text(0, 30)], 200)
    assert len({state for step in executor.steps for *_, state in step.state_writes}) == 4


def test_a_full_pool_keeps_the_snapshot_that_every_request_uses():
    executor = recurrent(states=8, seqs=50)
    prompts = [[*text(0, 60), *text(i + 1, 5)] for i in range(40)]
    link = run_core(executor, [[Add([request(i, p, 9 + i % 7) for i, p in enumerate(prompts)])]])
    assert link.sent[0].max_num_seqs == max(len(step.slots) for step in executor.steps) == 6
    assert min(link.last(i).num_cached_tokens for i in range(1, 40)) >= 56


def test_a_reset_drops_the_snapshots():
    executor, prompt = recurrent(), text(0, 50)
    turns = [[Add([request(0, prompt)])], WHEN_IDLE, [ResetPrefixCache(0)]]
    # The second brings the blocks back, and has no snapshot where the first had one.
    turns += [[Add([request(1, prompt + text(1, 30), 1)])], WHEN_IDLE, [Add([request(2, prompt)])]]
    assert run_core(executor, turns).last(2).num_cached_tokens == 0


def test_only_a_step_with_a_right_and_then_a_wrong_draft_is_partly_computed_again():
    executor, prompt = recurrent(), text(0, 40)
    turns = [[Add([request(0, prompt, 300)])]]
    link = run_core(executor, turns, speculation=NGRAM, enable_prefix_caching=False)
    assert link.tokens(0) == true_output(prompt, 300)
    outcomes = set()
    for step, update, after in zip(executor.steps, link.updates, executor.steps[1:], strict=False):
        drafts, num_right = step.drafts.get(0, []), len(update.token_ids) - 1
        is_partly_right = 0 < num_right < len(drafts)
        assert after.counts[0] - after.num_samples[0] == num_right * is_partly_right
        outcomes.add((bool(num_right), num_right == len(drafts)))
    assert len(outcomes) == 4


def test_a_long_claim_is_checked_with_each_position_computed_once():
    executor, output = recurrent(), true_output([1, 2], 200)
    link = run_core(executor, [[Add([request(0, [1, 2], 200, expected_token_ids=output)])]])
    assert (link.tokens(0), len(executor.steps), num_rows(executor)) == (output, 4, 201)
