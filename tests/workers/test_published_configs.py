"""Published settings, cut down to a few layers: real shapes meet limits that tiny ones do not."""

import json
import math
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from samebit.workers.models import describe, open_checkpoint
from samebit.workers.models.digest import canonical_form
from samebit.workers.protocol import CheckpointError
from tests.checkpoints import VOCAB_SIZE, auto_class, edited, tensors_of
from tests.workers.driver import outputs, token_ids
from tests.workers.published import PUBLISHED

# What each wrapper's files put before the text model's names, and a tensor of its tower.
_PREFIXES = {
    "gemma3": ("language_model.model.", "vision_tower.vision_model.post_layernorm.weight"),
    "gemma4": ("model.language_model.", "model.embed_audio.embedding_projection.weight"),
    "gemma4_unified": ("model.language_model.", "model.vision_embedder.pos_embedding"),
    "mistral3": ("language_model.model.", "multi_modal_projector.norm.weight"),
    "qwen3_5": ("model.language_model.", "model.visual.merger.norm.weight"),
    "qwen3_5_moe": ("model.language_model.", "mtp.norm.weight"),
}
_DEFAULT_LENGTHS = {
    "gemma-3-4b-it": 131072,
    "Phi-3.5-mini-instruct": 4096,
    "Phi-4-mini-instruct": 4096,
    "nomic-embed-text-v1": 2048,
}


def written(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def shallow(name):
    """One layer of each kind, and a small vocabulary and MLP. Returns the text's config too."""
    config = deepcopy(PUBLISHED[name])
    text = config.get("text_config", config)
    text |= dict(vocab_size=VOCAB_SIZE, intermediate_size=96, pad_token_id=0, num_hidden_layers=1)
    if text["model_type"].startswith(("gemma", "gpt_oss", "olmo3", "modernbert")):
        repeats = 2 if text.get("num_kv_shared_layers") else 1
        kinds = ["sliding_attention", "full_attention"] * repeats
        text |= dict(num_hidden_layers=len(kinds), layer_types=kinds)
        text |= dict(num_kv_shared_layers=2) if repeats == 2 else {}
    if text["model_type"].startswith(("lfm2_moe", "lfm3", "granitemoehybrid")):
        kinds = list(dict.fromkeys(text["layer_types"]))
        text |= dict(num_hidden_layers=len(kinds), layer_types=kinds, num_dense_layers=1)
    if pattern := "".join(dict.fromkeys(text.get("hybrid_override_pattern", ""))):
        text |= dict(num_hidden_layers=len(pattern), hybrid_override_pattern=pattern)
    if "linear_num_key_heads" in text:
        text |= dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    if text.get("moe_intermediate_size"):
        text |= dict(moe_intermediate_size=32)
    if "full_attn_idxs" in text:
        text |= dict(num_hidden_layers=2, full_attn_idxs=[1], block_ff_dim=96)
    if "first_k_dense_replace" in text:
        text |= dict(first_k_dense_replace=0, mlp_layer_types=["sparse"], moe_intermediate_size=32)
    config.pop("quantization_config", None)
    if "no_rope_layers" in text:
        text |= dict(num_hidden_layers=2, no_rope_layers=[1, 0], layer_types=["full_attention"] * 2)
    return config, text


def narrow(text):
    """Keep one group of heads, with its size and its head_dim."""
    text["num_attention_heads"] = heads = text.get("num_attention_heads", 8)  # Gemma's defaults
    kinds = ("attention_heads", "value_heads", "key_heads")
    counts = [key for key in text if key.endswith(kinds) and text[key]]
    if text["model_type"].startswith("gemma") and "num_key_value_heads" not in text:
        text["num_key_value_heads"] = 4
        counts.append("num_key_value_heads")
    counts += [key for key in ("mamba_n_heads", "mamba_num_heads") if key in text]
    groups = math.gcd(*(text[key] for key in counts))
    is_free = {"head_dim", "v_head_dim"} & set(text) or text["model_type"].startswith("gemma")
    text["hidden_size"] = 32 * heads // groups if is_free else text["hidden_size"] // groups
    text |= {key: text[key] // groups for key in counts}
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = VOCAB_SIZE


def save_random(folder, config):
    """Saves it under the published config and tensor names, and returns transformers' model."""
    head = (
        config["architectures"][0].partition("For")[2].replace("ConditionalGeneration", "CausalLM")
    )
    parsed = transformers.AutoConfig.for_model(**deepcopy(config)).get_text_config()
    auto = auto_class(head and f"For{head}", parsed)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = auto.from_config(
            parsed, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
        ).eval()
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.normal_(0.6, 0.1)
            else:
                parameter.normal_(0, 2 * parameter.shape[1] ** -0.5)
    model.save_pretrained(folder)
    if config["model_type"] in _PREFIXES:
        prefix, tower = _PREFIXES[config["model_type"]]
        outer = "" if config["model_type"].startswith("qwen") else "language_model."
        tensors = {
            outer + name if "lm_head" in name else name.replace("model.", prefix, 1): t
            for name, t in tensors_of(folder).items()
        }
        save_file(tensors | {tower: torch.ones(4)}, folder / "model.safetensors")
    written(folder, config)
    return model


def assert_agrees(folder, config, length):
    model, prompt = save_random(folder, config), token_ids(length)
    with torch.no_grad():
        theirs = model(torch.tensor([prompt]))[0][0].numpy()
    tolerance = 1e-3 * min(1, np.abs(theirs).max())
    np.testing.assert_allclose(outputs(folder, prompt), theirs, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_is_read_whole(tmp_path, name):
    config = PUBLISHED[name]
    text = config.get("text_config", config)
    description = describe(open_checkpoint(written(tmp_path, config)))
    length = description.default_length or description.model.max_positions
    assert length == (_DEFAULT_LENGTHS.get(name) or text["max_position_embeddings"])


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_one_group_of_its_heads_agrees_with_transformers(tmp_path, name):
    """Past its window, where that is 1,024 or less."""
    config, text = shallow(name)
    narrow(text)
    window = text.get("sliding_window") or math.inf
    assert_agrees(tmp_path, config, window + 40 if window <= 1024 else 200)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_it_runs_at_its_full_width_and_length_with_dummy_weights(tmp_path, name):
    config, text = shallow(name)
    text |= dict(vocab_size_per_layer_input=VOCAB_SIZE)
    values = outputs(written(tmp_path, config), token_ids(9), load_format="dummy", dtype="bfloat16")
    assert np.isfinite(values).all() and values.std() > 0


def test_modernbert_takes_a_window_and_scaling_laid_over_a_saved_config(tmp_path):
    config, text = shallow("ModernBERT-large-zeroshot-v2.0")
    narrow(text)
    plain = {kind: dict(rope_type="default", rope_theta=500.0) for kind in text["layer_types"]}
    config |= dict(architectures=["ModernBertModel"], sliding_window=5, rope_parameters=plain)
    assert_agrees(tmp_path, config | dict(rope_scaling=dict(rope_type="linear", factor=3.0)), 30)


_YARN = dict(rope_type="yarn", factor=4.0)
_BY_LAYER = dict(full_attention=dict(rope_theta=5e4), sliding_attention=dict(rope_theta=300.0))
_PARTIAL_DEFAULT = _BY_LAYER | dict(full_attention=dict(partial_rotary_factor=0.5))
_PARTIAL_MISTRAL = dict(model_type="mistral4", partial_rotary_factor=0.25)


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        (
            "OLMo-2-7B",
            dict(rope_scaling=_YARN),
            dict(rope_scaling=dict(_YARN, mscale=1.0, mscale_all_dim=0.0)),
        ),
        (
            "gemma-3-1b-it",
            dict(rope_parameters=_BY_LAYER),
            dict(rope_parameters=dict(_BY_LAYER, rope_type="default", rope_theta=None)),
        ),
        ("nomic-embed-text-v1", {}, dict(rope_parameters=None)),
    ],
)
def test_two_spellings_give_the_same_settings(tmp_path, name, one, other):
    forms = [
        canonical_form(describe(open_checkpoint(written(tmp_path, PUBLISHED[name] | x))))
        for x in (one, other)
    ]
    assert forms[0] == forms[1]


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("gemma-3-1b-it", dict(is_causal=False), "is_causal"),
        ("gemma-2-9b", dict(rope_parameters=_BY_LAYER), "another for sliding_attention"),
        ("OLMo-2-7B", dict(partial_rotary_factor=0), "partial_rotary_factor=0"),
        ("OLMo-2-7B", dict(rope_scaling=dict(type="linear", factor=1e308)), "factor"),
        ("DeepSeek-V3", dict(scoring_func="softmax"), "scoring_func='softmax'"),
        ("DeepSeek-V3", dict(topk_method="greedy"), "topk_method='greedy'"),
        ("DeepSeek-V3", dict(moe_layer_freq=2), "moe_layer_freq=2"),
        ("Mistral-Small-4-119B-2603", dict(text_config=_PARTIAL_MISTRAL), "partial_rotary_factor"),
        ("OLMoE-1B-7B-0924", dict(clip_qkv=8.0), "clip_qkv=8.0"),
        ("Qwen3-Next-80B-A3B-Instruct", dict(decoder_sparse_step=2), "decoder_sparse_step=2"),
        ("LFM3-1.7B", dict(rope_parameters=_PARTIAL_DEFAULT), "partial_rotary_factor=0.5"),
        ("LFM3-1.7B", dict(rope_parameters=dict(rope_theta=1e6)), "no entry for sliding_attention"),
        ("granite-4.0-h-1b", dict(time_step_limit=[0.001, 0.1]), "time_step_limit"),
        ("granite-4.0-h-1b", dict(layer_types=["mamba"]), "1 entries for 40 layers"),
        ("NVIDIA-Nemotron-Nano-9B-v2", dict(mamba_dt_limit=[0, 100]), "mamba_dt_limit"),
        ("NVIDIA-Nemotron-Nano-9B-v2", dict(hybrid_override_pattern="M?"), "hybrid_override_pat"),
        ("NVIDIA-Nemotron-Nano-9B-v2", dict(sliding_window=512), "sliding_window=512"),
        ("gpt-oss-20b", dict(partial_rotary_factor=0.5), "partial_rotary_factor=0.5"),
        ("Phi-4-mini-instruct", dict(partial_rotary_factor=0), "partial_rotary_factor"),
        (
            "DeepSeek-R1-0528-Qwen3-8B",
            dict(classifier_from_token=["no", "yes"], method="no_post_processing"),
            "method='no_post_processing'",
        ),
        ("DeepSeek-R1-0528-Qwen3-8B", dict(classifier_from_token=["yes"]), "tokenizer.json is not"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(tmp_path, name, changes, named):
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(CheckpointError, match=named):
        describe(open_checkpoint(written(tmp_path, PUBLISHED[name] | changes)))


@pytest.mark.parametrize(
    ("name", "limit", "expected"),
    [
        *(("embeddinggemma-300m", limit, 2048) for limit in (math.inf, -1, 1e30)),
        ("Phi-4-mini-instruct", None, 4096),  # as far as its short factors go
    ],
)
def test_a_pipeline_without_a_limit_takes_the_models(tmp_path, name, limit, expected):
    modules = [
        dict(type=f"sentence_transformers.models.{kind}", path=path)
        for kind, path in [("Transformer", ""), ("Pooling", "1_Pooling")]
    ]
    written(tmp_path, PUBLISHED[name])
    written(tmp_path / "1_Pooling", dict(pooling_mode_mean_tokens=True))
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(dict(model_max_length=limit)))
    assert describe(open_checkpoint(tmp_path)).default_length == expected


def test_nomic_bert_loads_with_its_rotary_buffers(tiny, tmp_path):
    folder = Path(edited(tiny("nomic_bert"), tmp_path / "model"))
    buffer = {"encoder.layers.0.attn.rotary_emb.inv_freq": torch.ones(6)}
    save_file(tensors_of(folder) | buffer, folder / "model.safetensors")
    prompt = token_ids(9)
    assert outputs(folder, prompt).tobytes() == outputs(tiny("nomic_bert"), prompt).tobytes()
