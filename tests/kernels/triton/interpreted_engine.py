"""The whole engine on the interpreted kernels. `test_interpreter.py` runs this file."""

import weakref

import numpy as np
import pytest
import torch
import transformers

from samebit.kernels.triton.backend import TritonBackend
from scripts.gpu import families
from scripts.gpu.engine import EngineChecks
from tests.engines import start
from tests.workers.driver import Driver, request

TEXTS = ["a short one", "and then another that is longer than that", "x"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return EngineChecks(tmp_path_factory.mktemp("llama"), interpret=True)


def test_a_bfloat16_llama_is_near_transformers(llama):
    llama.logprobs_are_near_those_of_transformers()


def test_a_request_gets_the_same_bits_alone_and_batched(llama):
    llama.a_request_gets_the_same_bits_alone()


@pytest.mark.slow
def test_prefill_gives_the_bits_of_decode(llama):
    llama.prefill_gives_the_bits_of_decode()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("qwen3", "float32"),
        pytest.param("qwen2", "float16", marks=pytest.mark.slow),
        pytest.param("gpt2", "float32", marks=pytest.mark.slow),
    ],
)
def test_other_families_and_types_are_near_transformers(tmp_path, family, dtype):
    EngineChecks(tmp_path, True, dtype, family).logprobs_are_near_those_of_transformers()


@pytest.mark.slow
def test_adapters_are_near_a_merged_model_and_change_no_other_request(llama):
    llama.adapters_are_near_a_merged_model_and_change_no_other_request()


@pytest.mark.slow
def test_a_draft_model_changes_no_bit(llama):
    llama.a_draft_model_changes_no_bit()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text"])
def test_experts_latents_and_recurrences_are_near_transformers_and_the_same_alone(tmp_path, family):
    families.check(tmp_path, family, interpret=True)


def test_a_worker_lets_go_of_its_pool_before_the_device_hands_memory_back(llama, monkeypatch):
    make, pools, still_held = TritonBackend.kv_caches, [], []

    def kv_caches(*arguments):
        caches = make(*arguments)
        pools.append(weakref.ref(caches[0]))
        return caches

    monkeypatch.setattr(TritonBackend, "kv_caches", kv_caches)
    with Driver(llama.model, device="interpreter") as driver:
        driver.run([request([5])], num_tokens=1)
        assert pools[-1]() is not None
        driver.worker._backend.device.close = lambda: still_held.append(pools[-1]() is not None)
    assert still_held == [False]


def test_a_classifier_is_near_transformers_and_the_same_alone(tiny):
    folder = tiny("bert", head="ForSequenceClassification", num_labels=3)
    with start(folder, device="interpreter") as llm:
        together = llm.classify(TEXTS, use_tqdm=False)
        alone = [llm.classify([text], use_tqdm=False)[0] for text in TEXTS]
    oracle = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for batched, single in zip(together, alone, strict=True):
        assert batched.outputs.probs == single.outputs.probs
        with torch.no_grad():
            expected = oracle(torch.tensor([batched.prompt_token_ids])).logits.softmax(1)[0]
        np.testing.assert_allclose(batched.outputs.probs, expected, atol=1e-5)
