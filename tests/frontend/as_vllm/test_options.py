"""vLLM's options: one that asks for nothing passes, and no other is dropped."""

import argparse
import copy
import inspect
import pickle
from dataclasses import fields

import pytest
import torch

from samebit import (
    LLM,
    EngineArgs,
    Limits,
    PoolerConfig,
    PoolingParams,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from samebit.frontend.api import vllm_options
from samebit.frontend.cli import main
from samebit.frontend.protocols.bodies import parse_request
from samebit.frontend.protocols.completions import CompletionRequest
from samebit.frontend.protocols.errors import ApiError
from tests.engines import bits, generate, one, sampled, start

IDLE = dict(
    quantization=None,
    enable_lora=False,
    max_cpu_loras=2,
    tokenizer_mode="auto",
    swap_space=4,
    pipeline_parallel_size=1,
    kv_cache_dtype="auto",
    enable_chunked_prefill=True,
    compilation_config={"level": 3},
    model_impl="auto",
    mm_processor_cache_gb=0,
    gpu_memory_utilization=None,
    cpu_offload_gb=0,
    enable_sleep_mode=True,
)


def engine_parser():
    return EngineArgs.add_cli_args(argparse.ArgumentParser())


def test_options_that_ask_for_nothing_change_nothing(llm):
    assert EngineArgs("m", **IDLE) == EngineArgs("m")
    flags = "--model m --tokenizer-mode auto --swap-space 4 -pp 1 --no-enable-chunked-prefill -O 3"
    assert EngineArgs.from_cli_args(engine_parser().parse_args(flags.split())) == EngineArgs("m")
    idle = sampled(bad_words=[], best_of=1, logits_processors=[], extra_args=None)
    given = generate(
        llm, {"prompt": "a", "multi_modal_data": None}, idle, priority=[0], lora_request=None
    )
    assert bits(given) == bits(generate(llm, "a", sampled()))


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("pipeline_parallel_size", 2, "tensor_parallel_size"),
        ("kv_cache_dtype", "fp8", "use 'int8'"),
        ("profiler_config", "torch", "an outside profiler"),
        ("logging_config", "mine.json", "the logger 'samebit'"),
        ("tokenizer_mode", "mistral", "set it to 'auto'"),
    ],
)
def test_python_and_every_command_refuse_an_option_in_the_same_words(name, value, advice, capsys):
    with pytest.raises(ValueError, match=f"{name} is not supported.*{advice}") as refusal:
        LLM("m", **{name: value})
    for command in (["serve", "m"], ["generate", "m", "hi"], ["chat", "m"]):
        assert main([*command, f"--{name}={value}"]) == 2
        assert capsys.readouterr().err == f"samebit: error: {refusal.value}\n"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(best_of=3), "best_of is not supported here: there is no beam search"),
        (dict(guided_json={"type": "object"}), "use structured_outputs"),
        (dict(temprature=0), "temprature is not a known option; did you mean temperature"),
    ],
)
def test_python_and_the_server_refuse_a_parameter_in_the_same_words(options, words):
    with pytest.raises(RequestError, match=words) as in_python:
        SamplingParams(**options)
    with pytest.raises(ApiError) as over_http:
        parse_request({"prompt": "a", **options}, CompletionRequest)
    assert str(over_http.value) == str(in_python.value)


def test_a_typo_is_a_type_error_too_and_a_missing_method_says_what_to_use(llm, capsys):
    with pytest.raises(TypeError, match="did you mean max_model_len"):
        LLM("m", max_modle_len=8)
    with pytest.raises(SystemExit):
        main(["serve", "m", "--max-modle-len=8"])
    assert "did you mean --max-model-len" in capsys.readouterr().err
    with pytest.raises(RequestError, match="order of arrival"):
        llm.generate(["a", "b"], priority=[0, 5])
    with pytest.raises(AttributeError, match="which vLLM has: there is no beam search"):
        llm.beam_search(["a"])


@pytest.mark.parametrize(
    ("own", "table"),
    [
        (EngineArgs, vllm_options.ENGINE_KEYWORDS),
        (SamplingParams, vllm_options.SAMPLING),
        (PoolingParams, vllm_options.POOLING),
        (StructuredOutputsParams, vllm_options.STRUCTURED_OUTPUTS),
    ],
)
def test_no_option_of_ours_is_listed_as_lacking(own, table):
    assert not {field.name for field in fields(own)} & set(table)


def test_an_engine_takes_all_that_its_own_parser_gives(tiny, llm, monkeypatch):
    monkeypatch.setenv("ENGINE_MULTIPROCESSING", "0")
    flags = ["--model", tiny(), "--max-n", "3", "--num-threads", "1", "--swap-space", "2"]
    with LLM(**vars(engine_parser().parse_args([*flags, "--max-model-len", "0.5K"]))) as engine:
        assert (engine.args.limits, engine.model_config.max_model_len) == (Limits(max_n=3), 512)
        assert engine.fingerprint == llm.fingerprint


def test_a_program_may_have_its_own_model_flag_before_or_after():
    before, after = argparse.ArgumentParser(), engine_parser()
    for parser in (before, after):
        parser.add_argument("--model", default="own")
    EngineArgs.add_cli_args(before)
    defaulted = engine_parser()
    defaulted.set_defaults(model="own")
    for parser in (before, after, defaulted):
        assert EngineArgs.from_cli_args(parser.parse_args([])) == EngineArgs("own")
        assert EngineArgs(**vars(parser.parse_args(["--model", "m"]))) == EngineArgs("m")
        assert "--max-model-len" in parser.format_help()


@pytest.mark.parametrize(("text", "count"), [("4k", 4000), ("4K", 4096), ("auto", None)])
def test_a_length_may_have_a_unit(text, count):
    assert engine_parser().parse_args(["--max-model-len", text]).max_model_len == count


def test_parameters_may_be_changed_after_they_are_built(llm):
    params = SamplingParams()
    params.seed, params.max_tokens, params.stop, params.best_of = 1, 5, "never said", 1
    expected = SamplingParams(seed=1, max_tokens=5, stop=["never said"])
    for each in (params, copy.deepcopy(params), pickle.loads(pickle.dumps(params))):
        assert bits([one(llm, "a", each)]) == bits([one(llm, "a", expected)])
    for name, value in (("temperature", -1), ("best_of", 2), ("guided_decoding", {"json": {}})):
        changed = copy.copy(params)
        setattr(changed, name, value)
        with pytest.raises(RequestError, match=name):
            one(llm, "a", changed)
        with pytest.raises(RequestError, match=name):
            llm.loglikelihood([("a", "b")], sampling_params=changed)


@pytest.mark.parametrize(
    "known", [SamplingParams.__annotations__, inspect.signature(SamplingParams).parameters]
)
def test_a_framework_can_filter_its_arguments_by_the_parameters_names(known):
    offered = dict(n=2, top_k=-1, stop=None, best_of=None, use_beam_search=False, callbacks=[print])
    kept = {name: value for name, value in offered.items() if name in known}
    assert list(kept) == ["n", "top_k", "stop"]
    assert SamplingParams(**kept).n == 2


def test_override_generation_config_sets_the_defaults(tiny):
    with start(tiny(), override_generation_config=dict(top_k=7, max_new_tokens=3)) as engine:
        assert engine.get_default_sampling_params() == SamplingParams(top_k=7, max_tokens=3)
    with pytest.raises(ValueError, match=r"override_generation_config.*num_beams"):
        start(tiny(), override_generation_config={"num_beams": 4})


def test_a_hub_token_stays_out_of_a_repr():
    assert "hf_secret" not in repr(EngineArgs("m", hf_token="hf_secret"))


def test_pooler_config_chooses_the_pooling_and_joins_the_fingerprint(tiny, llm):
    states = one(llm, "a cat", sampled(0, return_hidden_states=True)).prompt_hidden_states
    fingerprints = {llm.fingerprint}
    for options, expected in (
        (
            dict(pooler_config=PoolerConfig(pooling_type="MEAN", use_activation=False)),
            states.mean(0),
        ),
        (dict(override_pooler_config={"pooling_type": "CLS"}), states[0] / states[0].norm()),
        (dict(pooler_config={"use_activation": False}), states[-1]),
    ):
        with start(tiny(), **options) as engine:
            [result] = engine.embed("a cat", use_tqdm=False)
            fingerprints.add(engine.fingerprint)
        torch.testing.assert_close(result.outputs.data, expected, atol=1e-5, rtol=0)
    assert len(fingerprints) == 4
