"""A bad request is refused by name before any work starts, and a late failure stays its own."""

import argparse
import math
import sys

import pytest
import torch

from samebit import (
    LLM,
    EngineArgs,
    Limits,
    PoolingParams,
    RequestError,
    RequestFailedError,
    SamplingParams,
    StructuredOutputsParams,
)
from samebit.frontend.results.detokenizer import Detokenizer
from tests.engines import bits, generate, greedy, is_idle, one, sampled, start

FLOATS = ["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"]


@pytest.mark.parametrize(
    "prompt",
    ["", [], [49152], [-1], [2**70], [1.5], [True], None, 3.5, b"a", "\ud800", {}, {"text": "a"}],
)
def test_a_bad_prompt_is_refused(smol, prompt):
    with pytest.raises(RequestError, match="prompt") as refusal:
        generate(smol, ["fine", prompt], greedy())
    assert (refusal.value.field, refusal.value.index) == ("prompt", 1)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *((name, bad) for name in FLOATS for bad in (math.nan, math.inf, -3, "1", 10**400)),
        ("repetition_penalty", math.nan),
        ("repetition_penalty", 0),
        ("top_p", 0),
        ("top_k", -2),
        ("top_k", 1.5),
        ("n", 0),
        ("n", True),
        ("n", 1025),
        ("seed", 2**64),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("logit_bias", {49152: 1}),
        ("logit_bias", {-1: 1}),
        ("logit_bias", {1: math.nan}),
        ("logit_bias", [1]),
        ("stop_token_ids", [49152]),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [49152]),
        ("logprob_token_ids", [49152]),
        ("logprobs", 49153),
        ("prompt_logprobs", 49153),
        ("logprobs_mode", "raw"),
        ("stop", [""]),
        ("stop", [1]),
        ("stop", ["a"] * 257),
        ("stop", "a" * 1025),
        ("ignore_eos", "no"),
        ("output_kind", 1),
        ("structured_outputs", {"regex": "a"}),
        ("structured_outputs", StructuredOutputsParams(regex="(")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_parameter_is_refused_by_name_even_if_it_was_set_later(smol, field, value):
    params = SamplingParams()
    setattr(params, field, value)
    with pytest.raises(RequestError, match=field) as refusal:
        generate(smol, "fine", params)
    assert refusal.value.field == field


def test_one_bad_request_in_a_list_is_named_and_nothing_starts(llm):
    before = llm.stats()
    with pytest.raises(ValueError, match=r"index 2: prompt has 1,500 tokens .* is 1,024"):
        generate(llm, ["a", "b", [5] * 1500], greedy())
    with pytest.raises(ValueError, match="sampling_params has 1 entries for 2 prompts"):
        generate(llm, ["a", "b"], [greedy()])
    with pytest.raises(ValueError, match="no room for output"):
        generate(llm, [5] * 1024, greedy())
    with pytest.raises(ValueError, match="min_tokens"):
        generate(llm, "a", greedy(min_tokens=1, allowed_token_ids=[5], stop_token_ids=[5]))
    assert llm.stats() == before


def test_an_unknown_option_is_named(llm, tiny):
    for name, call in {
        "best_of": lambda: SamplingParams(best_of=2),
        "normalize": lambda: PoolingParams(normalize=True),
        "quantization": lambda: LLM(tiny(), quantization="awq"),
        "lora_request": lambda: llm.generate("a", lora_request=1),
        "multi_modal_data": lambda: llm.generate({"prompt": "a", "multi_modal_data": {"a": 1}}),
        "padding": lambda: llm.generate("a", tokenization_kwargs={"padding": True}),
        "eagle": lambda: LLM(tiny(), speculative_config={"method": "eagle"}),
        "draft_model": lambda: LLM(tiny(), speculative_config={"draft_model": "x"}),
    }.items():
        with pytest.raises((TypeError, ValueError), match=name):
            call()


def test_a_request_larger_than_the_pool_is_refused_and_one_that_just_fits_runs(tiny):
    with start(tiny(), num_gpu_blocks_override=4, block_size=16) as llm:
        with pytest.raises(RequestError, match="65 tokens but the KV cache holds 64"):
            one(llm, [5] * 65, greedy(1))
        with pytest.raises(RequestError, match="lower max_tokens to 5 "):
            one(llm, [5] * 60, greedy(6))
        for max_tokens in (5, None):
            assert len(one(llm, [5] * 60, greedy(max_tokens)).outputs[0].token_ids) == 5


def test_twenty_logprobs_are_the_most_by_default(smol):
    [output] = generate(smol, "a", greedy(1, logprobs=20))
    assert len(output.outputs[0].logprobs[0]) == 20
    for count in (21, -1):
        with pytest.raises(ValueError, match="max_logprobs is 20"):
            generate(smol, "a", greedy(1, logprobs=count))


@pytest.mark.parametrize("best", [0, 20])
def test_logprobs_count_for_about_the_memory_that_they_take(tiny, best):
    with start(tiny()) as llm:
        positions = one(llm, "a", greedy(9, logprobs=best)).outputs[0].logprobs
    entries = [entry for position in positions for entry in position.values()]
    taken = sum(map(sys.getsizeof, [*positions, *entries, *(e.logprob for e in entries)]))
    limits = Limits(max_array_bytes=int(0.8 * taken))
    with start(tiny(), limits=limits) as llm, pytest.raises(RequestError, match="max_array_bytes"):
        one(llm, "a", greedy(9, logprobs=best))


def test_limits_can_be_set(tiny):
    limits = Limits(max_prompt_chars=50, max_n=2, max_array_bytes=10 * 384 * 4)
    with start(tiny(), limits=limits, max_logprobs=3) as llm:
        assert one(llm, "a" * 50, greedy(5, n=2, return_logits=True)).outputs[1].logits.shape == (
            5,
            384,
        )
        for prompt, params, said in [
            ("a" * 51, greedy(), "51 characters but max_prompt_chars is 50"),
            ("a", greedy(n=3), "n is 3 but max_n is 2"),
            ("a", greedy(6, n=2, return_logits=True), "return_logits.*max_array_bytes"),
            (
                [5] * 11,
                greedy(0, return_prompt_logits=True),
                "return_prompt_logits.*max_array_bytes",
            ),
            ("a", greedy(100, logprobs=3), "logprobs.*max_array_bytes"),
            ("a", greedy(logprobs=4), "max_logprobs is 3"),
        ]:
            with pytest.raises(RequestError, match=said):
                one(llm, prompt, params)


def test_a_failure_in_the_detokenizer_fails_that_request_alone(llm, monkeypatch):
    params = [
        sampled(allowed_token_ids=[5, 6]),
        greedy(900, logit_bias={7: 100}),
        sampled(allowed_token_ids=[8, 9]),
    ]
    expected = generate(llm, ["a", "c"], params[::2])
    push = Detokenizer.push
    monkeypatch.setattr(Detokenizer, "push", lambda self, i: push(self, i) if i != 7 else 1 / 0)
    with pytest.raises(RequestFailedError, match="index 1 failed: ZeroDivisionError") as failure:
        generate(llm, ["a", "b", "c"], params)
    first, failed, last = failure.value.outputs
    assert (bits([first, last]), failed) == (bits(expected), None)
    assert is_idle(llm.stats())


def test_nan_fails_its_request_with_a_message(tiny):
    with start(tiny()) as llm:
        embeddings = torch.ones(384, 72)
        embeddings[9] = math.nan
        llm.update_weights({"model.embed_tokens.weight": embeddings})
        with pytest.raises(RequestFailedError, match="NaN") as failure:
            generate(llm, [[5, 9], [5, 6]], greedy(1, logprobs=0))
        assert [output is None for output in failure.value.outputs] == [True, False]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"),
        ("tensor_parallel_size", 0),
        ("max_num_seqs", -1),
        ("block_size", "16"),
        ("gpu_memory_utilization", 1.5),
        ("distributed_executor_backend", "mpi"),
        ("enable_prefix_caching", "false"),
        ("generation_config", "nowhere"),
        ("task", "classify"),
    ],
)
def test_a_bad_engine_argument_is_refused_by_name(tiny, name, value):
    with pytest.raises(ValueError, match=name):
        start(tiny(), **{name: value})


@pytest.mark.parametrize("name", ["ENGINE_MULTIPROCESSING", "SAMEBIT_CPU_ISA"])
def test_a_bad_environment_variable_is_refused_by_name(tiny, monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(ValueError, match=name):
        LLM(tiny())


def test_flags_give_the_same_arguments_as_keywords():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    EngineArgs.add_cli_args(parser)
    flags = ["m", "-tp", "2", "--no-enable-prefix-caching", "--max-n", "4", "--dtype", "half"]
    flags += ["-sc", '{"method": "ngram"}', "--spec-tokens", "3"]
    assert EngineArgs.from_cli_args(parser.parse_args(["m"])) == EngineArgs("m")
    assert EngineArgs.from_cli_args(parser.parse_args(flags)) == EngineArgs(
        "m",
        tensor_parallel_size=2,
        enable_prefix_caching=False,
        limits=Limits(max_n=4),
        dtype="half",
        speculative_config={"method": "ngram", "num_speculative_tokens": 3},
    )
