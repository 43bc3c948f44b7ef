"""Llama, and the families that differ from it in a few settings."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from samebit.kernels.rotary import Rotary
from samebit.workers.heads import make_head
from samebit.workers.protocol import CheckpointError
from samebit.workers.settings import (
    Config,
    ModelSettings,
    Purpose,
    Size,
    TensorNames,
    activation_named,
    parse,
    require,
)

_NAMES = TensorNames(
    base="model",
    token_embedding="embed_tokens",
    outer_norm="norm",
    layer="layers.{}",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
    unused=r".*rotary_emb\.(inv_freq|cos_cached|sin_cached)",
)
# The scalings whose angles do not depend on a sequence's length, and what each must be given.
_ROTARY_TYPES: Mapping[str, tuple[str, ...]] = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


# Defaults are those of transformers, as a config may leave out what has the default.
class _Llama(Struct, kw_only=True):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: Config | None = None
    rope_parameters: Config | None = None
    sliding_window: int | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    pad_token_id: int | None = None
    token_classification_bias: bool = True


class _Mistral(_Llama, kw_only=True):
    intermediate_size: Size = 14336
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131072


class _Qwen2(_Llama, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28


class _Qwen3(_Qwen2, kw_only=True):
    head_dim: Size | None = 128


def describe_llama(config: Config, purpose: Purpose) -> ModelSettings:
    return _describe(config, parse(config, _Llama), purpose)


def describe_mistral(config: Config, purpose: Purpose) -> ModelSettings:
    mistral = parse(config, _Mistral)
    return replace(_describe(config, mistral, purpose), windows=_windows(mistral, first_layer=0))


def describe_qwen2(config: Config, purpose: Purpose) -> ModelSettings:
    settings = _describe_qwen(config, parse(config, _Qwen2), purpose)
    return replace(settings, qkv_bias=True, attention_out_bias=False)


def describe_qwen3(config: Config, purpose: Purpose) -> ModelSettings:
    names = replace(_NAMES, qk_norms=("self_attn.q_norm", "self_attn.k_norm"))
    return replace(_describe_qwen(config, parse(config, _Qwen3), purpose), names=names)


def _describe_qwen(config: Config, qwen: _Qwen2, purpose: Purpose) -> ModelSettings:
    windows = _windows(qwen, qwen.max_window_layers) if qwen.use_sliding_window else None
    return replace(_describe(config, qwen, purpose), windows=windows)


def _describe(config: Config, llama: _Llama, purpose: Purpose) -> ModelSettings:
    require(
        config,
        attention_chunk_size=None,
        attn_logit_softcapping=None,
        dual_chunk_attention_config=None,
        final_logit_softcapping=None,
        is_causal=True,
        partial_rotary_factor=1,
        rope_interleaved=False,
        use_bidirectional_attention=False,
    )
    rotary = _rotary(llama)
    trained = llama.max_position_embeddings
    stretched = {
        "linear": trained * rotary.factor,
        "yarn": rotary.original_max_position_embeddings * rotary.factor,
    }
    return ModelSettings(
        names=_NAMES,
        head=make_head(
            config,
            purpose,
            "last",
            classifier="score",
            bias=purpose == "token_classify" and llama.token_classification_bias,
            trailing_pad_id=llama.pad_token_id,
        ),
        vocab_size=llama.vocab_size,
        hidden_size=llama.hidden_size,
        intermediate_size=llama.intermediate_size,
        num_layers=llama.num_hidden_layers,
        num_heads=llama.num_attention_heads,
        num_kv_heads=llama.num_key_value_heads or llama.num_attention_heads,
        head_dim=llama.head_dim or llama.hidden_size // llama.num_attention_heads,
        max_positions=max(trained, int(stretched.get(rotary.rope_type, 0))),
        # Some configs with linear scaling give the length before it and some the length after.
        default_length=trained if rotary.rope_type == "linear" else None,
        activation=activation_named(llama.hidden_act),
        norm="rms",
        norm_eps=llama.rms_norm_eps,
        qkv_bias=llama.attention_bias,
        attention_out_bias=llama.attention_bias,
        mlp_bias=llama.mlp_bias,
        rotary=rotary,
        tied_output=llama.tie_word_embeddings,
    )


def _windows(llama: _Llama, first_layer: int) -> tuple[int | None, ...]:
    layers = range(llama.num_hidden_layers)
    sliding = [layer >= first_layer for layer in layers]
    if llama.layer_types is not None:
        sliding = [kind == "sliding_attention" for kind in llama.layer_types]
    if len(sliding) != len(layers):
        raise CheckpointError(
            f"config.json: layer_types has {len(sliding)} entries for {len(layers)} layers"
        )
    if any(sliding) and llama.sliding_window is not None and llama.sliding_window < 1:
        raise CheckpointError(f"config.json: sliding_window={llama.sliding_window} is not positive")
    return tuple(llama.sliding_window if slides else None for slides in sliding)


def _rotary(llama: _Llama) -> Rotary:
    """Reads transformers 5's `rope_parameters`, or the older `rope_theta` and `rope_scaling`."""
    source = f"config.json's {'rope_scaling' if llama.rope_scaling else 'rope_parameters'}"
    given = llama.rope_scaling or llama.rope_parameters or {}
    given = {key: value for key, value in given.items() if value is not None}
    kind = given.setdefault("rope_type", given.pop("type", "default"))
    if not isinstance(kind, str) or kind not in _ROTARY_TYPES:
        raise CheckpointError(
            f"{source}: rope_type {kind!r} is not supported; these, whose angles do not depend on "
            f"the sequence's length, are: {', '.join(_ROTARY_TYPES)}"
        )
    for key in _ROTARY_TYPES[kind]:
        if key not in given:
            raise CheckpointError(f"{source}: rope_type {kind!r} needs {key}")
    require(given, source, partial_rotary_factor=1)
    given.pop("partial_rotary_factor", None)
    given.setdefault("rope_theta", llama.rope_theta)
    if kind in ("llama3", "yarn"):
        given.setdefault("original_max_position_embeddings", llama.max_position_embeddings)
        if llama.original_max_position_embeddings:
            given["original_max_position_embeddings"] = llama.original_max_position_embeddings
    return parse(given, Rotary, source)
