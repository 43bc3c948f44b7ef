"""`kv_cache_dtype="int8"`, from the engine's arguments to records and other devices."""

import pytest
import torch

from samebit import save_outputs
from samebit.training import exact
from tests.checkpoints import DECODERS, model_of, with_tensors
from tests.engines import NGRAM, bits, generate, one, sampled, start, verify
from tests.released.formats import save_ggml, save_packed
from tests.released.test_bits import measure
from tests.test_emulation import on_the_definition, result

INT8 = dict(kv_cache_dtype="int8")
# The first is longer than a segment, and the second shares half of it.
TOKENS = [3 + i * i % 317 for i in range(280)]
PROMPTS = [{"prompt_token_ids": ids} for ids in (TOKENS, [*TOKENS[:140], 7], [5, 6, 6] * 9)]
PARAMS = sampled(6, return_logits=True)
# A released version's hashes change only together with NUMERICS_VERSION.
PINNED_Q4_K = {
    "fingerprint": "86a8c734b7d2c545",
    "prompt_logits": "3d2fb2d2f062dd10",
    "logits": "e8c2587ccf97af49",
    "embed": "fd2c67940767a36a",
    "token_embed": "86cfaa4c02bf4fd0",
}
# Biased keys; windows and caps; shared caches; sinks; a hybrid.
_QUICK = ("qwen2", "gemma2", "gemma4_text", "gpt_oss", "qwen3_5_text")


def prompt_logits(model, **args):
    with start(model, **args) as llm:
        return one(llm, PROMPTS[0], sampled(1, return_prompt_logits=True)).prompt_logits


def error(model, **args):
    """Returns the median row's relative distance from the logits of transformers in float32."""
    expected = model_of(model)(torch.tensor([TOKENS])).logits[0]
    return ((prompt_logits(model, **args) - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in _QUICK))
        for name in DECODERS
        if "kv_lora_rank" not in DECODERS[name]
    ],
)
def test_a_family_is_near_transformers_and_equal_to_itself(tiny, family):
    model, int8 = tiny(family), dict(INT8, max_model_len=512)  # Phi-3's default is too short
    assert 1e-4 < error(model, **int8) < 0.05
    with start(model, dtype="bfloat16", enable_prefix_caching=False, **int8) as llm:
        alone = bits([one(llm, prompt, PARAMS) for prompt in PROMPTS])
    for args in (
        dict(max_num_batched_tokens=37, block_size=5, num_threads=3, speculative_config=NGRAM),
        dict(tensor_parallel_size=2, isa="portable"),
    ):
        with start(model, dtype="bfloat16", **args, **int8) as llm:
            assert bits(generate(llm, PROMPTS, PARAMS)) == alone, args


def test_keys_with_qwen2s_large_biases_lose_next_to_nothing(tiny, tmp_path):
    """Its largest biases are in the dimensions that the rotary turns most slowly."""

    def enlarge(tensors):
        for name, tensor in tensors.items():
            if name.endswith("k_proj.bias"):
                tensor.view(2, 64)[:, [29, 31, 62]] = torch.tensor(
                    [[150, -90, 120], [-60, 200, 80.0]]
                )

    shape = dict(hidden_size=256, num_attention_heads=4, rope_parameters=dict(rope_theta=1e6))
    plain = tiny("qwen2", **shape)
    biased = with_tensors(plain, tmp_path / "biased", enlarge)
    assert error(biased, **INT8) < 1.5 * error(plain, **INT8)
    halves = prompt_logits(biased, tensor_parallel_size=2, **INT8)
    assert torch.equal(halves, prompt_logits(biased, **INT8))


def test_the_keys_shift_follows_an_update_of_their_bias(tiny):
    before, after = tiny("gpt2"), tiny("gpt2", seed=1)
    with start(before, **INT8) as updated, start(after, **INT8) as fresh:
        updated.update_weights(after)
        assert bits(generate(updated, PROMPTS, PARAMS)) == bits(generate(fresh, PROMPTS, PARAMS))


def test_a_draft_model_takes_it_too_unless_its_attention_is_latent(tiny, cheap_drafts):
    with start(tiny(), **INT8) as llm:
        expected = bits(generate(llm, PROMPTS, PARAMS))
    with start(tiny(), speculative_config={"model": tiny()}, **INT8) as llm:
        assert bits(generate(llm, PROMPTS, PARAMS)) == expected
        assert llm.stats().draft_tokens_accepted == llm.stats().draft_tokens > 0
    with start(tiny(), speculative_config={"model": tiny("deepseek_v3")}, **INT8) as llm:
        assert bits(generate(llm, PROMPTS, PARAMS)) == expected


def test_it_has_one_fingerprint_under_both_names_and_holds_nearly_twice_the_tokens(tiny):
    found = {}
    for name in ("auto", "int8", "int8_per_token_head"):
        args = dict(dtype="bfloat16", kv_cache_dtype=name, kv_cache_memory_bytes=1 << 22)
        with start(tiny("qwen3", head_dim=64), **args) as llm:
            found[name] = llm.fingerprint, llm.stats().kv_blocks_total
    assert found["int8"] == found["int8_per_token_head"] and found["int8"][0] != found["auto"][0]
    assert (found["auto"][1], found["int8"][1]) == (256, 256 * 128 // 68)


def test_its_records_verify_only_with_it(samebit, tiny, tmp_path):
    with start(tiny(), **INT8) as llm:
        outputs = generate(llm, PROMPTS, PARAMS)
    save_outputs(outputs, path := tmp_path / "records.jsonl")
    assert samebit("verify", tiny(), path, "--kv-cache-dtype", "int8")[0] == 0
    with start(tiny()) as llm:
        verdict = verify(llm, outputs)[0]
    assert verdict.other_fingerprint and "quantization, kv_cache_dtype" in verdict.reason


def test_a_quantized_model_has_one_fingerprint_and_the_same_bits_on_every_device(tmp_path):
    model = save_ggml(tmp_path, "Q4_K")
    for emulate in (None, "hopper", "ampere"):
        assert measure(model, skip_tokenizer_init=True, emulate=emulate, **INT8) == PINNED_Q4_K


@pytest.mark.parametrize(
    ("method", "args", "arithmetic"),
    [
        (None, dict(quantization="q8_0", **INT8), "cpu"),
        (None, dict(quantization="q8_0"), "hopper"),
        (None, dict(quantization="q8_0", enable_lora=True, **INT8), "hopper"),
        (None, INT8, "hopper"),
        ("awq", INT8, "hopper"),  # its output matrix is not quantized
    ],
)
def test_any_product_of_floats_gives_a_gpu_its_own_arithmetic(tmp_path, method, args, arithmetic):
    model = save_packed(tmp_path, method)
    with start(model, skip_tokenizer_init=True, emulate="hopper", dtype="float16", **args) as llm:
        assert one(llm, PROMPTS[2], PARAMS).arithmetic == arithmetic


def test_a_whole_model_gives_the_definitions_bits(tiny, monkeypatch):
    args = dict(dtype="bfloat16", emulate="hopper", num_gpu_blocks_override=8, max_model_len=64)
    emulated = result(tiny("gpt2"), **args, **INT8)
    on_the_definition(monkeypatch)
    assert emulated == result(tiny("gpt2"), **args, **INT8)


def test_an_encoder_has_no_cache_and_keeps_its_fingerprint(tiny):
    assert result(tiny("bert"), **INT8) == result(tiny("bert"))


def test_latent_attention_and_the_exact_trainer_refuse_it(tiny):
    with pytest.raises(ValueError, match=r"kv_cache_dtype.*DeepseekV3.*latent attention"):
        start(tiny("deepseek_v3"), **INT8)
    with pytest.raises(TypeError, match="kv_cache_dtype"):
        exact(model_of(tiny()), **INT8)
