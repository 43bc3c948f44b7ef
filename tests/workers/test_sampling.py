"""What the sampler does to logits, and steps with drafts, masks and failing rows."""

import numpy as np
import pytest
from msgspec.structs import replace

from samebit.workers.protocol import Outputs, Pooling
from tests.checkpoints import VOCAB_SIZE, with_tensors
from tests.workers.driver import EVERYTHING, Answer, Driver, request, token_ids

PROMPT = token_ids(12)
ALL_IDS = tuple(range(VOCAB_SIZE))
CHANGES = dict(
    repetition_penalty=1.7,
    frequency_penalty=0.4,
    presence_penalty=-3.0,
    logit_bias={PROMPT[0]: 2.5, 7: -1.0, 9: 50.0},
    allowed_token_ids=tuple(range(1, VOCAB_SIZE - 5)),
    stop_token_ids=(9, 9, 11),
    min_tokens=3,
)


@pytest.fixture(scope="module")
def driver(tiny):
    with Driver(tiny(), max_num_seqs=8, num_blocks=512) as driver:
        yield driver


def bits(*allowed_by_row):
    flags = np.zeros((len(allowed_by_row), VOCAB_SIZE), np.bool_)
    for row, allowed in enumerate(allowed_by_row):
        flags[row, list(allowed)] = True
    return np.packbits(flags, bitorder="little").tobytes()


def run_with_drafts(driver, admit, drafts, **more):
    """The prompt and the drafts in one step."""
    admit, answer = replace(admit, slot=0), Answer()
    entry = (0, 0, len(admit.token_ids) + len(drafts), 1 + len(drafts))
    answer.add(driver.run_step([entry], [admit], drafts={0: drafts}, **more), 0)
    return answer


def test_logits_are_masked_then_biased_then_penalised(driver):
    outputs = Outputs(
        logprobs=0, logprob_token_ids=ALL_IDS, logprobs_mode="processed_logits", logits=True
    )
    (answer,) = driver.run([request(PROMPT, outputs, **CHANGES)], num_tokens=6)
    assert 9 not in answer.tokens[:3] and answer.tokens[3:] == [9, 9, 9]
    for n, (raw, score) in enumerate(zip(answer.array("logits"), answer.scores(), strict=True)):
        expected = np.full(VOCAB_SIZE, -np.inf)
        expected[1:-5] = raw[1:-5]
        if n < 3:
            expected[[9, 11]] = -np.inf
        for token, bias in CHANGES["logit_bias"].items():
            expected[token] += bias
        for token in set(PROMPT + answer.tokens[:n]):
            expected[token] *= 1 / 1.7 if expected[token] > 0 else 1.7
        for token in set(answer.tokens[:n]):
            expected[token] -= 0.4 * answer.tokens[:n].count(token) - 3.0
        np.testing.assert_allclose(score.values[1:], expected, atol=1e-5)
        assert answer.tokens[n] == expected.argmax()


def test_raw_logprobs_are_those_that_scoring_the_output_gives(driver):
    sampling = dict(CHANGES, temperature=0.7, top_p=0.5, seed=3)
    (answer,) = driver.run([request(PROMPT, Outputs(logprobs=3), **sampling)], num_tokens=6)
    scoring = Outputs(prompt_logprobs=3, prompt_from=len(PROMPT) - 1)
    (scored,) = driver.run([request(PROMPT + answer.tokens, scoring)], chunk=5)
    assert len(answer.scores()) == 6 and answer.scores() == scored.scores("prompt_logprobs")
    assert sum(scored.fields["num_prompt_rows"]) == 7


def test_processed_logprobs_are_those_of_the_filtered_distribution(driver):
    outputs = Outputs(logprobs=4, logprobs_mode="processed_logprobs", logits=True)
    (answer,) = driver.run([request(PROMPT, outputs, temperature=0.5, top_k=3)], num_tokens=1)
    best = np.sort(answer.array("logits")[0])[::-1][:3] / 0.5
    expected = [*(best - np.log(np.exp(best).sum())), -np.inf]
    np.testing.assert_allclose(answer.scores()[0].values[1:], expected, atol=1e-5)


@pytest.mark.parametrize(("chunk", "depth"), [(None, 1), (7, 2)])
def test_unlike_requests_in_one_batch_each_get_what_they_get_alone(driver, chunk, depth):
    processed = Outputs(logprobs=1, logprobs_mode="processed_logprobs", logprob_token_ids=(4, 5))
    requests = [
        request(token_ids(5), Outputs(prompt_hidden_states=True)),
        request(token_ids(150, 1), EVERYTHING, **CHANGES),
        request(token_ids(9)),
        request(token_ids(9), processed, temperature=1.3, min_p=0.1, seed=2**64 - 1, choice=2),
        request(token_ids(140, 2), Outputs(prompt_logprobs=0, logprobs=5), repetition_penalty=2),
        request(token_ids(1), Outputs(prompt_logprobs=1, logprobs=5, logprobs_mode="raw_logits")),
        request(token_ids(13, 3), Outputs(logprobs=0), temperature=1.0, top_p=0.9, seed=1),
    ]
    together = driver.run(requests, num_tokens=5, chunk=chunk, depth=depth)
    assert together == [driver.run([each], num_tokens=5)[0] for each in requests]
    assert all(len(answer.tokens) == 5 for answer in together)
    assert together[0].array("prompt_hidden_states").shape == (5, 72)
    assert not together[2].fields


def test_the_seed_and_the_choice_both_change_a_draw(driver):
    draws = [dict(seed=1), dict(seed=1), dict(seed=2), dict(seed=1, choice=1)]
    answers = driver.run([request(PROMPT, temperature=1.0, **each) for each in draws], 8)
    assert answers[0] == answers[1] and len({tuple(answer.tokens) for answer in answers}) == 3


@pytest.mark.parametrize("sampling", [{}, dict(CHANGES, temperature=1.0, top_k=40, min_tokens=135)])
def test_right_drafts_across_logit_slices_give_the_bits_of_decoding(driver, sampling):
    admit = request(PROMPT, EVERYTHING, **sampling)
    (decoded,) = driver.run([admit], num_tokens=140)
    assert run_with_drafts(driver, admit, decoded.tokens[:-1]) == decoded


def test_output_ends_with_the_first_wrong_draft_and_goes_on_unharmed(driver):
    admit = request(PROMPT, EVERYTHING, temperature=1.0, frequency_penalty=1.0)
    (decoded,) = driver.run([admit], num_tokens=5)
    drafts = list(decoded.tokens)
    drafts[2] = (drafts[2] + 1) % VOCAB_SIZE
    answer = run_with_drafts(driver, admit, drafts)
    assert answer.tokens == decoded.tokens[:3]
    for position in (len(PROMPT) + 2, len(PROMPT) + 3):
        answer.add(driver.run_step([(0, position, 1, 1)]), 0)
    assert answer == decoded


def test_each_row_has_its_own_mask_within_the_allowed_tokens(driver):
    admit = request(PROMPT, Outputs(logprobs=0), allowed_token_ids=(31, 32, 383))
    masks = {0: bits([31, 50], [383, 51], [32, 52])}
    answer = run_with_drafts(driver, admit, [31, 383], masks=masks)
    assert answer.tokens == [31, 383, 32]
    assert all(score.values[0] < -1 for score in answer.scores())  # raw, so not certain


def test_a_row_with_no_token_left_fails_alone_even_with_a_step_in_flight(driver):
    stuck = request(
        PROMPT,
        EVERYTHING,
        allowed_token_ids=(5,),
        stop_token_ids=(5,),
        min_tokens=9,
        repetition_penalty=2.0,
    )
    healthy = request(PROMPT, EVERYTHING)
    failed, answer = driver.run([stuck, healthy], num_tokens=3, depth=2)
    assert "no token" in failed.error and not failed.tokens and not failed.fields
    assert answer == driver.run([healthy], num_tokens=3)[0] and answer.error is None


def test_an_empty_mask_after_accepted_drafts_is_no_error_as_they_may_have_ended_it(driver):
    answer = run_with_drafts(driver, request(PROMPT), [2], masks={0: bits([2], [])})
    assert (answer.tokens, answer.error) == ([2], None)


def test_a_slot_can_be_given_away_before_its_last_step_is_collected(driver):
    first, second = request(PROMPT, EVERYTHING), request(PROMPT[:4], pooling=Pooling(task="embed"))
    expected = [driver.run([each], num_tokens=1)[0] for each in (first, second, first)]
    for admit in (first, second, first):
        entry = (0, 0, len(admit.token_ids), int(admit is first))
        driver.worker.submit(driver.step([entry], [admit]))
    for each in expected:
        answer = Answer()
        answer.add(driver.worker.collect(), 0)
        assert answer == each


def test_nan_fails_only_the_requests_that_compute_it(tiny, tmp_path):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][1] = np.nan

    folder = with_tensors(tiny(), tmp_path / "damaged", spoil)
    bad, healthy = [5, 1, 6, 7], request(PROMPT, EVERYTHING)
    scorings = [
        request(bad, Outputs(prompt_logprobs=0)),
        request(bad, Outputs(prompt_logits=True)),
        request(bad, Outputs(prompt_hidden_states=True)),
        request(bad, pooling=Pooling(task="embed")),
        request(bad, pooling=Pooling(task="token_embed")),
    ]
    with Driver(folder) as driver:
        for requests, num_tokens in [
            (scorings, 0),
            ([request(bad), request(bad, temperature=1)], 2),
        ]:
            expected = driver.run([healthy], num_tokens)[0]
            *failed, answer = driver.run([*requests, healthy], num_tokens)
            assert all("NaN" in each.error for each in failed)
            assert answer == expected and answer.error is None
