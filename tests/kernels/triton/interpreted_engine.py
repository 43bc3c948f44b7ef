"""The whole engine on the interpreted kernels. `test_interpreter.py` runs this file."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch

from samebit.kernels.triton import backend
from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.interpreter import Interpreter
from samebit.training import exact, kernels
from samebit.workers.device import open_backend
from tests.checkpoints import DECODERS, ENCODERS, TOWERS
from tests.draft_layers import Oracle, watching_guesses
from tests.engines import bits, generate, sampled, start
from tests.images import picture, prompt_with
from tests.released.formats import GGML_TYPES, METHODS, REPACKED_TYPES, save_ggml
from tests.released.test_bits import ADDED
from tests.training import support
from tests.workers.driver import Driver, request, token_ids

IN_CI = ("granite", "qwen3_5_moe_text", "bert", "Q4_K")
FORMATS = (*GGML_TYPES, *METHODS)


def slow_but_for_a_sample(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in IN_CI)) for name in names]


def assert_like_the_emulation(
    model, num_tokens, family="hopper", emulate=True, prompt=None, **args
):
    """Two prompts share their steps, and the second token of each is decoded."""
    prompts = [{"prompt_token_ids": token_ids(n, n, vocab_size=90)} for n in (num_tokens, 2)]
    prompts[0] = prompt or prompts[0]
    args |= dict(skip_tokenizer_init=not prompt)

    def results(llm):
        if "generate" not in llm.model_info.tasks:
            outputs = llm.encode(prompts, pooling_task="token_embed", use_tqdm=False)
            return llm.fingerprint, [output.outputs.data.numpy().tobytes() for output in outputs]
        params = sampled(2, logprobs=1, return_logits=True, return_prompt_logits=True)
        return bits(generate(llm, prompts, params))

    device = partial(Interpreter, {"hopper": 90, "ampere": 80}[family])
    with (
        mock.patch.object(backend, "Interpreter", device),
        start(model, device="interpreter", **args) as llm,
    ):
        interpreted = results(llm)
    with start(model, emulate=family if emulate else None, **args) as llm:
        assert interpreted == results(llm)


@pytest.mark.parametrize("name", slow_but_for_a_sample(DECODERS | ENCODERS))
def test_a_family_gives_the_emulations_fingerprint_and_bits(tiny, name):
    assert_like_the_emulation(tiny(name), 5 if name in IN_CI[1:] else 35, dtype="bfloat16")


@pytest.mark.parametrize("name", slow_but_for_a_sample(FORMATS))
def test_so_does_a_format(tmp_path, name):
    assert_like_the_emulation(ADDED[name][0](tmp_path), 3)


@pytest.mark.slow
def test_so_do_the_repacked_types(tmp_path):
    assert_like_the_emulation(save_ggml(tmp_path, list(REPACKED_TYPES)), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "family"), [("float16", "hopper"), ("float32", "hopper"), ("bfloat16", "ampere")]
)
def test_so_do_the_other_types_and_gpus(tiny, dtype, family):
    assert_like_the_emulation(tiny("llama"), 35, family, dtype=dtype)


@pytest.mark.parametrize(
    "family", ["gpt2", *(pytest.param(f, marks=pytest.mark.slow) for f in ("llama", "qwen3_moe"))]
)
def test_so_does_the_exact_trainer_whose_weights_are_tensors_on_the_device(tiny, family):
    model = support.load(tiny(family, "bfloat16"), torch.bfloat16)
    ids = torch.tensor([token_ids(3)])
    with mock.patch.object(kernels, "open_backend", _open_interpreter):
        interpreted = exact(model)(ids).logits
        interpreted.square().mean().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
    emulating = exact(support.load(tiny(family, "bfloat16"), torch.bfloat16), emulate="hopper")
    assert support.as_bytes(interpreted) == support.as_bytes(emulating(ids).logits)


def _open_interpreter(device, *arguments, **options):
    return open_backend("interpreter", *arguments, **options)


def test_a_quantized_model_with_the_int8_cache_gives_the_cpus_fingerprint_and_bits(tmp_path):
    model = ADDED["Q4_K"][0](tmp_path)
    assert_like_the_emulation(model, 3, emulate=False, kv_cache_dtype="int8")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "gpt2", "gemma2", "gemma4_text", "gpt_oss"])
def test_a_family_gives_the_emulations_bits_with_the_int8_cache(tiny, name):
    assert_like_the_emulation(tiny(name), 35, dtype="bfloat16", kv_cache_dtype="int8")


@pytest.mark.slow
def test_a_draft_layer_gives_the_logits_of_its_definition(tiny, tmp_path, cheap_drafts):
    oracle = Oracle(tiny("qwen3_5_text"))
    model, prompts = oracle.save(tmp_path / "model"), [token_ids(9), token_ids(2)]
    params, config = sampled(8, temperature=2.0, logprobs=1), dict(spec_method="mtp", spec_tokens=2)
    args = dict(config, device="interpreter", speculative_config=None, max_num_seqs=2)
    with watching_guesses() as guesses, start(model, **args) as llm:
        drafted, stats = bits(generate(llm, prompts, params)), llm.stats()
    oracle.assert_agrees(guesses)
    assert stats.draft_tokens > stats.draft_tokens_accepted > 0
    with start(model) as llm:
        assert drafted == bits(generate(llm, prompts, params))


def test_a_worker_lets_go_of_its_pool_before_the_device_hands_memory_back(tiny, monkeypatch):
    make, pools, still_held = TritonBackend.kv_caches, [], []

    def kv_caches(*arguments):
        caches = make(*arguments)
        pools.append(weakref.ref(caches[0]))
        return caches

    monkeypatch.setattr(TritonBackend, "kv_caches", kv_caches)
    with Driver(tiny("llama"), device="interpreter") as driver:
        driver.run([request([5])], num_tokens=1)
        assert pools[-1]() is not None
        driver.worker._backend.device.close = lambda: still_held.append(pools[-1]() is not None)
    assert still_held == [False]


@pytest.mark.parametrize("name", slow_but_for_a_sample(TOWERS))
def test_a_tower_gives_the_bits_of_the_emulation(tiny, name):
    prompt = prompt_with(name, "a", picture(20, 20))
    if name == "idefics3":
        prompt["mm_processor_kwargs"] = {"do_image_splitting": False}
    assert_like_the_emulation(tiny(name, "bfloat16"), 0, prompt=prompt)
