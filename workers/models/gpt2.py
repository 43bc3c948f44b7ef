"""GPT-2."""

import math

from msgspec import Struct

from samebit.workers.heads import make_head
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
    base="transformer",
    token_embedding="wte",
    position_embedding="wpe",
    outer_norm="ln_f",
    layer="h.{}",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
    transposed=True,
    unused=r"h\.\d+\.attn\.(masked_)?bias",
)


# `reorder_and_upcast_attn` asks for float32 scores, which they always are.
class _GPT2(Struct):
    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Size = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None


def describe_gpt2(config: Config, purpose: Purpose) -> ModelSettings:
    require(config, is_causal=True)
    gpt2 = parse(config, _GPT2)
    head_dim = gpt2.n_embd // gpt2.n_head
    scale = 1 / math.sqrt(head_dim) if gpt2.scale_attn_weights and head_dim else 1.0
    per_token = purpose == "token_classify"
    return ModelSettings(
        names=_NAMES,
        head=make_head(
            config,
            purpose,
            "last",
            classifier="classifier" if per_token else "score",
            bias=per_token,
            trailing_pad_id=gpt2.pad_token_id,
        ),
        vocab_size=gpt2.vocab_size,
        hidden_size=gpt2.n_embd,
        intermediate_size=gpt2.n_inner or 4 * gpt2.n_embd,
        num_layers=gpt2.n_layer,
        num_heads=gpt2.n_head,
        num_kv_heads=gpt2.n_head,
        head_dim=head_dim,
        max_positions=gpt2.n_positions,
        activation=activation_named(gpt2.activation_function),
        norm="layer",
        norm_eps=gpt2.layer_norm_epsilon,
        attention_scales=tuple(
            scale / (layer + 1 if gpt2.scale_attn_by_inverse_layer_idx else 1)
            for layer in range(gpt2.n_layer)
        ),
        tied_output=gpt2.tie_word_embeddings,
    )
