"""A draft model saves steps and changes no bit."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from samebit import SamplingParams, StructuredOutputsParams
from samebit.kernels.cpu.backend import CpuBackend
from tests.checkpoints import edited
from tests.engines import bits, generate, start

PROMPTS = [{"prompt_token_ids": list(range(5, 5 + length))} for length in (70, 1, 33, 70)]
STYLES = [
    dict(temperature=0),
    dict(temperature=1.0, top_p=0.9, n=2),
    dict(temperature=0.7, repetition_penalty=1.3, prompt_logprobs=1),
    dict(structured_outputs=StructuredOutputsParams(regex="[a-e ]{60}")),
]
PARAMS = [SamplingParams(seed=3, max_tokens=24, logprobs=1, **style) for style in STYLES]
WIDE = dict(hidden_size=96, intermediate_size=128)  # whole blocks of 32, to quantize

pytestmark = pytest.mark.usefixtures("cheap_drafts")


def run(model, prompts=PROMPTS, params=PARAMS, **args):
    with start(model, **args) as llm:
        return bits(generate(llm, prompts, params)), llm.stats()


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_the_model_as_its_own_draft_is_always_right(tiny, temperature):
    params = SamplingParams(seed=1, temperature=temperature, max_tokens=30, ignore_eos=True)
    plain, _ = run(tiny(), PROMPTS[:3], params)
    drafted, stats = run(tiny(), PROMPTS[:3], params, speculative_config={"model": tiny()})
    assert drafted == plain
    assert stats.draft_tokens == stats.draft_tokens_accepted > 60 and stats.steps < 10


@pytest.mark.parametrize(
    "args",
    [
        {},
        dict(max_num_batched_tokens=9),
        dict(num_gpu_blocks_override=28, block_size=4),
        dict(tensor_parallel_size=2),
    ],
    ids=["calm", "chunked", "preempted", "two ranks"],
)
def test_a_quantized_draft_is_often_right_and_changes_no_bit(tiny, args):
    model = tiny("gemma3_text", **WIDE)
    config = {"model": model, "quantization": "q4_0", "num_speculative_tokens": 3}
    drafted, stats = run(model, speculative_config=config, **args)
    assert drafted == run(model)[0]
    assert stats.draft_tokens > stats.draft_tokens_accepted > 10
    assert bool(stats.preemptions) == ("block_size" in args)


def test_a_draft_of_another_family_changes_no_bit_with_two_steps_in_flight(tiny, monkeypatch):
    plain, _ = run(tiny("mistral"))
    monkeypatch.setattr(CpuBackend, "pipeline_depth", 2)
    drafted, stats = run(tiny("mistral"), speculative_config={"model": tiny("gpt2")})
    assert drafted == plain and stats.draft_tokens > 2 * stats.draft_tokens_accepted


def test_a_draft_that_computes_nan_fails_no_request(tiny, tmp_path):
    path = Path(shutil.copytree(tiny(), tmp_path / "draft"), "model.safetensors")
    save_file({name: tensor * float("nan") for name, tensor in load_file(path).items()}, path)
    drafted, stats = run(tiny(), PROMPTS[:3], PARAMS[:3], speculative_config={"model": path.parent})
    assert drafted == run(tiny(), PROMPTS[:3], PARAMS[:3])[0]
    assert stats.draft_tokens > stats.draft_tokens_accepted == 0


def test_a_draft_that_costs_as_much_as_the_model_is_never_run(tiny, monkeypatch):
    monkeypatch.undo()
    assert (
        run(tiny(), PROMPTS[0], PARAMS[0], speculative_config={"model": tiny()})[1].draft_tokens
        == 0
    )


@pytest.mark.parametrize("rows", [352, 416])
def test_a_draft_whose_matrices_have_another_padding_is_mostly_right(tiny, tmp_path, rows):
    path = Path(edited(tiny(), tmp_path / "draft", vocab_size=rows), "model.safetensors")
    tensors = load_file(path)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors[name].repeat(2, 1)[:rows].clone()
    save_file(tensors, path)
    prompts = [{"prompt_token_ids": [5, 383, 7]}, *PROMPTS[1:]]
    drafted, stats = run(tiny(), prompts, speculative_config={"model": path.parent})
    assert drafted == run(tiny(), prompts)[0]
    assert stats.draft_tokens_accepted > 20


def test_a_draft_with_another_vocabulary_is_refused(tiny, tmp_path):
    path = Path(shutil.copytree(tiny(), tmp_path / "draft"), "tokenizer.json")
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ValueError, match=r"another vocabulary: its token \d+ is 'y'"):
        start(tiny(), speculative_config={"model": path.parent})


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lambda tiny: {"model": tiny("bert")}, "a draft model that generates"),
        (lambda tiny: {"model": tiny(), "method": "eagle"}, "eagle"),
        (lambda tiny: {"method": "ngram", "quantization": "q8_0"}, "quantization"),
    ],
)
def test_a_config_that_cannot_work_is_refused_by_name(tiny, config, named):
    with pytest.raises(ValueError, match=named):
        start(tiny(), speculative_config=config(tiny))
