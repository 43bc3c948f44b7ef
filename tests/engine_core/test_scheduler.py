from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebit.engine_core import states as states_module
from samebit.engine_core.protocol import (
    Abort,
    Add,
    Choice,
    CoreRequest,
    GetStats,
    ResetPrefixCache,
    Speculation,
    UpdateWeights,
)
from samebit.workers.protocol import Outputs, Pooling, Sampling
from tests.engine_core.fakes import (
    POISON,
    VOCAB_SIZE,
    WHEN_IDLE,
    FakeExecutor,
    cells_of,
    next_token,
    run_core,
    state_of,
)

NGRAM = Speculation(max_draft_tokens=4, min_ngram=1, max_ngram=3)


def request(request_id, prompt, max_tokens=4, expected_token_ids=None, **fields):
    choices = [Choice(request_id, 0, [], expected_token_ids)]
    return CoreRequest(choices=choices, prompt_token_ids=prompt, max_tokens=max_tokens, **fields)


def true_output(prompt, max_tokens, stops=()):
    output = []
    while len(output) < max_tokens and not (output and output[-1] in stops):
        output.append(next_token(cells_of([*prompt, *output])))
    return output


def fewest_blocks(length, window, block_size):
    """The most blocks that any one position reads."""
    firsts = (max(p - (window or length) + 1, 0) for p in range(length))
    return max(p // block_size - first // block_size + 1 for p, first in enumerate(firsts))


@st.composite
def histories(draw):
    """Turns of arrivals, aborts and cache resets. Prompts grow from two stems, so they overlap."""
    tokens = st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=12)
    stems = [draw(tokens), draw(tokens)]
    turns, requests = [], []
    for request_id in range(draw(st.integers(3, 10))):
        prompt = draw(st.sampled_from(stems)) + draw(tokens)[1:]
        new = request(
            request_id,
            prompt,
            draw(st.sampled_from([16, 11, 5, 1, 0])),
            sampling=Sampling(stop_token_ids=draw(st.sampled_from([(), (), (3,)]))),
            outputs=Outputs(
                prompt_logprobs=draw(st.sampled_from([None, 0])),
                prompt_from=draw(st.integers(0, len(prompt) - 1)),
            ),
            priority=draw(st.sampled_from([0, 0, -1, 5])),
            urgent=draw(st.booleans()),
        )
        output = true_output(prompt, new.max_tokens, new.sampling.stop_token_ids)
        if len(output) > 1 and draw(st.booleans()):  # as after a restart
            new.choices[0].token_ids = output[: draw(st.integers(1, len(output) - 1))]
        if output and draw(st.integers(0, 3)) == 3:
            new.choices[0].expected_token_ids = output
        requests.append(new)
        turns += [[Add([new])], *[[]] * draw(st.integers(0, 3))]
        if draw(st.integers(0, 7)) == 7:
            turns.append([Abort([draw(st.integers(0, request_id))])])
        if draw(st.integers(0, 15)) == 15:
            turns.append([ResetPrefixCache(0)])
    return turns, requests


@pytest.mark.parametrize(
    ("state_counts", "draft_layer"),
    [([0], False), ([4, 6, 12, 64], False), ([0, 4, 6, 64], True)],
    ids=["attention", "recurrent", "draft layer"],
)
def test_any_history_gives_each_request_its_own_result_and_frees_every_block(
    state_counts, draft_layer, monkeypatch
):
    arose = Counter()
    for name, tokens in dict(_TEMPLATE_TOKENS=2, _QUESTION_TOKENS=6, _LEAST_SAVING=2).items():
        monkeypatch.setattr(states_module, name, tokens)  # to the scale of these prompts

    @settings(max_examples=400)
    @given(
        histories(),
        st.fixed_dictionaries(
            dict(
                seqs=st.sampled_from([8, 3, 1]),
                budget=st.sampled_from([16, 64, 5, 1]),
                block_size=st.sampled_from([4, 2, 1, 3, 16]),
                depth=st.sampled_from([2, 1]),
            )
        ),
        st.sampled_from([(None,), (5,), (None, 4), (2,), (9, 3), (None, 7, 1)]),
        st.sampled_from([1, 3, 0, 6, 50]),
        st.sampled_from([None, NGRAM]),
        st.sampled_from([True, True, False]),
        st.sampled_from(state_counts),
    )
    def check(history, shape, windows, spare_blocks, speculation, caching, states):
        turns, requests = history
        if draft_layer:
            windows, speculation = (None,), NGRAM
        longest = max(len(r.prompt_token_ids) + max(r.max_tokens - 1, 0) for r in requests)
        blocks = [fewest_blocks(longest, w, shape["block_size"]) + spare_blocks for w in windows]
        executor = FakeExecutor(
            blocks=blocks, windows=windows, states=states, draft_layer=draft_layer, **shape
        )
        link = run_core(executor, turns, speculation=speculation, enable_prefix_caching=caching)
        assert link.sent[0].kv_capacity >= longest

        aborted = {i for turn in turns for m in turn if isinstance(m, Abort) for i in m.ids}
        for r in requests:
            prompt, [choice] = r.prompt_token_ids, r.choices
            output = true_output(prompt, r.max_tokens, r.sampling.stop_token_ids)
            cells = cells_of(prompt)
            rows = range(r.outputs.prompt_from, len(prompt)) if r.outputs.reads_prompt_rows else []
            updates = [update for update in link.updates if update.id == choice.id]
            got_output = choice.token_ids + link.tokens(choice.id)
            got_rows = [s.ids[0] for u in updates if u.extras for s in u.extras.prompt_logprobs]
            want_rows = [state_of(cells[: row + 1]) for row in rows]
            if choice.id in aborted:
                assert got_output == output[: len(got_output)]
                assert got_rows == want_rows[: len(got_rows)]
            else:
                assert (got_output, got_rows) == (output, want_rows)
                stopped = output and output[-1] in r.sampling.stop_token_ids
                reasons = [None] * (len(updates) - 1) + ["stop" if stopped else "length"]
                assert [update.finish_reason for update in updates] == reasons
        stats = link.replies[-1].stats
        assert (stats.running, stats.waiting, stats.kv_blocks_free) == (0, 0, sum(blocks) + states)
        arose["preemption"] += stats.preemptions > 0
        arose["preemption at depth 2"] += stats.preemptions > 0 and executor.deepest == 2
        arose["cache hit"] += stats.prefix_hit_tokens > 0
        arose["right draft"] += stats.draft_tokens_accepted > 0
        arose["wrong draft"] += stats.draft_tokens > stats.draft_tokens_accepted
        if windows[-1]:
            arose["preemption with a window"] += stats.preemptions > 0
            arose["cache hit with a window"] += stats.prefix_hit_tokens > windows[-1] > 1
            arose["wrong draft with a window"] += stats.draft_tokens > stats.draft_tokens_accepted
        arose["abort"] += bool(aborted)

    check()
    assert min(arose.values()) >= 5, arose


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    executor = FakeExecutor(budget=64)
    link = run_core(executor, [[Add([request(i, [1] * 20 + [i], 1) for i in range(3)])]])
    assert executor.steps[0].counts == [21, 1, 1]
    assert [link.last(i).num_cached_tokens for i in range(3)] == [0, 20, 20]


@pytest.mark.parametrize("depth", [1, 2])
def test_a_request_at_eight_windows_holds_one_window_of_blocks(depth):
    executor = FakeExecutor(windows=(16,), depth=depth)
    link = run_core(executor, [[Add([request(0, [1] * 100, 40)])], *[[]] * 35, [GetStats(0)]])
    stats = link.replies[0].stats
    assert stats.running == 1 and stats.kv_blocks_total - stats.kv_blocks_free in (4, 5)


@pytest.mark.parametrize(("blocks", "capacity"), [(5, 1000), (4, 16)])
def test_a_pool_that_holds_a_window_runs_requests_of_any_length(blocks, capacity):
    prompts = [[i] * (min(capacity, 90) - 7) for i in range(3)]
    turns = [[Add([request(i, prompt, 8) for i, prompt in enumerate(prompts)])]]
    link = run_core(FakeExecutor(windows=(16,), blocks=blocks), turns)
    assert (link.sent[0].kv_capacity, link.sent[0].num_blocks) == (capacity, blocks)
    assert [link.tokens(i) for i in range(3)] == [true_output(prompt, 8) for prompt in prompts]


@pytest.mark.parametrize(("windowed_blocks", "hit_at_the_start"), [(64, 12), (6, 0)])
def test_a_hit_needs_only_the_last_window_of_a_windowed_pool(windowed_blocks, hit_at_the_start):
    prompt = [1] * 81
    executor = FakeExecutor(windows=(None, 8), blocks=[64, windowed_blocks])
    prompts = [prompt, [*prompt, 2, 3], prompt[:13]]
    turns = [turn for i, p in enumerate(prompts) for turn in ([Add([request(i, p, 1)])], WHEN_IDLE)]
    link = run_core(executor, turns)
    assert [link.last(i).num_cached_tokens for i in range(3)] == [0, 80, hit_at_the_start]


def test_a_cache_salt_keeps_prefixes_apart():
    salts = ["a", "b", None, "a"]
    link = run_core(
        FakeExecutor(), [[Add([request(i, [1] * 9, cache_salt=s) for i, s in enumerate(salts)])]]
    )
    assert [link.last(i).num_cached_tokens for i in range(4)] == [0, 0, 0, 8]


def test_a_long_prefill_holds_up_neither_a_stream_nor_a_short_newcomer():
    executor = FakeExecutor(blocks=200)
    turns = [[Add([request(0, [0], 30)])], [Add([request(1, [1] * 400), request(2, [2] * 5, 2)])]]
    link = run_core(executor, turns)
    assert all(0 in step.slots for step in executor.steps[:30])
    finished = [update.id for update in link.updates if update.finish_reason]
    assert finished[0] == 2


def test_a_large_request_is_not_starved_by_small_ones_that_keep_arriving():
    turns = [[Add([request(i, [i % 4] * 3, 6)])] for i in range(40)]
    turns[2] = [Add([request(2, [2] * 30, 2)])]
    link = run_core(FakeExecutor(blocks=8), turns, enable_prefix_caching=False)
    assert [update.id for update in link.updates if update.finish_reason].index(2) == 2


def test_a_lower_priority_number_is_admitted_first_and_ties_keep_their_order():
    requests = [request(i, [i], priority=each) for i, each in enumerate([2, 0, -7, 0, 2])]
    link = run_core(FakeExecutor(seqs=1), [[Add(requests)]])
    assert [update.id for update in link.updates if update.finish_reason] == [2, 1, 3, 0, 4]


@pytest.mark.parametrize(("priority", "order"), [(0, [0, 1]), (-1, [1, 0])])
def test_a_full_pool_preempts_by_priority_before_age(priority, order):
    turns = [[Add([request(0, [0], 15)])], [Add([request(1, [1], 15, priority=priority)])]]
    link = run_core(FakeExecutor(blocks=4), turns)
    assert [update.id for update in link.updates if update.finish_reason] == order


@pytest.mark.parametrize("depth", [1, 2])
def test_an_error_fails_its_own_request_alone(depth):
    link = run_core(FakeExecutor(depth=depth), [[Add([request(0, [POISON]), request(1, [1])])]])
    assert (link.last(0).finish_reason, link.last(0).error) == ("error", "poisoned")
    assert link.tokens(0) == []
    assert link.tokens(1) == true_output([1], 4)


def test_a_claim_is_checked_in_one_step_and_ends_at_its_first_wrong_token():
    output = true_output([1, 2], 12)
    forged = [*output[:7], (output[7] + 1) % VOCAB_SIZE, *output[8:]]
    claims = [output, forged, output[:5]]
    executor = FakeExecutor(budget=64)
    link = run_core(
        executor,
        [[Add([request(i, [1, 2], 12, expected_token_ids=c) for i, c in enumerate(claims)])]],
    )
    assert len(executor.steps) == 1
    assert [link.tokens(i) for i in range(3)] == [output, output[:8], output[:5]]
    assert [link.last(i).finish_reason for i in range(3)] == ["length", "diverged", "diverged"]


def test_an_encoder_gets_each_sequence_whole_and_no_blocks():
    executor = FakeExecutor(is_encoder=True)
    pooled = [
        request(i, [1] * n, 0, pooling=Pooling(task="embed")) for i, n in enumerate([9, 9, 7])
    ]
    run_core(executor, [[Add(pooled)]])
    assert [step.counts for step in executor.steps] == [[9], [9, 7]]
    assert not any(step.block_writes for step in executor.steps)


def test_a_weight_update_drops_the_cache_and_is_refused_while_requests_are_open():
    turns = [
        [Add([request(0, [1] * 9)]), UpdateWeights(0, "new")],
        WHEN_IDLE,
        [UpdateWeights(1, "bad"), Add([request(1, [1] * 9)])],
        WHEN_IDLE,
        [UpdateWeights(2, "new"), Add([request(2, [1] * 9)])],
        WHEN_IDLE,
        [UpdateWeights(3, "1")],
    ]
    link = run_core(FakeExecutor(depth=2), turns)
    busy, bad, good, back, _ = link.replies
    assert "requests are open" in busy.error
    assert (bad.error, good.error) == ("no such tensor", None)
    assert link.sent[0].model_digest == bad.model_digest == back.model_digest != good.model_digest
    assert [link.last(i).num_cached_tokens for i in range(3)] == [0, 8, 0]


def test_a_reply_comes_after_the_updates_that_were_being_gathered():
    link = run_core(FakeExecutor(), [[Add([request(0, [1], 9, urgent=False)])], [], [GetStats(0)]])
    _, gathered, reply, *_ = link.sent
    assert [update.token_ids for update in gathered.updates] == [true_output([1], 2)]
    assert reply.stats.running == 1
