"""The text models in Qwen's models for images are Qwen2, Qwen3 and Qwen3-MoE with other defaults.

Their rotary shares its pairs out among an image's axes, which changes nothing for a text.
"""

from collections.abc import Callable, Mapping

from samebit.workers.models.config import Config
from samebit.workers.models.rope import rope_settings

_QWEN2_5 = dict(
    vocab_size=152064,
    hidden_size=8192,
    intermediate_size=29568,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    max_window_layers=80,
    rope_theta=1e6,
)
_QWEN3 = dict(max_position_embeddings=128000, rope_theta=5e5)
_QWEN3_MOE = dict(
    _QWEN3,
    intermediate_size=5632,
    num_attention_heads=16,
    num_key_value_heads=16,
    moe_intermediate_size=1408,
    num_experts=60,
    num_experts_per_tok=4,
)


def _qwen2_5(config: Config, text: Config) -> Config:
    inner = config.get("text_config") or config  # the published ones have no inner config
    rope = rope_settings(inner) or {}
    if rope["rope_type"] == "mrope":
        rope["rope_type"] = "default"
    is_tied = inner.get("tie_word_embeddings") or text.get("tie_word_embeddings", False)
    own = dict(tie_word_embeddings=is_tied, rope_parameters=rope, rope_scaling=None)
    return _QWEN2_5 | inner | text | own | {"model_type": "qwen2"}


def _qwen3(config: Config, text: Config) -> Config:
    return _QWEN3 | text | dict(model_type="qwen3", use_sliding_window=False)


def _qwen3_moe(config: Config, text: Config) -> Config:
    own = dict(model_type="qwen3_moe", use_sliding_window=False, norm_topk_prob=True)
    return _QWEN3_MOE | text | own


# By the wrapper's type. Each takes its config and its text model's.
AS_FAMILY: Mapping[str, Callable[[Config, Config], Config]] = {
    "qwen2_5_vl": _qwen2_5,
    "qwen3_vl": _qwen3,
    "qwen3_vl_moe": _qwen3_moe,
}
