"""`exact` with PEFT's adapters."""

import peft
import pytest
import torch

from samebit import LoRARequest, SamplingParams
from samebit.training import exact, token_logprobs
from tests.engines import start
from tests.training.support import (
    assert_near,
    bits_of_folder,
    engine_bits,
    gradients,
    load,
    trainer_bits,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted(model, **options):
    torch.manual_seed(0)
    settings = dict(r=5, lora_alpha=7, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings | options))


# Separate matrices, joined ones, and joined ones that are stored transposed.
every_layout = pytest.mark.parametrize("name", ["qwen2", "phi3", "gpt2"])


@every_layout
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_an_adapter_has_the_bits_that_the_engine_gives_it(tiny, tmp_path, name, dtype):
    folder = tiny(name, dtype)
    model = adapted(load(folder, dtype), use_rslora=True, rank_pattern={"mlp.*": 16}).eval()
    model.save_pretrained(tmp_path)
    adapter, params = LoRARequest("trained", 1, tmp_path), SamplingParams(temperature=0.7)
    with start(folder, enable_lora=True) as llm:
        expected = engine_bits(llm, lora_request=adapter)
        assert trainer_bits(exact(model)) == expected != engine_bits(llm)
        [score] = llm.loglikelihood([([5], [6, 7])], sampling_params=params, lora_request=adapter)
    logits = model(torch.tensor([[5, 6]])).logits[0]
    assert token_logprobs(logits, torch.tensor([6, 7]), 0.7).tolist() == score.token_logprobs


@every_layout
def test_an_adapters_gradients_are_those_of_peft(tiny, name):
    model = adapted(load(tiny(name)), use_rslora=True).eval()
    theirs = gradients(model)
    assert all("lora_" in name for name in theirs)
    assert_near(gradients(exact(model)), theirs)


def test_adapters_may_be_added_switched_and_disabled_afterwards(tiny):
    model = adapted(exact(load(tiny())))
    first = trainer_bits(model)
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert trainer_bits(model) == first
    model.set_adapter("other")
    second = trainer_bits(model)
    with model.disable_adapter():
        base = trainer_bits(model)
    assert base == bits_of_folder(tiny()) and len({first, second, base}) == 3
    model.base_model.set_adapter(["default", "other"])
    with pytest.raises(ValueError, match="a request takes only one"):
        trainer_bits(model)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
def test_checkpointing_reaches_adapters_above_frozen_weights(tiny):
    model = exact(adapted(load(tiny()))).train()
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.testing.assert_close(gradients(model), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(use_dora=True), "Dora"),
        (dict(lora_bias=True, init_lora_weights=True), "lora_bias"),
        (dict(lora_dropout=0.1), "lora_dropout drops values"),
        (dict(target_modules=["lm_head"]), "lm_head is a peft"),
        (dict(target_modules=["embed_tokens"]), "embed_tokens is a peft"),
        (dict(modules_to_save=["lm_head"]), "modules_to_save"),
        (dict(trainable_token_indices=[5]), "trainable_tokens"),
    ],
)
def test_a_feature_that_the_engine_lacks_is_refused_by_name(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        trainer_bits(exact(adapted(load(tiny()), **options)).train())


def test_other_methods_are_refused_by_name(tiny):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="PrefixTuningConfig"):
        exact(peft.get_peft_model(load(tiny()), config))
