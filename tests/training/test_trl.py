"""`exact_trainer`, on what it reads of a GRPOTrainer. scripts/frameworks/trl.py runs TRL itself."""

from types import SimpleNamespace

import pytest
import torch

from samebit.training import exact_trainer
from tests.engines import chosen, generate, sampled, start
from tests.training.support import load


@pytest.fixture(scope="module")
def llm(tiny):
    with start(tiny("llama", "bfloat16"), logprobs_mode="processed_logprobs") as llm:
        yield llm


@pytest.fixture
def trainer(tiny, llm):
    """As TRL does by default, it keeps float32 weights for an engine in bfloat16."""
    return SimpleNamespace(
        model=load(tiny("llama", "bfloat16"), torch.float32),
        ref_model=None,
        temperature=0.7,
        accelerator=SimpleNamespace(device=torch.device("cpu")),
        vllm_generation=SimpleNamespace(
            mode="colocate", llm=llm, temperature=0.7, top_k=0, min_p=None, generation_kwargs={}
        ),
        _get_per_token_logps_and_entropies=None,
    )


def test_padded_rows_get_the_samplers_logprobs_and_their_entropies(trainer, llm):
    params = [sampled(count, temperature=0.7, logprobs=0, return_logits=True) for count in (4, 2)]
    first, second = (each.outputs[0] for each in generate(llm, [[5], [6, 7, 8]], params))
    ids = torch.tensor([[0, 0, 5, *first.token_ids], [6, 7, 8, *second.token_ids, 0, 0]])
    mask = torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0]])
    score = exact_trainer(trainer)._get_per_token_logps_and_entropies
    logprobs, entropies, _ = score(trainer.model, ids, mask, 4, 1, True, sampling_mask=None)
    true = [[each.logprob for each in chosen(c.logprobs, c.token_ids)] for c in (first, second)]
    assert logprobs.tolist() == [true[0], [*true[1], 0, 0]]
    entropy = torch.distributions.Categorical(logits=first.logits / 0.7).entropy()
    torch.testing.assert_close(entropies[0], entropy, atol=1e-5, rtol=0)
    assert logprobs.requires_grad and entropies.requires_grad
    with pytest.raises(ValueError, match="cannot follow TRL's images"):
        score(trainer.model, ids, mask, 4, images=[object()])


@pytest.mark.parametrize(
    ("part", "name", "value", "words"),
    [
        ("vllm_generation", "top_k", 50, "top_k shapes"),
        ("vllm_generation", "generation_kwargs", {"min_tokens": 2}, "min_tokens shapes"),
        ("vllm_generation", "generation_kwargs", {"presence_penalty": -1}, "presence_penalty"),
        ("vllm_generation", "generation_kwargs", {"logprobs_mode": "raw_logprobs"}, "processed"),
        ("vllm_generation", "generation_kwargs", {"temperature": 1}, "another temperature"),
        ("vllm_generation", "llm", object(), "not Samebit"),
        ("model", "peft_config", {}, "would merge the adapter"),
    ],
)
def test_a_setting_that_would_leave_a_difference_is_refused(trainer, part, name, value, words):
    setattr(getattr(trainer, part), name, value)
    with pytest.raises(ValueError, match=words):
        exact_trainer(trainer)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (dict(kv_cache_dtype="int8"), "8-bit cache"),
        (dict(override_generation_config={"suppress_tokens": [5]}), "suppress_tokens shapes"),
    ],
)
def test_an_engine_that_would_leave_a_difference_is_refused(trainer, tiny, args, words):
    with start(tiny("llama", "bfloat16"), logprobs_mode="processed_logprobs", **args) as llm:
        trainer.vllm_generation.llm = llm
        with pytest.raises(ValueError, match=words):
            exact_trainer(trainer)
