"""Qwen3.5: three layers of the gated delta rule to each one of gated attention.

The larger models have a mixture of experts for each MLP, with one more that every token uses.
"""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar, Literal

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Routing, StateHeads
from samebit.kernels.rotary import Rotary
from samebit.workers.graph.scope import Scope, activate, rotate
from samebit.workers.graph.values import Value
from samebit.workers.loading.gguf.model import (
    GgufModel,
    less_one,
    log_rates,
    require_size,
    unsqueezed,
)
from samebit.workers.loading.tensors import Tensor, picked_rows
from samebit.workers.models.config import Config, Size, require_one_a_layer
from samebit.workers.models.heads import Purpose
from samebit.workers.models.llama import Llama, llama_from_gguf
from samebit.workers.models.qwen2_moe import qwen_experts_from_gguf, shared_expert
from samebit.workers.models.rope import read_rotary, rope_settings

_LayerType = Literal["linear_attention", "full_attention"]


class Qwen3_5(Llama, kw_only=True):
    model_type: ClassVar[str] = "qwen3_5_text"
    class_prefix: ClassVar[str] = "Qwen3_5"
    unfollowed: ClassVar[Mapping[str, object]] = dict(
        Llama.unfollowed, attn_output_gate=True, mlp_only_layers=[], output_gate_type="swish"
    )
    draft_aliases: ClassVar[Mapping[str, str] | None] = {
        r"^mtp\.layers\.0\.": "",
        r"^mtp\.fc\.": "eh_proj.",
        r"^mtp\.pre_fc_norm_embedding\.": "enorm.",
        r"^mtp\.pre_fc_norm_hidden\.": "hnorm.",
        r"^mtp\.norm\.": "shared_head.norm.",
    }

    vocab_size: Size = 248_320
    intermediate_size: Size = 12288
    num_attention_heads: Size = 16
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32768
    linear_conv_kernel_dim: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    full_attention_interval: Size = 4
    layer_types: list[_LayerType] | None = None  # type: ignore[assignment]

    def layer(self, m: Scope, h: Value, i: int) -> Value:
        x = self.norm(m, "input_layernorm", h)
        kinds = [*(self.layer_types or ()), "full_attention"]  # the last is the draft layer's
        if kinds[i] == "linear_attention":
            h = h + self.delta_net(m.at("linear_attn"), x)
        else:
            h = h + self.attention(m.at("self_attn"), x, i)
        return h + self.mlp(m, self.norm(m, "post_attention_layernorm", h))

    def delta_net(self, m: Scope, x: Value) -> Value:
        heads = self.delta_heads
        *qkv, z = self.delta_qkvz(m, x)
        qkv = m.conv("conv1d", qkv, self.linear_conv_kernel_dim, self.activation)
        y = m.delta_rule(qkv, self.delta_gates(m, x), heads)
        y = m.rms_norm("norm", y, self.rms_norm_eps, width=heads.value_dim)
        return m.linear("out_proj", y * activate(z, "silu"), x.width)

    def delta_qkvz(self, m: Scope, x: Value) -> list[Value]:
        widths, groups = self.delta_heads.widths, self.linear_num_key_heads
        qkv = m.linears("in_proj_qkv", x, widths, groups=groups)
        return qkv + m.linears("in_proj_z", x, widths[2:], groups=groups)

    def delta_gates(self, m: Scope, x: Value) -> list[Value]:
        widths, groups = [self.linear_num_value_heads] * 2, self.linear_num_key_heads
        return m.linears(("in_proj_a", "in_proj_b"), x, widths, groups=groups)

    def attention(self, m: Scope, x: Value, i: int) -> Value:
        heads, bias = self.heads, self.attention_bias
        count, groups, size = heads
        q, gate = m.head_parts("q_proj", x, count, (size, size), bias, groups=groups)
        k, v = m.linears(("k_proj", "v_proj"), x, heads.widths[1:], bias, groups=groups)
        q = rotate(self.norm(m, "q_norm", q, heads.head_dim), self.rope(i))
        k = rotate(self.norm(m, "k_norm", k, heads.head_dim), self.rope(i))
        a = m.attention(q, k, v, heads, rounded=False)
        return m.linear("o_proj", a * activate(gate, "sigmoid"), x.width, bias)

    def mlp(self, m: Scope, x: Value) -> Value:
        return m.at("mlp").gated_mlp(x, self.intermediate_size, self.activation)

    def norm(self, m: Scope, name: str, x: Value, width: int = 0) -> Value:
        return m.rms_norm(name, x, self.rms_norm_eps, width=width, offset=1)

    def resolve(self, config: Config, max_model_len: int | None) -> None:
        layers, interval = range(self.num_hidden_layers), self.full_attention_interval
        kinds = self.layer_types or [
            "linear_attention" if (i + 1) % interval else "full_attention" for i in layers
        ]
        require_one_a_layer("layer_types", kinds, len(layers))
        super().resolve(config, max_model_len)
        self.layer_types, self.full_attention_interval = kinds, 4

    def read_rotary(self, config: Config, max_model_len: int | None) -> Rotary:
        given, config = rope_settings(config), {"partial_rotary_factor": 0.25} | config
        theta, trained = config.get("rope_theta", self.default_theta), self.max_position_embeddings
        return read_rotary(config, given, theta, trained, max_model_len, partial=True)

    def unused_tensors(self, purpose: Purpose) -> str:
        return super().unused_tensors(purpose) + r"|(mtp|visual)\..*"

    @property
    def delta_heads(self) -> StateHeads:
        return StateHeads(
            self.linear_num_key_heads,
            self.linear_num_value_heads,
            self.linear_key_head_dim,
            self.linear_value_head_dim,
        )


class Qwen3_5Moe(Qwen3_5, kw_only=True):
    model_type: ClassVar[str] = "qwen3_5_moe_text"
    class_prefix: ClassVar[str] = "Qwen3_5Moe"

    hidden_size: Size = 2048
    num_hidden_layers: Size = 40
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512

    def mlp(self, m: Scope, x: Value) -> Value:
        m, activation = m.at("mlp"), self.activation
        choices = m.route(m.router("gate", x, self.num_experts), self.routing)
        routed = m.experts("experts", x, choices, self.moe_intermediate_size, activation)
        return routed + shared_expert(m, x, self.shared_expert_intermediate_size, activation)

    @property
    def routing(self) -> Routing:
        return Routing(self.num_experts_per_tok)


# From GGUF files


def delta_net_from_gguf(file: GgufModel, model_type: str) -> Config:
    key_heads, value_heads, width = file.ssm_heads()
    config = llama_from_gguf(file, model_type, query_parts=2)  # each with its gate
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    file.rename(_GGUF_NAMES)
    file.restore(r"(?!ssm).*norm\.weight", less_one)
    file.restore(r"ssm_conv1d\.weight", unsqueezed)
    file.restore("ssm_a", log_rates)
    is_linear = [file.has(f"blk.{i}.ssm_conv1d.weight") for i in file.layers]
    return config | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_linear],
        "linear_conv_kernel_dim": file.get("ssm.conv_kernel", 0),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file.get("ssm.state_size", 0),
        "linear_value_head_dim": width // value_heads,
    }


def _from_gguf(file: GgufModel) -> Config:
    config = delta_net_from_gguf(file, "qwen3_5_text")
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    _restore_order(file, StateHeads(*(config[f"linear_{name}"] for name in sizes)))
    return config


def _moe_from_gguf(file: GgufModel) -> Config:
    config = _from_gguf(file) | qwen_experts_from_gguf(file)
    del config["intermediate_size"]
    return config | {"model_type": "qwen3_5_moe_text"}


def _restore_order(file: GgufModel, sizes: StateHeads) -> None:
    """In a model, the value heads that share a key are neighbours. A file has the first value
    head of every key, then the second of every key, and so on. Newer files also join matrices.
    """
    # Where the file has each of the model's heads, values, and queries, keys and values.
    heads = np.arange(sizes.num_value_heads).reshape(-1, sizes.num_key_heads).T.ravel()
    values = (heads[:, None] * sizes.value_dim + np.arange(sizes.value_dim)).ravel()
    keys = 2 * sizes.num_key_heads * sizes.key_dim
    qkv = np.concatenate([np.arange(keys), keys + values])

    def in_order(rows: HostArray, tensor: Tensor) -> Tensor:
        require_size(tensor, 0, len(rows))
        return picked_rows(tensor, rows)

    def columns_in_order(out: Tensor) -> Tensor:
        if require_size(out, 1, len(values)) and (np.diff(values) == 1).all():
            return out
        if out.format:  # blocks stay as they are, and the matmul reorders its input
            return out.view(out.read, column_order=np.argsort(values).astype(np.int32))
        return out.view(lambda a, b, dtype: out.read(a, b, dtype).take(values, axis=1))

    for i in file.layers:
        file.split(i, "attn_qkv_gate", {"attn_qkv": len(qkv), "attn_gate": len(values)})
        file.split(i, "ssm_beta_alpha", {"ssm_beta": len(heads), "ssm_alpha": len(heads)})
    file.restore(r"(attn_qkv|ssm_conv1d)\.weight", partial(in_order, qkv))
    file.restore(r"attn_gate\.weight", partial(in_order, values))
    file.restore(r"ssm_(alpha\.weight|beta\.weight|dt\.bias|a)", partial(in_order, heads))
    file.restore(r"ssm_out\.weight", columns_in_order)


_GGUF_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
GGUF = {"qwen35": _from_gguf, "qwen35moe": _moe_from_gguf}
