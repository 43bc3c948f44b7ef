"""Every decoder of `checkpoints.py` trains with the engine's bits, or is refused by name."""

import pytest
import torch

from samebit import SamplingParams
from samebit.training import exact
from tests.checkpoints import DECODERS, SMOL
from tests.engines import generate, start
from tests.training.support import (
    SEQUENCES,
    as_bytes,
    assert_near,
    bits_of_folder,
    engine_bits,
    gradients,
    load,
    padded,
    trainer_bits,
)

FOLLOWED = [
    *("llama", "qwen2", "qwen3", "mistral", "ministral3", "gpt2", "phi3", "cohere", "smollm3"),
    *("gemma2", "gemma3_text", "gemma4_text", "granite", "granitemoehybrid", "olmo2", "olmo3"),
    *("mixtral", "granitemoe", "granitemoeshared", "qwen3_moe", "glm4_moe", "gemma4_moe"),
    *("gemma4_unified_text", "qwen2_moe", "olmoe"),
]
every_followed = pytest.mark.parametrize("name", FOLLOWED)


@every_followed
def test_a_padded_batch_and_generate_have_the_engines_logits(tiny, name):
    folder = tiny(name, "bfloat16")
    model = exact(load(folder, torch.bfloat16))
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, return_logits=True)
    with start(folder) as llm:
        assert trainer_bits(model) == engine_bits(llm)
        expected = torch.stack([o.outputs[0].logits for o in generate(llm, SEQUENCES, params)], 1)
    output = model.generate(
        **padded(["left"] * 3),
        max_new_tokens=3,
        eos_token_id=None,
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert as_bytes(torch.stack(output.logits)) == as_bytes(expected)


@every_followed
def test_float32_gradients_are_those_of_transformers(tiny, name):
    model = load(tiny(name), attn_implementation="eager")
    theirs = gradients(model)
    assert_near(gradients(exact(model)), theirs)


@pytest.mark.slow
def test_a_real_models_float32_gradients_are_those_of_transformers():
    model = load(SMOL)
    theirs = gradients(model)
    assert_near(gradients(exact(model)), theirs)


@pytest.mark.parametrize("name", ["llama", "gemma2"])  # one rounds its norms, and one does not
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_float32_weights_follow_an_engine_of_any_dtype(tiny, name, dtype):
    model = exact(load(tiny(name)), dtype=dtype)
    assert trainer_bits(model) == bits_of_folder(tiny(name), dtype=dtype)
    theirs = gradients(load(tiny(name), attn_implementation="eager"))
    assert_near(gradients(model), theirs, tolerance=1e-4 if dtype == "float32" else 0.1)


def test_longrope_takes_the_factors_of_the_engines_length(tiny):
    model = load(tiny("phi3"))
    short = trainer_bits(exact(model))
    with pytest.raises(ValueError, match=r"257 tokens.*at most 256.*max_model_len"):
        model(torch.full((1, 257), 5))
    long = trainer_bits(exact(model, max_model_len=512))
    assert short != long == bits_of_folder(tiny("phi3"), max_model_len=512)


@pytest.mark.parametrize("name", [name for name in DECODERS if name not in FOLLOWED])
def test_other_families_are_refused_by_name(tiny, name):
    with pytest.raises(
        ValueError, match=f"this {DECODERS[name].get('model_type', name)} model needs"
    ):
        exact(load(tiny(name)))
