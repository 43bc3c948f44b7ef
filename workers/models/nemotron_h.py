"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention, an MLP or experts, and no more.

Attention has no positions, and the MLPs have no gate.
"""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from samebit.workers.graph.scope import Nonlinearity, Scope, activate
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import GgufModel
from samebit.workers.models.config import Config, Positive, Size, activation_named
from samebit.workers.models.deepseek_v3 import (
    DeepseekMoe,
    experts_from_gguf,
    require_sigmoid_routing,
)
from samebit.workers.models.heads import Purpose
from samebit.workers.models.llama import Llama
from samebit.workers.models.mamba import Mamba, mamba_from_gguf, require_unlimited_steps

_Kind = Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"]
_LETTERS: Mapping[_Kind, str] = dict(
    mamba="M", linear_attention="M", attention="*", full_attention="*", mlp="-", moe="E"
)


class NemotronH(DeepseekMoe, kw_only=True):
    model_type: ClassVar[str] = "nemotron_h"
    class_prefix: ClassVar[str] = "NemotronH"
    embedding_name: ClassVar[str] = "embeddings"
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        Llama.unfollowed, attention_bias=False, sliding_window=None
    )
    tensor_aliases: ClassVar[Mapping[str, str]] = {r"^backbone\.": ""}

    vocab_size: Size = 131072
    intermediate_size: Size = 21504
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    pad_token_id: int | None = 0
    layer_norm_epsilon: float = 1e-5
    hybrid_override_pattern: Annotated[str, Meta(pattern=r"^[ME*-]+\Z")] = "ME*-"
    mlp_hidden_act: str = "relu2"
    mamba_hidden_act: str = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: Size = 64
    n_groups: Size = 8
    ssm_state_size: Size = 128
    conv_kernel: Size = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    n_group: Size = 1
    topk_group: Size = 1
    routed_scaling_factor: Positive = 1.0
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    # Other spellings, which `resolve` folds into the fields above.
    layers_block_type: list[_Kind] | None = None
    layer_types: list[_Kind] | None = None  # type: ignore[assignment]
    mamba_n_groups: Size | None = None
    mamba_d_conv: Size | None = None
    mamba_conv_bias: bool | None = None

    def states(self, m: Scope) -> Value:
        h = m.embed("embeddings", self.vocab_size, self.hidden_size)
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"layers.{i}"), h, i)
        return self.norm(m, "norm_f", h)

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        x, m = self.norm(m, "norm", h), m.at("mixer")
        match self.hybrid_override_pattern[i]:
            case "M":
                activation = activation_named(self.mamba_hidden_act)
                return h + self.mamba(m, x, activation, self.layer_norm_epsilon)
            case "*":
                return h + self.attention(m, x, i)
            case "-":
                return h + self.plain_mlp(m, x, self.intermediate_size)
        shared = self.plain_mlp(m.at("shared_experts"), x, self.moe_shared_expert_intermediate_size)
        return h + self.mixture(m, x) + shared

    def mixture(self, m: Scope, x: Value) -> Value:
        choices = self.choose(m, m.router("gate", x, self.n_routed_experts))
        latent, width = self.moe_latent_size, self.moe_intermediate_size
        y = m.linear("fc1_latent_proj", x, latent, self.mlp_bias) if latent else x
        y = m.experts("experts", y, choices, width, self.nonlinearity, gated=False)
        return m.linear("fc2_latent_proj", y, x.width, self.mlp_bias) if latent else y

    def plain_mlp(self, m: Scope, x: Value, width: int) -> Value:
        y = activate(m.linear("up_proj", x, width, self.mlp_bias), self.nonlinearity)
        return m.linear("down_proj", y, x.width, self.mlp_bias)

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.rms_norm(name, x, self.layer_norm_epsilon)

    def rope(self, i: int) -> None:
        return None

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        require_unlimited_steps(config)
        require_unlimited_steps(config, "mamba_dt_limit")
        if kinds := self.layer_types or self.layers_block_type:
            self.hybrid_override_pattern = "".join(_LETTERS[kind] for kind in kinds)
        self.num_hidden_layers = len(self.hybrid_override_pattern)
        self.n_groups = self.mamba_n_groups or self.n_groups
        self.conv_kernel = self.mamba_d_conv or self.conv_kernel
        if self.mamba_conv_bias is not None:
            self.use_conv_bias = self.mamba_conv_bias
        self.layers_block_type = self.mamba_n_groups = self.mamba_d_conv = None
        self.mamba_conv_bias = None
        super().resolve({}, max_model_len)  # which reads only rotary settings from a config

    def unused_tensors(self, purpose: Purpose) -> str:
        return r"mtp\..*"

    @property
    def mamba(self) -> Mamba:
        return Mamba(
            num_heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            num_groups=self.n_groups,
            state_size=self.ssm_state_size,
            num_taps=self.conv_kernel,
            conv_bias=self.use_conv_bias,
            bias=self.use_bias,
        )

    @property
    def nonlinearity(self) -> Nonlinearity:
        return "relu2" if self.mlp_hidden_act == "relu2" else activation_named(self.mlp_hidden_act)


def _from_gguf(file: GgufModel) -> Config:
    require_sigmoid_routing(file)
    mamba = mamba_from_gguf(file, "mixer")
    config = experts_from_gguf(file, "nemotron_h")
    file.unpair_rotary_rows()
    file.rename(_GGUF_NAMES)
    if file.num_experts:
        config["moe_shared_expert_intermediate_size"] = file.width(
            "expert_shared_feed_forward_length"
        )
        config["moe_latent_size"] = file.width("moe_latent_size") or None
    else:
        del config["moe_intermediate_size"]
    letters = {"ssm_in": "M", "attn_output": "*", "ffn_gate_inp": "E"}
    pattern = (
        next((x for name, x in letters.items() if file.has(f"blk.{i}.{name}.weight")), "-")
        for i in file.layers
    )
    eps = config.pop("rms_norm_eps") or file.typed("attention.layer_norm_epsilon", float)
    return config | {
        "hybrid_override_pattern": "".join(pattern),
        "layer_norm_epsilon": eps,
        "mlp_bias": file.has_in_layers("ffn_down.bias", "ffn_down_shexp.bias"),
        "mamba_num_heads": mamba.num_heads,
        "mamba_head_dim": mamba.head_dim,
        "n_groups": mamba.num_groups,
        "ssm_state_size": mamba.state_size,
        "conv_kernel": mamba.num_taps,
        "use_conv_bias": mamba.conv_bias,
        "use_bias": mamba.bias,
    }


_GGUF_NAMES = {
    "token_embd": "embeddings",
    "output_norm": "norm_f",
    "attn_norm": "norm",
    **{f"attn_{x}": f"mixer.{x}_proj" for x in "qkv"},
    "attn_output": "mixer.o_proj",
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    **{f"ffn_{x}": f"mixer.{x}_proj" for x in ("up", "down")},
    **{f"ffn_{x}_exps": f"mixer.experts.{x}_proj" for x in ("up", "down")},
    **{f"ffn_{x}_shexp": f"mixer.shared_experts.{x}_proj" for x in ("up", "down")},
}
GGUF = dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _from_gguf)
