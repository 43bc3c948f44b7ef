"""Turns a GGUF file's keys back into the config.json that its converter read."""

import math
from collections.abc import Callable, Mapping

from samebit.workers.loading.gguf.header import Header
from samebit.workers.loading.gguf.keys import Config, Settings, fraction
from samebit.workers.protocol import CheckpointError


def _llama(model: Settings) -> Config:
    if not model.keys.expert_count:
        return model.llama_like("llama")
    return model.llama_like("mixtral") | model.experts()


def _qwen3_moe(model: Settings) -> Config:
    layers = range(model.keys.block_count)
    return {
        **model.llama_like("qwen3_moe"),
        **model.experts(),
        "moe_intermediate_size": model.keys.expert_feed_forward_length,
        "mlp_only_layers": [i for i in layers if not model.has(f"blk.{i}.ffn_gate_inp.weight")],
        "norm_topk_prob": True,  # the file lacks this setting, and llama.cpp assumes it
    }


def _mistral3(model: Settings) -> Config:
    """Ministral 3, or the text model of Mistral Small, which is a Llama."""
    if not (beta := model.keys.attention_temperature_scale):
        return model.llama_like("llama")
    config = model.llama_like("ministral3")
    config["sliding_window"] = None
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


def _gpt2(model: Settings) -> Config:
    sizes, keys = model.sizes("gpt2"), model.keys
    return {name: sizes[name] for name in ("model_type", "vocab_size", "tie_word_embeddings")} | {
        "n_embd": keys.embedding_length,
        "n_layer": keys.block_count,
        "n_head": model.num_heads,
        "n_positions": keys.context_length,
        "n_inner": model.uniform("feed_forward_length", keys.feed_forward_length),
        "layer_norm_epsilon": keys.attention_layer_norm_epsilon,
    }


def _gemma(model: Settings, model_type: str, period: int, layers_of_27b: int) -> Config:
    keys = model.keys
    # The file lacks this scale. Like llama.cpp, tell the one size that differs by its depth.
    is_27b = keys.block_count == layers_of_27b
    scalar = keys.embedding_length // model.num_heads if is_27b else model.head_dim
    return {
        **model.llama_like(model_type),
        **model.windows(period),
        "query_pre_attn_scalar": scalar,
        "attn_logit_softcapping": keys.attn_logit_softcapping,
        "final_logit_softcapping": keys.final_logit_softcapping,
    }


def _gemma3(model: Settings) -> Config:
    return _gemma(model, "gemma3_text", 6, 62) | model.two_ropes(model.rope(), 10_000.0)


def _gemma4(model: Settings) -> Config:
    keys = model.keys
    config = model.sizes("gemma4_text") | model.windows(6)
    widths = model.by_layer("feed_forward_length", keys.feed_forward_length)
    kv_heads = model.by_layer("attention.head_count_kv", keys.attention_head_count_kv or 1)
    kinds = config["layer_types"]
    first_full = kinds.index("full_attention") if "full_attention" in kinds else 0
    # The pairs that do not turn have a huge divisor.
    num_turning = 2 * model.divisors("rope_freqs.weight").count(1.0)
    rope = {
        "rope_type": "proportional",
        "rope_theta": keys.rope_freq_base,
        "partial_rotary_factor": fraction(num_turning or model.head_dim, model.head_dim),
    }
    return {
        **config,
        **model.two_ropes(rope, 10_000.0),
        "head_dim": keys.attention_key_length_swa,
        "global_head_dim": model.head_dim,
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not model.has(f"blk.{first_full}.attn_v.weight"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "num_kv_shared_layers": keys.attention_shared_kv_layers,
        "hidden_size_per_layer_input": keys.embedding_length_per_layer_input,
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": keys.expert_count > 0,
        "num_experts": keys.expert_count,
        "top_k_experts": keys.expert_used_count,
        "moe_intermediate_size": keys.expert_feed_forward_length,
        "final_logit_softcapping": keys.final_logit_softcapping,
    }


def _phi3(model: Settings) -> Config:
    keys = model.keys
    original = keys.rope_scaling_original_context_length or keys.context_length
    return model.llama_like("phi3") | {
        "sliding_window": keys.attention_sliding_window or None,
        "original_max_position_embeddings": original,
    }


def _granite(model: Settings) -> Config:
    keys = model.keys
    if not keys.rope_scaling_finetuned:
        raise model.refuse("Granite without rotary positions (rope.scaling.finetuned=False)")
    config = model.llama_like("granite")
    return config | {
        # Granite 4 without experts is left with only the MLP that they would share.
        "intermediate_size": keys.expert_shared_feed_forward_length or config["intermediate_size"],
        "attention_multiplier": keys.attention_scale or 1 / math.sqrt(model.head_dim),
        "embedding_multiplier": keys.embedding_scale,
        "residual_multiplier": keys.residual_scale,
        "logits_scaling": keys.logit_scale,
    }


def _granite_moe(model: Settings) -> Config:
    shared = model.keys.expert_shared_feed_forward_length
    return {
        **_granite(model),
        **model.experts(),
        "model_type": "granitemoeshared" if shared else "granitemoe",
        "intermediate_size": model.uniform("feed_forward_length", model.keys.feed_forward_length),
        "shared_intermediate_size": shared,
        "_stores_gate_apart": True,
    }


def _olmo(model: Settings) -> Config:
    if not model.keys.attention_sliding_window:
        return model.llama_like("olmo2")
    ropes = model.two_ropes(model.rope(), model.keys.rope_freq_base)
    return model.llama_like("olmo3") | model.windows(4) | ropes


def _smollm3(model: Settings) -> Config:
    keys = model.keys
    turns = keys.attention_rope_pattern or [(i + 1) % 4 != 0 for i in range(keys.block_count)]
    layers = [int(turn) for turn in model.by_layer("attention.rope_pattern", turns)]
    return model.llama_like("smollm3") | {"no_rope_layers": layers}


def _cohere(model: Settings) -> Config:
    if model.has("blk.0.attn_q_norm.weight"):
        raise model.refuse("Command R+, with its norms on queries and keys,")
    config = model.llama_like("cohere")
    config["layer_norm_eps"] = model.keys.attention_layer_norm_epsilon
    del config["rms_norm_eps"]
    return config | {"logit_scale": model.keys.logit_scale}


def _lfm2(model: Settings) -> Config:
    keys = model.keys
    if keys.attention_sliding_window:
        raise model.refuse("LFM2 with attention.sliding_window")
    kv_heads = model.by_layer("attention.head_count_kv", keys.attention_head_count_kv or 0)
    config = model.sizes("lfm2")
    config["norm_eps"] = config.pop("rms_norm_eps")
    return config | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "num_key_value_heads": max(kv_heads) or None,
        "intermediate_size": model.uniform("feed_forward_length", keys.feed_forward_length),
        "block_auto_adjust_ff_dim": False,
        "conv_L_cache": keys.shortconv_l_cache,
        "conv_bias": any(model.has(f"blk.{i}.shortconv.conv.bias") for i in range(len(kv_heads))),
        "rope_parameters": model.rope(),
    }


def _qwen3_5(model: Settings) -> Config:
    keys, layers = model.keys, range(model.num_layers)
    key_heads, value_heads = keys.ssm_group_count, keys.ssm_time_step_rank
    if not (key_heads and value_heads and keys.ssm_inner_size) or (
        value_heads % key_heads or keys.ssm_inner_size % value_heads
    ):
        raise model.refuse(
            f"ssm.inner_size={keys.ssm_inner_size} with ssm.time_step_rank={value_heads} and "
            f"ssm.group_count={key_heads}"
        )
    config = model.llama_like("qwen3_5_text")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {
        "layer_types": [
            "linear_attention" if model.has(f"blk.{i}.ssm_conv1d.weight") else "full_attention"
            for i in layers
        ],
        "attention_bias": any(model.has(f"blk.{i}.attn_output.bias") for i in layers),
        "linear_conv_kernel_dim": keys.ssm_conv_kernel,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.ssm_state_size,
        "linear_value_head_dim": keys.ssm_inner_size // value_heads,
    }


def _qwen3_5_moe(model: Settings) -> Config:
    config, keys = _qwen3_5(model), model.keys
    del config["intermediate_size"]
    return config | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": keys.expert_count,
        "num_experts_per_tok": keys.expert_used_count,
        "moe_intermediate_size": keys.expert_feed_forward_length,
        "shared_expert_intermediate_size": keys.expert_shared_feed_forward_length,
    }


def _grouped_experts(model: Settings, model_type: str) -> Config:
    """DeepSeek's routing. Not every file says that it scores by sigmoid, but its biases show it."""
    keys = model.keys
    has_biases = model.has(f"blk.{model.num_layers - 1}.exp_probs_b.bias")
    if keys.expert_gating_func not in (0, 2) or (keys.expert_count and not has_biases):
        raise model.refuse(
            f"routing other than by sigmoid with exp_probs_b, as in DeepSeek-V2 "
            f"(expert_gating_func={keys.expert_gating_func}),"
        )
    return model.llama_like(model_type) | {
        "first_k_dense_replace": keys.leading_dense_block_count,
        "moe_intermediate_size": keys.expert_feed_forward_length,
        "n_routed_experts": keys.expert_count,
        "n_shared_experts": keys.expert_shared_count,
        "num_experts_per_tok": keys.expert_used_count,
        "n_group": keys.expert_group_count or 1,
        "topk_group": keys.expert_group_used_count or 1,
        "norm_topk_prob": keys.expert_weights_norm,
        "routed_scaling_factor": keys.expert_weights_scale or 1.0,
    }


def _deepseek(model: Settings) -> Config:
    keys, config = model.keys, _grouped_experts(model, "deepseek_v3")
    if keys.attention_temperature_scale:
        raise model.refuse("latent attention with attention.temperature_scale")
    rope, rope_dim = config["rope_parameters"], keys.rope_dimension_count or 0
    rope.pop("partial_rotary_factor", None)
    if "mscale" in rope:  # this converter writes a tenth of it, and llama.cpp takes it for both
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)
    return config | {
        "q_lora_rank": keys.attention_q_lora_rank or None,
        "kv_lora_rank": keys.attention_kv_lora_rank,
        "qk_nope_head_dim": model.head_dim - rope_dim,
        "qk_rope_head_dim": rope_dim,
        "v_head_dim": model.value_dim,
    }


def _glm4_moe(model: Settings) -> Config:
    config = _grouped_experts(model, "glm4_moe")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config | {
        "attention_bias": model.has("blk.0.attn_q.bias"),
        "use_qk_norm": model.has("blk.0.attn_q_norm.weight"),
    }


def _gpt_oss(model: Settings) -> Config:
    config = model.llama_like("gpt_oss") | model.experts() | model.windows(2)
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # older files lack it
    return config


# By `general.architecture`.
_CONFIGS: Mapping[str, Callable[[Settings], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda model: model.llama_like("qwen2"),
    "qwen3": lambda model: model.llama_like("qwen3"),
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "lfm2": _lfm2,
    "gpt2": _gpt2,
    "gemma2": lambda model: _gemma(model, "gemma2", 2, 46),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi3": _phi3,
    "granite": _granite,
    "granitemoe": _granite_moe,
    "olmo2": _olmo,
    "smollm3": _smollm3,
    "command-r": _cohere,
    "deepseek2": _deepseek,
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
}


def read_config(header: Header) -> Config:
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise CheckpointError(f"{header.path} is not a model: its general.type is {kind!r}")
    architecture = str(header.metadata.get("general.architecture"))
    if architecture not in _CONFIGS:
        raise CheckpointError(
            f"{header.path} has the architecture {architecture!r}, which is not supported in "
            f"GGUF files; these are: {', '.join(_CONFIGS)}"
        )
    return _CONFIGS[architecture](Settings(header, architecture)) | {"dtype": _dtype(header)}


def _dtype(header: Header) -> str:
    """The type that holds the file's float matrices, and float16 if it has none."""
    types = {tensor.stored_type for tensor in header.tensors.values() if len(tensor.shape) > 1}
    return "float32" if types == {"F32"} else "bfloat16" if "BF16" in types else "float16"
