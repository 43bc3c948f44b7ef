"""Logprobs, logits, hidden states and likelihoods: labelled right, and the bits of generating."""

import math
from dataclasses import replace

import pytest
import torch

from samebit import RequestError
from tests.checkpoints import BOS, SMOL
from tests.engines import bits, chosen, generate, greedy, one, sampled, start

ALL = {
    "logprobs": 2,
    "prompt_logprobs": 2,
    "return_logits": True,
    "return_prompt_logits": True,
    "return_hidden_states": True,
}


def prompt_entries(output):
    assert output.prompt_logprobs[0] is None
    return chosen(output.prompt_logprobs[1:], output.prompt_token_ids[1:])


def likelihoods(llm, pairs):
    return llm.loglikelihood(pairs, use_tqdm=False)


@pytest.mark.parametrize("params", [greedy(20, **ALL), sampled(20, top_p=0.8, **ALL)])
def test_scoring_a_generated_sequence_gives_the_bits_of_generating_it(llm, params):
    output = one(llm, "the rain in spain stays mainly in the plain", params)
    [choice], prompt = output.outputs, output.prompt_token_ids
    scored = one(llm, prompt + choice.token_ids, greedy(0, **ALL))
    assert scored.prompt_logprobs[len(prompt) :] == choice.logprobs
    assert scored.prompt_logits[len(prompt) - 1 : -1].equal(choice.logits)
    assert scored.prompt_hidden_states[len(prompt) - 1 : -1].equal(choice.hidden_states)
    assert scored.prompt_logits[: len(prompt)].equal(output.prompt_logits)

    [likelihood] = likelihoods(llm, [(prompt, choice.token_ids)])
    assert likelihood.token_logprobs == [
        e.logprob for e in chosen(choice.logprobs, choice.token_ids)
    ]
    assert likelihood.logprob == choice.cumulative_logprob
    assert likelihood.is_greedy == (params.temperature == 0)


def test_scoring_alone_generates_nothing(llm):
    output = one(llm, [BOS], greedy(0, **ALL))
    [choice] = output.outputs
    assert (choice.text, choice.token_ids, choice.finish_reason) == ("", [], "length")
    assert (choice.logprobs, choice.logits.shape, output.prompt_logprobs) == ([], (0, 384), [None])
    assert output.prompt_hidden_states.shape == (1, 72)
    assert one(llm, [BOS], greedy(0, prompt_logprobs=0)).prompt_logprobs == [None]


@pytest.mark.parametrize("budget", [1, 2, 3, 7, 64])
def test_decoded_tokens_join_to_the_prompt_at_every_chunk_size(tiny, budget):
    text = "<|user|>naïve €5 🙂</s><s> the end"
    with start(tiny(), max_num_batched_tokens=budget, max_num_seqs=1) as llm:
        for _ in ("cold", "warm"):
            output = one(llm, text, greedy(1, prompt_logprobs=3))
            assert "".join(entry.decoded_token for entry in prompt_entries(output)) == text
        assert llm.stats().steps >= 2 * math.ceil(len(output.prompt_token_ids) / budget)


def test_smols_decoded_tokens_join_to_the_prompt_after_its_first_token(smol):
    text = "<|im_start|>user\nPay 5€ 🤗<|im_end|>\n<|im_start|>assistant\n"
    output = one(smol, text, greedy(0, prompt_logprobs=1))
    assert "<|im_start|>" + "".join(entry.decoded_token for entry in prompt_entries(output)) == text


def test_prompt_logprobs_arrive_once_and_whole_under_preemption(tiny, llm):
    prompts = [list(range(10 + size, 10 + 2 * size)) for size in (15, 16, 17, 33)]
    params = sampled(30, n=2, **ALL)
    with start(
        tiny(), max_num_batched_tokens=16, max_num_seqs=8, num_gpu_blocks_override=6
    ) as small:
        outputs = generate(small, prompts, params)
        assert small.stats().preemptions
    assert [len(output.prompt_logprobs) for output in outputs] == [15, 16, 17, 33]
    assert bits(outputs) == bits(generate(llm, prompts, params))


def test_prompts_that_share_a_prefix_score_alike_in_either_order_and_uncached(llm, tiny):
    a, b = ([*range(10, 42), *range(first, first + 8)] for first in (100, 200))
    params = greedy(2, seed=0, prompt_logprobs=1)
    with start(tiny(), enable_prefix_caching=False) as uncached:
        expected = bits(generate(uncached, [a, b], params))
    for order in (1, -1):
        llm.reset_prefix_cache()
        assert bits([one(llm, prompt, params) for prompt in [a, b][::order]]) == expected[::order]
    assert one(llm, b, greedy(1)).num_cached_tokens == 32


def test_the_one_prompt_of_a_step_that_asks_for_states_gets_its_own_and_the_others_nothing(llm):
    prompts = [list(range(10 * length, 11 * length)) for length in (5, 9, 13)]
    asking, before = greedy(1, seed=0, return_hidden_states=True), llm.stats().steps
    *others, last = generate(llm, prompts, [greedy(1), greedy(1), asking])
    assert llm.stats().steps == before + 1
    for plain in others:
        [choice] = plain.outputs
        assert plain.prompt_logprobs is plain.prompt_logits is plain.prompt_hidden_states is None
        assert choice.logprobs is choice.cumulative_logprob is choice.logits is None
    assert last.prompt_hidden_states.shape == (13, 72)
    assert bits([last]) == bits([one(llm, prompts[2], asking)])


def test_logprobs_are_raw_by_default_and_agree_with_the_logits(llm):
    [choice] = one(llm, "a", sampled(top_p=0.001, logprobs=-1, return_logits=True)).outputs
    assert choice.logits.dtype == torch.float32
    for entries, logits, token_id in zip(
        choice.logprobs, choice.logits, choice.token_ids, strict=True
    ):
        assert next(iter(entries)) == token_id
        values = torch.tensor([entries[i].logprob for i in range(384)])
        torch.testing.assert_close(values, logits.log_softmax(-1), atol=1e-5, rtol=0)
        by_rank = sorted(entries, key=lambda i: entries[i].rank)
        assert by_rank == logits.argsort(descending=True, stable=True).tolist()


def test_each_request_names_its_distribution(llm):
    modes = ["raw_logits", "processed_logits", "processed_logprobs"]
    options = {"temperature": 0.5, "top_k": 1, "logprobs": 2, "return_logits": True}
    outputs = generate(llm, ["a"] * 3, [sampled(1, logprobs_mode=m, **options) for m in modes])
    raw, processed, normalised = (
        [entry.logprob for entry in output.outputs[0].logprobs[0].values()] for output in outputs
    )
    assert raw == outputs[0].outputs[0].logits[0].topk(2).values.tolist()
    assert (processed, normalised) == ([2 * raw[0], -math.inf], [0.0, -math.inf])


def test_named_tokens_are_scored_wherever_logprobs_are(llm):
    named = one(llm, "a b", greedy(2, logprob_token_ids=[9, 8, 9], prompt_logprobs=0))
    full = one(llm, "a b", greedy(2, logprobs=-1, prompt_logprobs=-1))
    ours, theirs = (o.prompt_logprobs[1:] + o.outputs[0].logprobs for o in (named, full))
    for entries, everything in zip(ours, theirs, strict=True):
        assert entries == {i: everything[i] for i in (next(iter(everything)), 9, 8)}


def test_choices_reuse_their_context(llm):
    context = list(range(50, 150))
    results = likelihoods(llm, [(context, [token_id, 7]) for token_id in (3, 4, 5, 6)])
    assert [result.num_cached_tokens for result in results] == [0, 96, 96, 96]
    for result in results:
        whole = one(llm, context + result.token_ids, greedy(0, prompt_logprobs=0))
        assert result.token_logprobs == [entry.logprob for entry in prompt_entries(whole)[-2:]]


def test_text_is_split_at_the_seam_as_the_harness_splits_it(smol):
    def split(context, continuation):
        [result] = likelihoods(smol, [(context, continuation)])
        return tuple(map(smol.tokenizer.decode, (result.context_token_ids, result.token_ids)))

    assert split("It is", " Paris") == split("It is ", "Paris") == ("It is", " Paris")
    assert split("Q:\n", "A") == ("Q:", "\nA")
    assert split("", "Paris") == split("", "<|im_start|>Paris") == ("<|im_start|>", "Paris")
    assert split(smol.tokenizer.encode("It is"), " Paris") == ("It is", " Paris")


def test_a_pair_can_be_arrays_or_tensors(llm):
    pair = torch.tensor([5, 6, 7]), torch.tensor([8, 9])
    forms = [[ids.tolist() for ids in pair], [ids.numpy() for ids in pair], pair]
    lists, arrays, tensors = (result.token_logprobs for result in likelihoods(llm, forms))
    assert lists == arrays == tensors


def test_the_right_answer_is_the_likeliest(smol):
    pairs = [("The capital of France is", f" {city}") for city in ("Paris", "Rome", "Oslo")]
    paris, *others = likelihoods(smol, pairs)
    assert all(paris.logprob > other.logprob + 2 and not other.is_greedy for other in others)


@pytest.mark.parametrize(
    ("pair", "said"),
    [
        (("a", ""), "continuation adds no token"),
        (([5], []), "continuation adds no token"),
        (([5], [384]), "vocabulary"),
        (([5] * 1000, [5] * 25), "1,025 tokens"),
        ("ab", "context, continuation"),
    ],
)
def test_a_bad_pair_is_refused_with_its_index(llm, pair, said):
    with pytest.raises(RequestError, match=f"index 1: .*{said}"):
        likelihoods(llm, [("a", " b"), pair])


@pytest.mark.slow
def test_prompt_logprobs_of_a_long_prompt_take_no_memory_for_its_logits():
    def peak():
        with open(f"/proc/{llm._client.supervisors[0].replica.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    prompt = [1000 + position % 997 for position in range(8000)]
    with start(SMOL, multiprocess=True, num_threads=None, enable_prefix_caching=False) as llm:
        one(llm, prompt, greedy(1))
        before = peak()
        assert len(one(llm, prompt, greedy(1, prompt_logprobs=1)).prompt_logprobs) == 8000
        assert peak() - before < 0.1 * 8000 * 49152 * 4
        with pytest.raises(RequestError, match="max_array_bytes"):
            one(llm, prompt, greedy(1, return_prompt_logits=True))


def test_outputs_that_hold_arrays_compare_by_their_bits(llm):
    arrays = dict(return_logits=True, return_prompt_logits=True, return_hidden_states=True)
    params = greedy(3, seed=1, **arrays)
    first, second = llm.generate(["the sea", "the sea"], params, use_tqdm=False)
    second.request_id = first.request_id
    assert first.outputs == second.outputs and first == second
    second.prompt_logits[0, 0] += 1
    assert first.outputs == second.outputs and first != second
    logits = second.outputs[0].logits
    logits[0, 0] = torch.nextafter(logits[0, 0], torch.tensor(99.0))
    assert first.outputs != second.outputs
    assert first.outputs != [replace(first.outputs[0], hidden_states=None)]
