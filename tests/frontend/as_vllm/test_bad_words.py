import pytest

from samebit import RequestError, StructuredOutputsParams
from samebit.frontend.exactness.records import from_record, to_record
from tests.engines import bits, generate, greedy, one, sampled, start

LETTERS = StructuredOutputsParams(regex="[#%]{40}")


def test_a_banned_token_gives_way_to_the_next_best(llm):
    ids = llm.tokenizer.convert_tokens_to_ids(["#", "%"])
    bias = {ids[0]: 100, ids[1]: 50}
    assert one(llm, "a", greedy(4, logit_bias=bias)).outputs[0].text == "####"
    assert one(llm, "a", greedy(4, logit_bias=bias, bad_words=["#"])).outputs[0].text == "%%%%"
    # Only the output counts, so the prompt's end begins no word.
    assert one(llm, "##", greedy(6, logit_bias=bias, bad_words=["###"])).outputs[0].text == "##%##%"


def test_bad_words_hold_under_a_grammar_and_drafts_and_verify(tiny, llm):
    ids = llm.tokenizer.convert_tokens_to_ids(["#", "%"])
    words = dict(bad_words=["###", "%#%"], n=2, logprobs=1, temperature=20)
    params = [
        sampled(40, structured_outputs=LETTERS, **words),
        sampled(40, allowed_token_ids=ids, **words),
    ]
    outputs = generate(llm, ["#%##%%"] * 2, params)
    texts = [choice.text for output in outputs for choice in output.outputs]
    assert all(len(text) == 40 and "###" not in text and "%#%" not in text for text in texts)
    with start(tiny(), speculative_config={"method": "ngram", "prompt_lookup_min": 1}) as drafting:
        assert bits(generate(drafting, ["#%##%%"] * 2, params)) == bits(outputs)
        assert drafting.stats().draft_tokens_accepted
    stored = [from_record(to_record(output)) for output in outputs]
    assert all(result.ok for result in llm.verify(stored, use_tqdm=False))
    stored[1].sampling_params.bad_words = []
    assert not llm.verify(stored[1], use_tqdm=False)[0].ok


def test_a_request_that_bans_all_that_it_allows_fails_alone(llm):
    only = llm.tokenizer.convert_tokens_to_ids(["#"])
    with pytest.raises(RuntimeError) as failure:
        generate(llm, ["a", "a"], [greedy(allowed_token_ids=only, bad_words=["#"]), sampled()])
    assert bits(failure.value.outputs[1:]) == bits(generate(llm, "a", sampled()))


@pytest.mark.parametrize("words", ["word", [""], [3], ["a" * 2**16, "b"]])
def test_unusable_bad_words_are_refused(llm, words):
    with pytest.raises(RequestError, match="bad_words"):
        one(llm, "a", greedy(bad_words=words))
