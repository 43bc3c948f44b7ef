"""`loglikelihood` under sampling parameters gives the bits that sampling gave."""

import asyncio
import math
from dataclasses import replace

import pytest

from samebit import AsyncLLM, RequestError, SamplingParams, StructuredOutputsParams
from tests.checkpoints import EOS
from tests.engines import generate, start

PROMPT = [5, 6, 7, 8, 9, 5, 6]
WORDS = StructuredOutputsParams(regex="(the|rain|in){2,4}")
CASES = {
    "temperature": dict(temperature=0.7),
    "filters": dict(temperature=1.3, top_k=40, top_p=0.9, min_p=0.01),
    "one survivor": dict(top_k=1),
    "greedy": dict(temperature=0, repetition_penalty=1.5),
    "penalties": dict(
        allowed_token_ids=[5, 20, 21, 22],
        repetition_penalty=1.2,
        frequency_penalty=0.3,
        presence_penalty=0.4,
    ),
    "stop tokens": dict(logit_bias={EOS: 6.0}, min_tokens=5),
    "past the end": dict(logit_bias={EOS: 6.0}, ignore_eos=True),
    "bad words": dict(temperature=0.7, bad_words=["in", "the rain"]),
    "grammar": dict(temperature=0.7, structured_outputs=WORDS),
}


@pytest.fixture(scope="module")
def llm(tiny):
    """Its steps are shorter than a continuation, and its pool makes requests give way."""
    with start(tiny(), max_num_batched_tokens=13, block_size=4, num_gpu_blocks_override=14) as llm:
        yield llm


def sample(llm, case):
    params = SamplingParams(
        **CASES[case], n=4, seed=0, max_tokens=24, logprobs=2, logprobs_mode="processed_logprobs"
    )
    [output] = generate(llm, [PROMPT], params)
    return params, output.outputs


def own_logprobs(choice):
    pairs = zip(choice.token_ids, choice.logprobs, strict=True)
    return [step[token].logprob for token, step in pairs]


def score(llm, continuations, params):
    pairs = [(PROMPT, tokens) for tokens in continuations]
    return llm.loglikelihood(pairs, sampling_params=params, use_tqdm=False)


@pytest.mark.parametrize("case", CASES)
def test_sampled_tokens_get_the_logprobs_that_they_were_sampled_with(llm, case):
    params, choices = sample(llm, case)
    # The seed, the length and the outputs are no part of the distribution.
    params = replace(params, seed=9, logprobs_mode="raw_logits", max_tokens=5, stop=["e"])
    scores = score(llm, [choice.token_ids for choice in choices], params)
    assert [s.token_logprobs for s in scores] == [own_logprobs(choice) for choice in choices]
    assert [s.logprob for s in scores] == [choice.cumulative_logprob for choice in choices]
    if case in ("greedy", "temperature"):
        assert {s.is_greedy for s in scores} == {case == "greedy"}


def test_each_pair_may_have_its_own_parameters_or_none(llm):
    tokens = [30, EOS, 31, 32]
    params = [None, SamplingParams(), SamplingParams(temperature=0.7)]
    raw, plain, cooled = score(llm, [tokens] * 3, params)
    assert raw.token_logprobs == plain.token_logprobs != cooled.token_logprobs


def test_a_continuation_is_scored_at_the_speed_of_a_prefill(llm):
    before = llm.stats().steps
    score(llm, [list(range(50, 90))], SamplingParams(temperature=0.7))
    assert llm.stats().steps - before <= 5


def test_a_removed_token_has_minus_infinity_and_the_others_keep_their_scores(llm):
    [result] = score(llm, [[20, 30, 21]], SamplingParams(allowed_token_ids=[20, 21]))
    assert [math.isinf(value) for value in result.token_logprobs] == [False, True, False]
    assert (result.logprob, result.is_greedy) == (-math.inf, False)


def test_nothing_follows_a_token_that_the_grammar_forbids_or_that_ends_it(llm):
    params, [choice, *_] = sample(llm, "grammar")
    tokens, expected = choice.token_ids, own_logprobs(choice)
    broken, longer = score(llm, [[*tokens[:2], 3, *tokens[2:]], [*tokens, 3]], params)
    assert broken.token_logprobs == expected[:2] + [-math.inf] * (len(tokens) - 1)
    assert longer.token_logprobs == [*expected, -math.inf]


def test_the_asyncio_interface_gives_the_same_scores(llm, tiny):
    params, [choice, *_] = sample(llm, "filters")
    with start(tiny(), face=AsyncLLM) as engine:
        call = engine.loglikelihood([(PROMPT, choice.token_ids)], sampling_params=params)
        assert asyncio.run(call)[0].token_logprobs == own_logprobs(choice)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"temperature": 0.7}, "must be a SamplingParams"),
        ([SamplingParams()] * 2, "2 entries for 1"),
        (SamplingParams(logit_bias={9999: 1.0}), "logit_bias"),
    ],
)
def test_bad_parameters_are_refused(llm, params, message):
    with pytest.raises(RequestError, match=message):
        score(llm, [[20]], params)
