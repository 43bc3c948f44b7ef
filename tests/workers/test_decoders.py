"""Decoders against transformers in float32."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import asdict
from safetensors.torch import save_file
from transformers import AutoTokenizer

from samebit.workers.models import describe, open_checkpoint
from samebit.workers.models.digest import canonical_form
from samebit.workers.models.granite import Granite
from samebit.workers.protocol import Outputs
from tests.checkpoints import (
    DISTILGPT2,
    GRANITE,
    OLMO,
    SMOL,
    SMOLLM3,
    edited,
    model_of,
    tensors_of,
)
from tests.workers.driver import EVERYTHING, Driver, hub_folder, request, token_ids

LLAMA3 = dict(
    rope_type="llama3",
    rope_theta=500000.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=256)
LINEAR = dict(rope_type="linear", rope_theta=1e4, factor=3.0)
SLIDING = dict(use_sliding_window=True, sliding_window=20, max_window_layers=1)
VARIANTS = {
    "llama": ("llama", {}),
    "gpt2": ("gpt2", {}),
    "llama, tied": ("llama", dict(tie_word_embeddings=True)),
    "llama, in shards": ("llama", dict(max_shard_size="100KB")),
    "llama, biases": ("llama", dict(attention_bias=True, mlp_bias=True)),
    "llama, gelu and wide heads": ("llama", dict(hidden_act="gelu_pytorch_tanh", head_dim=20)),
    "llama, llama3 scaling": ("llama", dict(rope_parameters=LLAMA3)),
    "llama, linear scaling": ("llama", dict(rope_parameters=LINEAR)),
    "qwen2, yarn": ("qwen2", dict(rope_parameters=YARN)),
    "qwen2, one sliding layer": ("qwen2", SLIDING),
    "qwen3, biases": ("qwen3", dict(attention_bias=True)),
    "mistral, no window": ("mistral", dict(sliding_window=None)),
    "gemma2, untied and uncapped": (
        "gemma2",
        dict(tie_word_embeddings=False, final_logit_softcapping=None, attn_logit_softcapping=None),
    ),
    "gemma4, nothing shared": (
        "gemma4_text",
        dict(num_kv_shared_layers=0, attention_k_eq_v=False, hidden_size_per_layer_input=0),
    ),
    "gemma4, heads of 512": ("gemma4_text", dict(global_head_dim=512, attention_bias=True)),
    "granite 4, no positions": ("granitemoehybrid", dict(position_embedding_type="nope")),
    "granite 4, Mamba in groups and no experts": (
        "granite_mamba",
        dict(mamba_n_groups=2, mamba_conv_bias=False, mamba_proj_bias=False, num_local_experts=0),
    ),
    "nemotron, one group and no latent": (
        "nemotron_h",
        dict(n_groups=1, moe_latent_size=None, use_bias=True, mlp_hidden_act="gelu"),
    ),
    "lfm3, no gates or sandwiches": (
        "lfm3",
        dict(use_attention_gate=False, use_sandwich_norm=False),
    ),
    "lfm3, no window and no rotary for one": (
        "lfm3",
        dict(
            layer_types=["conv", "full_attention", "conv"], rope_parameters={"full_attention": YARN}
        ),
    ),
    "lfm3, LFM2's keys": ("lfm3", dict(block_auto_adjust_ff_dim=True, block_ff_dim=50)),
    "lfm2 with experts, LFM2's keys": ("lfm2_moe", dict(block_auto_adjust_ff_dim=True)),
    "lfm2 with experts, unbiased": ("lfm2_moe", dict(use_expert_bias=False, norm_topk_prob=False)),
    "deepseek, plain queries and no shared expert": (
        "deepseek_v3",
        dict(q_lora_rank=None, n_shared_experts=0, rope_interleave=False, rope_parameters=None),
    ),
    "glm, whole heads turn": ("glm4_moe", dict(use_qk_norm=False, partial_rotary_factor=1.0)),
    "gpt-oss, its own scaling": ("gpt_oss", dict(rope_parameters=None, attention_bias=False)),
    "gpt2, scaled by layer": ("gpt2", dict(scale_attn_by_inverse_layer_idx=True, n_inner=100)),
    "gpt2, unscaled": ("gpt2", dict(scale_attn_weights=False, tie_word_embeddings=False)),
}
TEXT = (
    "A tide is the slow rise and fall of the sea, caused by the pull of the Moon and the Sun. Most "
    "coasts see two high tides a day, about twelve and a half hours apart. Sailors once kept "
    "tables of them by hand; now a program can do it: for hour in range(24): print(height(hour)). "
    "In 1872, Lord Kelvin built a machine of wheels and pulleys that summed ten such waves. "
    "Why does the Mediterranean have almost none? Because its mouth at Gibraltar is narrow, and "
    "little water can pass in six hours. Bread, on the other hand, rises because yeast eats sugar. "
)


def oracle(folder, ids, dtype=torch.float32):
    """Logits and final states, with a row for each token."""
    output = model_of(folder, dtype=dtype)(torch.tensor([ids]), output_hidden_states=True)
    return output.logits[0].float(), output.hidden_states[-1][0].float()


def next_logprobs(logits, ids):
    return logits.log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]].numpy()


def assert_agrees(folder, prompt, oracle_folder=None, states_rtol=0, **config):
    with Driver(folder, **config) as driver:
        (answer,) = driver.run([request(prompt, EVERYTHING)], num_tokens=4, chunk=40)
    ids = prompt + answer.tokens
    logits, states = oracle(oracle_folder or folder, ids)
    n = len(prompt)
    assert answer.tokens == logits[n - 1 : -1].argmax(-1).tolist()
    scores = answer.scores("prompt_logprobs") + answer.scores()
    assert [score.ids[0] for score in scores] == ids[1:]
    logprobs = [score.values[0] for score in scores]
    for ours, theirs in [
        (logprobs, next_logprobs(logits, ids)),
        ([score.values[1:] for score in scores], logits[:-1].log_softmax(-1).topk(2).values),
        (answer.array("prompt_logits"), logits[:n]),
        (answer.array("logits"), logits[n - 1 : -1]),
    ]:
        np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)
    for name, theirs in [
        ("prompt_hidden_states", states[:n]),
        ("hidden_states", states[n - 1 : -1]),
    ]:
        np.testing.assert_allclose(answer.array(name), theirs, atol=1e-3, rtol=states_rtol)
    print(f"largest logprob error: {np.abs(logprobs - next_logprobs(logits, ids)).max():.1e}")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_float32_checkpoint_agrees_with_transformers(tiny, variant):
    family, options = VARIANTS[variant]
    assert_agrees(tiny(family, **options), token_ids(70))


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.03), ("float16", 0.004)])
def test_a_16_bit_checkpoint_runs_in_its_own_type(tiny, dtype, tolerance):
    folder, prompt = tiny("llama", dtype), token_ids(70)
    with Driver(folder) as driver:
        assert driver.info.model.dtype == dtype
        (answer,) = driver.run([request(prompt, Outputs(prompt_logits=True))])
    error = np.abs(answer.array("prompt_logits") - oracle(folder, prompt)[0].numpy())
    assert 0 < error.mean() < tolerance


@pytest.mark.parametrize(
    ("family", "options", "old"),
    [
        (
            "granite_mamba",
            dict(layer_types=["attention", "mamba"]),
            dict(layers_block_type=["attention", "mamba"]),
        ),
        (
            "llama",
            dict(rope_parameters=LLAMA3),
            dict(rope_theta=500000, rope_scaling=LLAMA3 | {"rope_theta": None}),
        ),
        ("llama", dict(rope_parameters=LINEAR), dict(rope_scaling={"type": "linear", "factor": 3})),
        ("qwen2", SLIDING, dict(rope_theta=10000, rope_scaling=None)),
        (
            "gemma3_text",
            dict(sliding_window=21),
            dict(
                rope_theta=5e4,
                rope_local_base_freq=300,
                rope_scaling=dict(rope_type="linear", factor=2),
                sliding_window_pattern=2,
                head_dim=16,
            ),
        ),
    ],
)
def test_older_spellings_give_the_same_settings(tiny, tmp_path, family, options, old):
    new = tiny(family, **options)
    without = ("rope_parameters", "layer_types", "dtype", "head_dim")
    folder = edited(new, tmp_path / "old", without=without, torch_dtype="float32", **old)
    with Driver(new) as a, Driver(folder) as b, Driver(tiny(family)) as plain:
        assert a.info.settings_digest == b.info.settings_digest != plain.info.settings_digest


def test_a_later_release_can_add_a_setting_and_keep_the_fingerprint(tiny):
    class Later(Granite, kw_only=True):
        soft_cap: float = 0.0

    def form(**more):
        return canonical_form(replace(now, model=Later(**asdict(now.model), **more)))

    now = describe(open_checkpoint(Path(tiny("granite"))))
    assert form(soft_cap=float("0")) == canonical_form(now) != form(soft_cap=30.0)


def test_longrope_takes_its_factors_from_max_model_len_alone(tiny):
    folder, long, short = tiny("phi3"), token_ids(300), token_ids(300)[:20]
    requests = [request(prompt, Outputs(prompt_logits=True)) for prompt in (long, short)]
    with Driver(folder) as default, Driver(folder, max_model_len=400) as stretched:
        assert default.info.model.max_model_len == 256
        assert default.info.settings_digest != stretched.info.settings_digest
        whole, start = (answer.array("prompt_logits") for answer in stretched.run(requests))
    np.testing.assert_allclose(whole, oracle(folder, long)[0], atol=1e-3, rtol=0)
    assert start.tobytes() == whole[:20].tobytes()


def test_a_yarn_setting_that_transformers_ignores_is_ignored(tiny, tmp_path):
    plain = tiny("qwen2", rope_parameters=YARN)
    odd = edited(plain, tmp_path / "odd", rope_parameters=dict(YARN, attn_factor=0.878))
    with Driver(plain) as a, Driver(odd) as b:
        assert a.info == b.info


def test_gpt2_loads_without_a_prefix_and_with_mask_buffers(tiny, tmp_path):
    folder = edited(tiny("gpt2"), tmp_path / "old")
    tensors = {name.removeprefix("transformer."): t for name, t in tensors_of(folder).items()}
    tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    tensors["h.0.attn.masked_bias"] = torch.tensor(-1e4)
    save_file(tensors, f"{folder}/model.safetensors")
    assert_agrees(folder, token_ids(20), oracle_folder=tiny("gpt2"))


def test_positions_far_into_the_context_agree(tiny):
    folder, prompt = tiny("llama", rope_parameters=LLAMA3), token_ids(1024)
    with Driver(folder, max_num_seqs=1) as driver:
        (answer,) = driver.run([request(prompt, Outputs(prompt_logits=True))], 1, chunk=300)
    logits = oracle(folder, prompt)[0]
    np.testing.assert_allclose(answer.array("prompt_logits"), logits, atol=1e-3, rtol=0)
    assert answer.tokens == [logits[-1].argmax()]


def test_distilgpt2_agrees_with_transformers():
    folder = hub_folder(DISTILGPT2)
    assert_agrees(folder, AutoTokenizer.from_pretrained(folder).encode(TEXT)[:48])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "states_rtol"), [(GRANITE, 1e-4), (OLMO, 0), (SMOLLM3, 0)])
def test_real_weights_agree_with_transformers(name, states_rtol):
    """One of Granite's states, 12.11 at its first token, is 1.6e-3 from that of float64."""
    folder = hub_folder(name)
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    assert_agrees(folder, ids, states_rtol=states_rtol, dtype="float32")


def test_smollm2_in_bfloat16_is_closer_to_float32_than_transformers_is():
    folder = hub_folder(SMOL)
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    with Driver(folder) as driver:
        assert driver.info.model.dtype == "bfloat16"
        (answer,) = driver.run([request(ids, Outputs(prompt_logprobs=0))])
    ours = np.array([score.values[0] for score in answer.scores("prompt_logprobs")])
    exact = next_logprobs(oracle(folder, ids)[0], ids)
    theirs = next_logprobs(oracle(folder, ids, torch.bfloat16)[0], ids)
    our_error, their_error = np.abs(ours - exact).mean(), np.abs(theirs - exact).mean()
    print(f"mean logprob error on {len(ids)} tokens: {our_error:.4f} against {their_error:.4f}")
    assert our_error <= 0.6 * their_error
