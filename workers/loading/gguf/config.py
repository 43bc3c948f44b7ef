"""Turns a GGUF file's keys back into the config.json that its converter read."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from samebit.workers.loading.gguf.header import Header
from samebit.workers.protocol import CheckpointError

Config = dict[str, Any]
_Size = Annotated[int, Meta(gt=0)]
_Count = Annotated[int, Meta(ge=0)]
# Tensors that are settings: each holds a divisor for every rotary frequency.
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class _Keys(Struct, kw_only=True):
    """The keys under the architecture's name. A list has a value for each layer."""

    block_count: _Size
    context_length: _Size
    embedding_length: _Size
    embedding_length_per_layer_input: _Count = 0
    feed_forward_length: _Size | list[_Size]
    expert_count: _Count = 0
    expert_used_count: _Count = 0
    expert_feed_forward_length: _Count = 0
    expert_shared_feed_forward_length: _Count = 0
    attention_head_count: _Size | list[_Size]
    attention_head_count_kv: _Size | list[_Size] | None = None
    attention_key_length: _Size | None = None
    attention_key_length_swa: _Size | None = None
    attention_layer_norm_epsilon: float | None = None
    attention_layer_norm_rms_epsilon: float | None = None
    attention_sliding_window: _Count = 0
    attention_sliding_window_pattern: _Size | list[bool] | None = None
    attention_shared_kv_layers: _Count = 0
    attention_rope_pattern: list[bool] | None = None
    attention_scale: float | None = None
    attention_temperature_scale: float | None = None
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    rope_dimension_count: _Size | None = None
    rope_freq_base: float = 10_000.0
    rope_freq_base_swa: float | None = None
    rope_scaling_type: Literal["none", "linear", "yarn", "longrope"] = "linear"
    rope_scaling_factor: float | None = None
    rope_scaling_original_context_length: _Size | None = None
    rope_scaling_attn_factor: float | None = None
    rope_scaling_finetuned: bool = True
    rope_scaling_yarn_attn_factor: float | None = None
    rope_scaling_yarn_beta_fast: float | None = None
    rope_scaling_yarn_beta_slow: float | None = None
    rope_scaling_yarn_log_multiplier: float | None = None
    rope_scaling_yarn_truncate: bool | None = None


# Keys that would change the numbers, and the values at which they do not.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "pooling_type": (0, 3),  # none, or the last token
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "realtime_delay_tokens": (0,),
    "rope.scale_linear": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}


class _Model:
    """One file's settings, in transformers' terms."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header = header
        for key, allowed in _NEUTRAL.items():
            if (value := header.metadata.get(f"{architecture}.{key}", allowed[0])) not in allowed:
                raise self.refuse(f"{architecture}.{key}={value!r}")
        self.keys = keys = header.section(f"{architecture}.", _Keys)
        if keys.block_count > len(header.tensors) or not self.has("token_embd.weight"):
            raise CheckpointError(f"{header.path} lacks the tensors of {keys.block_count} layers")
        self.num_heads = self.uniform("attention.head_count", keys.attention_head_count)
        self.head_dim = keys.attention_key_length or keys.embedding_length // self.num_heads
        # Memory is set aside by these, before any shape is compared.
        longest = max(max(tensor.shape) for tensor in header.tensors.values())
        sizes = {
            "embedding_length": keys.embedding_length,
            "feed_forward_length": max(
                self.by_layer("feed_forward_length", keys.feed_forward_length)
            ),
            "attention.head_count times key_length": self.num_heads * self.head_dim,
            "expert_feed_forward_length": keys.expert_feed_forward_length or 1,
        }
        for key, size in sizes.items():
            if not 0 < size <= longest:
                raise CheckpointError(f"{header.path}: {key} is {size:,}, which fits no tensor")
        routers = {t.shape[0] for name, t in header.tensors.items() if "ffn_gate_inp.w" in name}
        if (routers or {0}) != {keys.expert_count}:
            count = f"{architecture}.expert_count is {keys.expert_count:,}"
            raise CheckpointError(f"{header.path}: {count}, which does not fit its routers")

    def refuse(self, setting: str) -> CheckpointError:
        return CheckpointError(f"{self._header.path}: {setting} is not supported")

    def has(self, tensor: str) -> bool:
        return tensor in self._header.tensors

    def by_layer(self, key: str, value: int | list[int] | list[bool]) -> list[int]:
        values: list[int] = [value] * self.keys.block_count if isinstance(value, int) else [*value]
        if len(values) != self.keys.block_count:
            raise self.refuse(f"{key} with {len(values)} values for {self.keys.block_count} layers")
        return values

    def uniform(self, key: str, value: int | list[int]) -> int:
        if len(set(values := self.by_layer(key, value))) > 1:
            raise self.refuse(f"{key} that differs between layers")
        return values[0]

    def sizes(self, model_type: str) -> Config:
        return {
            "model_type": model_type,
            "vocab_size": self._header.tensors["token_embd.weight"].shape[0],
            "tie_word_embeddings": not self.has("output.weight"),
            "hidden_size": self.keys.embedding_length,
            "num_hidden_layers": self.keys.block_count,
            "num_attention_heads": self.num_heads,
            "head_dim": self.head_dim,
            "max_position_embeddings": self.keys.context_length,
            "rms_norm_eps": self.keys.attention_layer_norm_rms_epsilon,
        }

    def llama_like(self, model_type: str) -> Config:
        keys = self.keys
        kv_heads = keys.attention_head_count_kv or self.num_heads
        return self.sizes(model_type) | {
            "intermediate_size": self.uniform("feed_forward_length", keys.feed_forward_length),
            "num_key_value_heads": self.uniform("attention.head_count_kv", kv_heads),
            "attention_bias": self.has("blk.0.attn_output.bias"),
            "mlp_bias": self.has("blk.0.ffn_down.bias"),
            "rope_parameters": self.rope(),
        }

    def experts(self) -> Config:
        keys = self.keys
        return {
            "num_local_experts": keys.expert_count,
            "num_experts_per_tok": keys.expert_used_count,
        }

    def windows(self, period: int) -> Config:
        """Unless the file says otherwise, the last layer of each `period` has no window."""
        keys = self.keys
        pattern = keys.attention_sliding_window_pattern or period
        if isinstance(pattern, int):
            pattern = [(layer + 1) % pattern != 0 for layer in range(keys.block_count)]
        return {
            "sliding_window": keys.attention_sliding_window or keys.context_length,
            "layer_types": [
                "sliding_attention"
                if slides and keys.attention_sliding_window
                else "full_attention"
                for slides in self.by_layer("attention.sliding_window_pattern", pattern)
            ],
        }

    def rope(self) -> Config:
        keys = self.keys
        rope: Config = {"rope_type": "default", "rope_theta": keys.rope_freq_base}
        if keys.rope_dimension_count not in (None, self.head_dim):
            rope["partial_rotary_factor"] = _fraction(keys.rope_dimension_count, self.head_dim)
        original = keys.rope_scaling_original_context_length or keys.context_length
        fixed, short, long = map(self.divisors, ROTARY_TENSORS)
        if fixed or short or long:
            # Llama 3's scaling is stored as its result, which is LongRoPE with one set of factors.
            return rope | {
                "rope_type": "longrope",
                "short_factor": fixed or short,
                "long_factor": fixed or long,
                "original_max_position_embeddings": keys.context_length if fixed else original,
                "attention_factor": keys.rope_scaling_attn_factor or 1.0,
            }
        if not keys.rope_scaling_factor or keys.rope_scaling_type == "none":
            return rope
        rope |= {"rope_type": keys.rope_scaling_type, "factor": keys.rope_scaling_factor}
        if keys.rope_scaling_type == "yarn":
            rope |= {
                "original_max_position_embeddings": original,
                "attention_factor": keys.rope_scaling_yarn_attn_factor,
                "beta_fast": keys.rope_scaling_yarn_beta_fast,
                "beta_slow": keys.rope_scaling_yarn_beta_slow,
                "truncate": keys.rope_scaling_yarn_truncate,
                "mscale": 1.0 if keys.rope_scaling_yarn_log_multiplier else None,
                "mscale_all_dim": keys.rope_scaling_yarn_log_multiplier or None,
            }
        return {name: value for name, value in rope.items() if value is not None}

    def two_ropes(self, full: Config, sliding_theta: float) -> Config:
        theta = self.keys.rope_freq_base_swa or sliding_theta
        sliding = {"rope_type": "default", "rope_theta": theta}
        return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}

    def divisors(self, name: str) -> list[float]:
        if (tensor := self._header.tensors.get(name)) is None:
            return []
        if tensor.format or len(tensor.shape) > 1 or tensor.shape[0] > self.head_dim:
            raise self.refuse(f"{name} as {tensor.stored_type} of shape {list(tensor.shape)}")
        values: list[float] = tensor.read(0, tensor.shape[0], "float32").tolist()
        return values


def _fraction(part: int, whole: int) -> float:
    """One that gives `part` again when it is multiplied by `whole` and rounded down."""
    return part / whole if int(part / whole * whole) == part else (part + 0.5) / whole


def _llama(model: _Model) -> Config:
    if not model.keys.expert_count:
        return model.llama_like("llama")
    return model.llama_like("mixtral") | model.experts()


def _qwen3_moe(model: _Model) -> Config:
    layers = range(model.keys.block_count)
    return {
        **model.llama_like("qwen3_moe"),
        **model.experts(),
        "moe_intermediate_size": model.keys.expert_feed_forward_length,
        "mlp_only_layers": [i for i in layers if not model.has(f"blk.{i}.ffn_gate_inp.weight")],
        "norm_topk_prob": True,  # the file lacks this setting, and llama.cpp assumes it
    }


def _mistral3(model: _Model) -> Config:
    """Ministral 3, or the text model of Mistral Small, which is a Llama."""
    if not (beta := model.keys.attention_temperature_scale):
        return model.llama_like("llama")
    config = model.llama_like("ministral3")
    config["sliding_window"] = None
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config


def _gpt2(model: _Model) -> Config:
    sizes, keys = model.sizes("gpt2"), model.keys
    return {name: sizes[name] for name in ("model_type", "vocab_size", "tie_word_embeddings")} | {
        "n_embd": keys.embedding_length,
        "n_layer": keys.block_count,
        "n_head": model.num_heads,
        "n_positions": keys.context_length,
        "n_inner": model.uniform("feed_forward_length", keys.feed_forward_length),
        "layer_norm_epsilon": keys.attention_layer_norm_epsilon,
    }


def _gemma(model: _Model, model_type: str, period: int, layers_of_27b: int) -> Config:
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


def _gemma3(model: _Model) -> Config:
    return _gemma(model, "gemma3_text", 6, 62) | model.two_ropes(model.rope(), 10_000.0)


def _gemma4(model: _Model) -> Config:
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
        "partial_rotary_factor": _fraction(num_turning or model.head_dim, model.head_dim),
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
        "final_logit_softcapping": keys.final_logit_softcapping,
    }


def _phi3(model: _Model) -> Config:
    keys = model.keys
    original = keys.rope_scaling_original_context_length or keys.context_length
    return model.llama_like("phi3") | {
        "sliding_window": keys.attention_sliding_window or None,
        "original_max_position_embeddings": original,
    }


def _granite(model: _Model) -> Config:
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


def _granite_moe(model: _Model) -> Config:
    if model.keys.expert_shared_feed_forward_length:
        raise model.refuse("GraniteMoE with a shared expert (expert_shared_feed_forward_length)")
    return _granite(model) | model.experts() | {"model_type": "granitemoe"}


def _olmo(model: _Model) -> Config:
    if not model.keys.attention_sliding_window:
        return model.llama_like("olmo2")
    ropes = model.two_ropes(model.rope(), model.keys.rope_freq_base)
    return model.llama_like("olmo3") | model.windows(4) | ropes


def _smollm3(model: _Model) -> Config:
    keys = model.keys
    turns = keys.attention_rope_pattern or [(i + 1) % 4 != 0 for i in range(keys.block_count)]
    layers = [int(turn) for turn in model.by_layer("attention.rope_pattern", turns)]
    return model.llama_like("smollm3") | {"no_rope_layers": layers}


def _cohere(model: _Model) -> Config:
    if model.has("blk.0.attn_q_norm.weight"):
        raise model.refuse("Command R+, with its norms on queries and keys,")
    config = model.llama_like("cohere")
    config["layer_norm_eps"] = model.keys.attention_layer_norm_epsilon
    del config["rms_norm_eps"]
    return config | {"logit_scale": model.keys.logit_scale}


# By `general.architecture`.
_CONFIGS: Mapping[str, Callable[[_Model], Config]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "qwen2": lambda model: model.llama_like("qwen2"),
    "qwen3": lambda model: model.llama_like("qwen3"),
    "qwen3moe": _qwen3_moe,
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
    return _CONFIGS[architecture](_Model(header, architecture)) | {"dtype": _dtype(header)}


def _dtype(header: Header) -> str:
    """The type that holds the file's float matrices, and float16 if it has none."""
    types = {tensor.stored_type for tensor in header.tensors.values() if len(tensor.shape) > 1}
    return "float32" if types == {"F32"} else "bfloat16" if "BF16" in types else "float16"
