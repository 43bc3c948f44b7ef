"""The keys of a GGUF file that describe its model, and what most families make of them."""

from collections.abc import Mapping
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
    nextn_predict_layers: _Count = 0  # the last blocks, which only draft tokens
    context_length: _Size
    embedding_length: _Size
    embedding_length_per_layer_input: _Count = 0
    feed_forward_length: _Count | list[_Size] = 0
    expert_count: _Count = 0
    expert_used_count: _Count = 0
    expert_feed_forward_length: _Count = 0
    expert_shared_feed_forward_length: _Count = 0
    expert_shared_count: _Count = 0
    expert_group_count: _Count = 0
    expert_group_used_count: _Count = 0
    expert_gating_func: _Count = 0  # 1 is softmax, and 2 sigmoid
    expert_weights_norm: bool = False
    expert_weights_scale: float = 0.0
    leading_dense_block_count: _Count = 0
    attention_head_count: _Size | list[_Size]
    attention_head_count_kv: _Size | list[_Count] | None = None
    attention_key_length: _Size | None = None
    attention_key_length_swa: _Size | None = None
    attention_key_length_mla: _Size | None = None
    attention_value_length: _Size | None = None
    attention_value_length_mla: _Size | None = None
    attention_q_lora_rank: _Count = 0
    attention_kv_lora_rank: _Count = 0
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
    shortconv_l_cache: _Count = 0
    ssm_conv_kernel: _Count = 0
    ssm_group_count: _Count = 0
    ssm_inner_size: _Count = 0
    ssm_state_size: _Count = 0
    ssm_time_step_rank: _Count = 0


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


class Settings:
    """One file's settings, in transformers' terms."""

    def __init__(self, header: Header, architecture: str) -> None:
        self._header = header
        for key, allowed in _NEUTRAL.items():
            if (value := header.metadata.get(f"{architecture}.{key}", allowed[0])) not in allowed:
                raise self.refuse(f"{architecture}.{key}={value!r}")
        if "prism.hadamard.version" in header.metadata:
            raise self.refuse("a Hadamard transform in the weights (prism.hadamard)")
        self.keys = keys = header.section(f"{architecture}.", _Keys)
        if keys.block_count > len(header.tensors) or not self.has("token_embd.weight"):
            raise CheckpointError(f"{header.path} lacks the tensors of {keys.block_count} layers")
        self.num_layers = keys.block_count - keys.nextn_predict_layers
        if self.num_layers < 1:
            raise self.refuse(f"nextn_predict_layers={keys.nextn_predict_layers}")
        self.num_heads = self.uniform("attention.head_count", keys.attention_head_count)
        key_length = keys.attention_key_length_mla or keys.attention_key_length
        self.head_dim = key_length or keys.embedding_length // self.num_heads
        self.value_dim = keys.attention_value_length_mla or keys.attention_value_length or 1
        # Memory is set aside by these, before any shape is compared.
        longest = max(max(tensor.shape) for tensor in header.tensors.values())
        widest_mlp = max(self.by_layer("feed_forward_length", keys.feed_forward_length))
        shared = keys.expert_shared_count * keys.expert_feed_forward_length
        sizes = {
            "embedding_length": keys.embedding_length,
            "feed_forward_length": widest_mlp or keys.expert_feed_forward_length,
            "attention.head_count times key_length": self.num_heads * self.head_dim,
            "expert_feed_forward_length": keys.expert_feed_forward_length or 1,
            "expert_shared_feed_forward_length": keys.expert_shared_feed_forward_length or 1,
            "expert_shared_count times expert_feed_forward_length": shared or 1,
            "attention.head_count times value_length": self.num_heads * self.value_dim,
            "attention.q_lora_rank": keys.attention_q_lora_rank or 1,
            "ssm.group_count times state_size": keys.ssm_group_count * keys.ssm_state_size or 1,
            "ssm.inner_size": keys.ssm_inner_size or 1,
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
            "num_hidden_layers": self.num_layers,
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
            rope["partial_rotary_factor"] = fraction(keys.rope_dimension_count, self.head_dim)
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


def fraction(part: int, whole: int) -> float:
    """One that gives `part` again when it is multiplied by `whole` and rounded down."""
    return part / whole if int(part / whole * whole) == part else (part + 0.5) / whole
