import pytest

from samebit import SamplingParams
from tests.checkpoints import EOS, SMOL
from tests.engines import NGRAM, bits, generate, start

PROMPTS = ["a b a b a b a b a b a b a", "ab" * 12]


def styles(llm):
    """A random model repeats itself only if it has few tokens to choose from."""
    a, b, c = llm.tokenizer.convert_tokens_to_ids(["a", "b", "c"])
    narrow = dict(allowed_token_ids=[a, b, c, EOS], logit_bias={a: 6, EOS: -9}, max_tokens=80)
    narrow |= dict(seed=11, logprobs=2)
    return {
        "greedy": SamplingParams(**narrow, temperature=0),
        "sampled": SamplingParams(**narrow, temperature=2, top_p=0.99, n=2),
        "penalties": SamplingParams(
            **narrow, frequency_penalty=0.1, presence_penalty=1, repetition_penalty=1.1
        ),
        "processed": SamplingParams(
            **narrow, frequency_penalty=0.1, top_k=2, logprobs_mode="processed_logprobs"
        ),
        "stop string": SamplingParams(**narrow, temperature=0, stop="a" * 23),
        "stop token": SamplingParams(
            **narrow, frequency_penalty=0.3, stop_token_ids=[b, c], min_tokens=25
        ),
        "arrays": SamplingParams(
            **narrow, prompt_logprobs=1, return_logits=True, return_hidden_states=True
        ),
    }


@pytest.fixture(scope="module")
def plain(llm):
    results = {name: (p, generate(llm, PROMPTS, p)) for name, p in styles(llm).items()}
    for name in ("stop string", "stop token"):
        assert any(output.outputs[0].stop_reason for output in results[name][1])
    assert llm.stats().draft_tokens == 0
    return results


def test_each_kind_of_request_accepts_drafts_and_keeps_its_bits(tiny, plain):
    with start(tiny(), speculative_config=NGRAM) as llm:
        for name, (params, outputs) in plain.items():
            accepted = llm.stats().draft_tokens_accepted
            got = [generate(llm, prompt, params)[0] for prompt in PROMPTS]
            assert bits(got) == bits(outputs), name
            assert llm.stats().draft_tokens_accepted > accepted, name
        stats = llm.stats()
    assert stats.draft_tokens > stats.draft_tokens_accepted
    assert stats.kv_blocks_free == stats.kv_blocks_total


@pytest.mark.parametrize(
    "args",
    [
        dict(num_gpu_blocks_override=40, block_size=4, max_num_batched_tokens=24),
        dict(tensor_parallel_size=2),
        dict(multiprocess=True),
    ],
    ids=str,
)
def test_a_mixed_batch_keeps_its_bits(tiny, plain, args):
    params = [style for style, _ in plain.values() for _ in PROMPTS]
    config = NGRAM | {"num_speculative_tokens": 5, "prompt_lookup_min": 1}
    with start(tiny(), speculative_config=config, **args) as llm:
        got = generate(llm, PROMPTS * len(plain), params)
        stats = llm.stats()
    assert bits(got) == bits(output for _, outputs in plain.values() for output in outputs)
    assert stats.draft_tokens_accepted
    assert bool(stats.preemptions) == ("num_gpu_blocks_override" in args)


@pytest.mark.parametrize(("config", "does_draft"), [(None, True), (False, False)])
def test_drafts_are_the_default_and_false_turns_them_off(tiny, config, does_draft):
    params = SamplingParams(allowed_token_ids=[9], max_tokens=20)
    with start(tiny(), speculative_config=config) as llm:
        generate(llm, {"prompt_token_ids": [9] * 7}, params)
        assert bool(llm.stats().draft_tokens_accepted) == does_draft


def test_drafts_stop_at_the_end_of_the_context(tiny):
    params = SamplingParams(temperature=0, allowed_token_ids=[9], max_tokens=None, seed=0)
    with start(tiny(), speculative_config=NGRAM, max_model_len=50) as llm:
        [output] = generate(llm, {"prompt_token_ids": [9] * 7}, params)
        assert llm.stats().draft_tokens_accepted
    assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([9] * 43, "length")


@pytest.mark.slow
def test_a_real_model_copies_code_in_fewer_steps_with_the_same_bits():
    code = "".join(f"def get_{name}(row):\n    return row['{name}']\n\n" for name in "abcd")
    prompt = f"{code}# The same functions again:\n\ndef get_a("
    params = [SamplingParams(temperature=t, seed=1, max_tokens=60, logprobs=1) for t in (0, 0.6)]
    runs = []
    for config in (False, NGRAM):
        with start(SMOL, speculative_config=config) as llm:
            runs.append((bits(generate(llm, [prompt] * 2, params)), llm.stats().steps))
    assert runs[0][0] == runs[1][0]
    assert runs[1][1] < runs[0][1]
