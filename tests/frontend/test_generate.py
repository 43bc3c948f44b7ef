"""`LLM.generate` and `LLM.chat`: parameters, outputs, stops and settings."""

import gc
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from samebit import (
    Limits,
    RequestFailedError,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)
from samebit.engine_core.constraint import Constraint
from samebit.engine_core.grammar import GrammarError
from samebit.frontend.core_client.client import CoreClient
from tests.checkpoints import BOS, EOS, edited
from tests.engines import bits, chosen, generate, greedy, is_idle, one, sampled, start

LETTERS = list(range(259, 384))  # tokens of two letters, so that text is plain


def test_smol_answers_a_question(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    [output] = smol.chat(messages, SamplingParams(temperature=0, max_tokens=40), use_tqdm=False)
    [choice] = output.outputs
    assert "Paris" in choice.text
    assert choice.text == smol.tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert output.prompt.endswith("<|im_start|>assistant\n")


def test_smols_fingerprint_is_the_one_that_stored_records_carry(smol):
    """Only a new numerics version may change it, and no other version of a library."""
    assert smol.fingerprint == "b9ee873f3ff7d2fd"


def test_every_form_of_a_prompt_gives_the_same_result(llm):
    first = one(llm, "the rain", greedy())
    ids = first.prompt_token_ids
    forms = [{"prompt": "the rain"}, TokensPrompt(prompt_token_ids=ids), ids, np.array(ids)]
    for output in [*generate(llm, forms, greedy()), *generate(llm, ids, greedy())]:
        assert output.outputs == first.outputs
    assert (first.prompt, ids[0], first.finished) == ("the rain", BOS, True)
    assert generate(llm, [], greedy()) == []


def test_results_come_in_order_each_with_its_own_parameters(llm):
    outputs = generate(llm, ["a", "b", "c"], [greedy(9), greedy(1), greedy(4)])
    assert [(o.prompt, len(o.outputs[0].token_ids)) for o in outputs] == [
        ("a", 9),
        ("b", 1),
        ("c", 4),
    ]
    assert {o.outputs[0].finish_reason for o in outputs} == {"length"}


def test_a_penalty_stays_with_its_request_in_either_order(llm):
    params = [greedy(40, seed=0, repetition_penalty=2), greedy(40, seed=0)]
    alone = [one(llm, "the rain", each) for each in params]
    assert alone[0].outputs[0].token_ids != alone[1].outputs[0].token_ids
    for order in (1, -1):
        assert bits(generate(llm, ["the rain"] * 2, params[::order])) == bits(alone[::order])


def test_four_choices_differ_and_repeat(llm):
    first, again = (one(llm, "a", sampled(seed=7, n=4)).outputs for _ in range(2))
    assert [choice.index for choice in first] == [0, 1, 2, 3]
    assert len({tuple(choice.token_ids) for choice in first}) == 4
    assert first == again
    assert first[:1] == one(llm, "a", sampled(seed=7)).outputs


def test_unseeded_requests_differ_and_their_reported_settings_repeat_them(llm):
    params = sampled(seed=None)
    first, second = generate(llm, ["a", "a"], params)
    assert first.outputs != second.outputs
    assert params.seed is None
    assert first.seed == first.sampling_params.seed < 2**53
    assert bits([one(llm, "a", first.sampling_params)]) == bits([first])


def test_a_seed_of_minus_one_means_no_seed_as_in_vllm(llm):
    first, second = generate(llm, ["a", "a"], sampled(seed=-1))
    assert first.seed != second.seed
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


def test_an_engine_seed_gives_each_request_its_own_and_repeats(tiny):
    def seeds(engine_seed):
        with start(tiny(), seed=engine_seed) as llm:
            return [output.seed for output in generate(llm, ["a"] * 3, sampled(1, seed=None))]

    assert seeds(5) == seeds(5)
    assert len({*seeds(5), *seeds(6)}) == 6


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-4}, {"temperature": 1e-40}, {"top_k": 1}, {"top_p": 1e-50}]
)
def test_settings_that_tend_to_greedy(llm, options):
    [choice] = one(llm, "a", sampled(logprobs=0, **options)).outputs
    assert choice.token_ids == one(llm, "a", greedy()).outputs[0].token_ids
    assert math.isfinite(choice.cumulative_logprob)


@pytest.mark.parametrize("top_k", [-1, 384, 2**31, 2**70])
def test_a_top_k_beyond_the_vocabulary_is_no_filter(llm, top_k):
    assert one(llm, "a", sampled(top_k=top_k)).outputs == one(llm, "a", sampled()).outputs


def test_bias_allowed_ids_and_penalties_reach_the_sampler(llm):
    def tokens(**options):
        return one(llm, "a", greedy(12, **options)).outputs[0].token_ids

    assert tokens(logit_bias={7: 100}) == [7] * 12
    assert set(tokens(allowed_token_ids=[5, 6, 5])) <= {5, 6}
    few = {"allowed_token_ids": list(range(5, 9))}
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert tokens(**few, **{penalty: 2}) != tokens(**few)


def test_eos_ends_an_output_unless_it_is_ignored_or_too_early(llm):
    def run(**options):
        params = SamplingParams(temperature=0, max_tokens=6, logit_bias={EOS: 100}, **options)
        [choice] = one(llm, "a", params).outputs
        return choice.token_ids.count(EOS), len(choice.token_ids), choice.finish_reason

    assert run() == (1, 1, "stop")
    assert run(min_tokens=3) == (1, 4, "stop")
    assert run(ignore_eos=True) == (6, 6, "length")


def test_a_stop_token_ends_an_output_after_min_tokens(llm):
    params = greedy(logit_bias={300: 100}, stop_token_ids=[300], min_tokens=2)
    [choice] = one(llm, "a", params).outputs
    assert (len(choice.token_ids), choice.finish_reason, choice.stop_reason) == (3, "stop", 300)
    assert choice.text == llm.tokenizer.decode(choice.token_ids[:2], skip_special_tokens=True)


def test_a_stop_string_trims_everything_and_frees_the_sequence(llm):
    options = {"allowed_token_ids": LETTERS, "logprobs": 1, "return_logits": True}
    [whole] = one(llm, "a", sampled(30, **options)).outputs
    stop = whole.text[19:23]
    before = llm.stats()
    [cut] = one(llm, "a", sampled(900, stop=stop, **options)).outputs
    after = llm.stats()
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (whole.text[:19], "stop", stop)
    assert (cut.token_ids, cut.logprobs) == (whole.token_ids[:12], whole.logprobs[:12])
    assert cut.logits.equal(whole.logits[:12])
    total = 0.0
    for entry in chosen(cut.logprobs, cut.token_ids):
        total += entry.logprob
    assert cut.cumulative_logprob == total
    assert after.generation_tokens - before.generation_tokens == 12
    assert is_idle(after)


def test_an_output_ends_with_the_context(tiny):
    with start(tiny(), max_model_len=32) as llm:
        for max_tokens in (None, 1000):
            output = one(llm, [5] * 20, greedy(max_tokens))
            assert len(output.outputs[0].token_ids) == output.sampling_params.max_tokens == 12
        assert one(llm, [5] * 32, greedy(0)).outputs[0].token_ids == []


def test_special_tokens_and_text_are_given_as_asked(llm):
    def text(**options):
        return one(llm, "a", greedy(2, logit_bias={EOS: 100}, **options)).outputs[0].text

    assert (text(), text(skip_special_tokens=False)) == ("", "</s></s>")
    [choice] = one(llm, "a", greedy(detokenize=False, logprobs=0)).outputs
    assert choice.text == ""
    assert {entry.decoded_token for entry in chosen(choice.logprobs, choice.token_ids)} == {None}


def test_a_prompt_is_cut_only_if_asked(llm):
    ids = list(range(10, 30))
    for options, kept in [
        ({"truncate_prompt_tokens": 5}, ids[-5:]),
        ({"truncate_prompt_tokens": 5, "truncation_side": "right"}, ids[:5]),
        ({"truncation": True, "max_length": 5}, ids[:5]),
        ({"truncate_prompt_tokens": -1}, ids),
    ]:
        assert one(llm, ids, greedy(1), tokenization_kwargs=options).prompt_token_ids == kept
    cut = one(llm, "x" * 2000, greedy(4), tokenization_kwargs={"truncate_prompt_tokens": -1})
    assert (len(cut.prompt_token_ids), cut.prompt_token_ids[0], cut.prompt) == (1020, BOS, None)


def test_a_cache_salt_keeps_prompts_apart(llm):
    def cached(salt):
        prompt = {"prompt_token_ids": list(range(100, 140)), "cache_salt": salt}
        return one(llm, prompt, greedy(1)).num_cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]
    assert llm.reset_prefix_cache()
    assert cached("a") == 0


def test_generation_config_fills_in_only_for_a_caller_who_gave_nothing(tiny, tmp_path):
    settings = {"temperature": 0.25, "top_k": 3, "max_new_tokens": 5, "eos_token_id": [EOS, 300]}
    folder = edited(tiny(), tmp_path / "model", "generation_config.json", **settings)
    with start(folder) as llm:
        used = one(llm, "a", None).sampling_params
        assert (used.temperature, used.top_k, used.max_tokens) == (0.25, 3, 5)
        given = one(llm, "a", SamplingParams(logit_bias={300: 100}))
        assert (given.sampling_params.temperature, given.outputs[0].token_ids) == (1.0, [300])
    with start(folder, generation_config="vllm") as neutral, start(tiny()) as original:
        assert neutral.get_default_sampling_params() == SamplingParams()
        assert neutral.fingerprint == llm.fingerprint != original.fingerprint


def test_using_the_lent_tokenizer_changes_no_prompt(llm):
    before = one(llm, "the rain in spain", greedy(1)).prompt_token_ids
    llm.get_tokenizer()(["a", "b c d"], padding="max_length", truncation=True, max_length=3)
    assert one(llm, "the rain in spain", greedy(1)).prompt_token_ids == before


def test_chat_takes_one_conversation_or_many(llm):
    first, second = ([{"role": "user", "content": text}] for text in ("one", "two"))
    both = llm.chat([first, second], sampled(), use_tqdm=False)
    assert bits(both[1:]) == bits(llm.chat(second, sampled(), use_tqdm=False))
    assert both[0].prompt == "<s><|user|>one</s><|assistant|>"


def test_the_progress_bar_counts_prompts_and_starts_no_thread(llm, capsys):
    threads = set(threading.enumerate())
    llm.generate(["a", "b", "c"], greedy(1))
    assert "3/3" in capsys.readouterr().err
    assert set(threading.enumerate()) <= threads


def test_a_call_beyond_the_waiting_limit_is_fed_in_as_room_appears(tiny, llm):
    prompts = [[BOS, token_id] for token_id in range(3, 203)]
    with start(tiny(), max_num_seqs=4, limits=Limits(max_waiting_requests=3)) as small:
        assert bits(generate(small, prompts, sampled(2))) == bits(
            generate(llm, prompts, sampled(2))
        )


@pytest.mark.slow
def test_a_hundred_thousand_prompts_are_one_call(tiny):
    prompts = [[BOS, 3 + number % 100] for number in range(100_000)]
    with start(tiny(), multiprocess=True) as llm:
        outputs = generate(llm, prompts, greedy(1))
        assert is_idle(llm.stats())
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert all(o.outputs == outputs[number % 100].outputs for number, o in enumerate(outputs))


def test_threads_share_an_engine(llm):
    prompts = [f"prompt {number}" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda prompt: one(llm, prompt, sampled()), prompts))
    assert bits(outputs) == bits(generate(llm, prompts, sampled()))


def test_ctrl_c_just_before_a_call_is_handed_over_leaves_the_engine_usable(tiny, monkeypatch):
    def interrupt(self, collector):
        raise KeyboardInterrupt

    with start(tiny()) as engine:
        expected = generate(engine, ["a"], sampled())
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(CoreClient, "submit", interrupt)
            generate(engine, ["a"], sampled())
        gc.collect()
        assert bits(generate(engine, ["a"], sampled())) == bits(expected)


def test_a_stop_string_wins_over_a_failure_that_comes_with_its_token(llm, monkeypatch):
    def fail(self, token_ids):
        raise GrammarError("no way on")

    monkeypatch.setattr(Constraint, "advance", fail)
    grammar = StructuredOutputsParams(regex="x+")
    [choice] = one(llm, "a", greedy(structured_outputs=grammar, stop="x")).outputs
    assert (choice.finish_reason, choice.stop_reason, len(choice.token_ids)) == ("stop", "x", 1)
    with pytest.raises(RequestFailedError, match="no way on"):
        one(llm, "a", greedy(structured_outputs=grammar, stop="y"))
