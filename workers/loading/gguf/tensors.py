"""Gives a GGUF file's tensors transformers' names, and undoes what the converter did to them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.workers.loading.gguf.delta_net import DeltaNet
from samebit.workers.loading.gguf.header import Header
from samebit.workers.loading.gguf.keys import ROTARY_TENSORS, Config
from samebit.workers.loading.gguf.views import unsqueezed
from samebit.workers.loading.tensors import StoredTensor, Tensor
from samebit.workers.protocol import CheckpointError

# "#" stands for a layer's number. A name is a module's, or else one tensor's in full.
_LLAMA: Mapping[str, str] = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "blk.#.attn_norm": "layers.#.input_layernorm",
    "blk.#.attn_q": "layers.#.self_attn.q_proj",
    "blk.#.attn_k": "layers.#.self_attn.k_proj",
    "blk.#.attn_v": "layers.#.self_attn.v_proj",
    "blk.#.attn_q_norm": "layers.#.self_attn.q_norm",
    "blk.#.attn_k_norm": "layers.#.self_attn.k_norm",
    "blk.#.attn_output": "layers.#.self_attn.o_proj",
    "blk.#.ffn_norm": "layers.#.post_attention_layernorm",
    "blk.#.ffn_gate": "layers.#.mlp.gate_proj",
    "blk.#.ffn_up": "layers.#.mlp.up_proj",
    "blk.#.ffn_down": "layers.#.mlp.down_proj",
    "blk.#.ffn_gate_inp": "layers.#.mlp.gate",
    "blk.#.ffn_gate_exps": "layers.#.mlp.experts.gate_proj",
    "blk.#.ffn_up_exps": "layers.#.mlp.experts.up_proj",
    "blk.#.ffn_gate_up_exps": "layers.#.mlp.experts.gate_up_proj",
    "blk.#.ffn_down_exps": "layers.#.mlp.experts.down_proj",
}
_GEMMA: Mapping[str, str] = {
    **_LLAMA,
    "blk.#.post_attention_norm": "layers.#.post_attention_layernorm",
    "blk.#.ffn_norm": "layers.#.pre_feedforward_layernorm",
    "blk.#.post_ffw_norm": "layers.#.post_feedforward_layernorm",
}
_QWEN3_5: Mapping[str, str] = {
    **_LLAMA,
    "blk.#.post_attention_norm": "layers.#.post_attention_layernorm",
    "blk.#.ffn_gate_inp_shexp": "layers.#.mlp.shared_expert_gate",
    "blk.#.ffn_gate_shexp": "layers.#.mlp.shared_expert.gate_proj",
    "blk.#.ffn_up_shexp": "layers.#.mlp.shared_expert.up_proj",
    "blk.#.ffn_down_shexp": "layers.#.mlp.shared_expert.down_proj",
}
_DEEPSEEK: Mapping[str, str] = {
    **_LLAMA,
    "blk.#.post_attention_norm": "layers.#.post_attention_layernorm",
    "blk.#.attn_q_a": "layers.#.self_attn.q_a_proj",
    "blk.#.attn_q_a_norm": "layers.#.self_attn.q_a_layernorm",
    "blk.#.attn_q_b": "layers.#.self_attn.q_b_proj",
    "blk.#.attn_kv_a_mqa": "layers.#.self_attn.kv_a_proj_with_mqa",
    "blk.#.attn_kv_a_norm": "layers.#.self_attn.kv_a_layernorm",
    "blk.#.attn_kv_b": "layers.#.self_attn.kv_b_proj",  # in older files
    "blk.#.attn_k_b": "layers.#.self_attn.k_b_proj",
    "blk.#.attn_v_b": "layers.#.self_attn.v_b_proj",
    "blk.#.exp_probs_b.bias": "layers.#.mlp.gate.e_score_correction_bias",
    "blk.#.ffn_gate_shexp": "layers.#.mlp.shared_experts.gate_proj",
    "blk.#.ffn_up_shexp": "layers.#.mlp.shared_experts.up_proj",
    "blk.#.ffn_down_shexp": "layers.#.mlp.shared_experts.down_proj",
}
# By `general.architecture`, where they are not Llama's.
_NAMES: Mapping[str, Mapping[str, str]] = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "olmo2": _GEMMA,
    "gemma4": {
        **_GEMMA,
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "blk.#.inp_gate": "layers.#.per_layer_input_gate",
        "blk.#.proj": "layers.#.per_layer_projection",
        "blk.#.post_norm": "layers.#.post_per_layer_input_norm",
        "blk.#.layer_output_scale.weight": "layers.#.layer_scalar",
        "blk.#.ffn_gate_inp": "layers.#.router.proj",
        "blk.#.ffn_gate_exps": "layers.#.experts.gate_proj",
        "blk.#.ffn_up_exps": "layers.#.experts.up_proj",
        "blk.#.ffn_gate_up_exps": "layers.#.experts.gate_up_proj",
        "blk.#.ffn_down_exps": "layers.#.experts.down_proj",
        "blk.#.pre_ffw_norm_2": "layers.#.pre_feedforward_layernorm_2",
        "blk.#.post_ffw_norm_1": "layers.#.post_feedforward_layernorm_1",
        "blk.#.post_ffw_norm_2": "layers.#.post_feedforward_layernorm_2",
        "blk.#.ffn_gate_inp.scale": "layers.#.router.scale",
        "blk.#.ffn_down_exps.scale": "layers.#.router.per_expert_scale",
    },
    "granitemoe": {
        **_LLAMA,
        "blk.#.ffn_gate_shexp": "layers.#.shared_mlp.gate_proj",
        "blk.#.ffn_up_shexp": "layers.#.shared_mlp.up_proj",
        "blk.#.ffn_down_shexp": "layers.#.shared_mlp.output_linear",
    },
    "phi3": {
        **_LLAMA,
        "blk.#.attn_qkv": "layers.#.self_attn.qkv_proj",
        "blk.#.ffn_up": "layers.#.mlp.gate_up_proj",
    },
    "deepseek2": _DEEPSEEK,
    "glm4moe": _DEEPSEEK,
    "gpt-oss": {
        **_LLAMA,
        "blk.#.attn_sinks.weight": "layers.#.self_attn.sinks",
        "blk.#.post_attention_norm": "layers.#.post_attention_layernorm",
        "blk.#.ffn_gate_inp": "layers.#.mlp.router",
    },
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "lfm2": {
        **_LLAMA,
        "token_embd_norm": "embedding_norm",
        "blk.#.attn_norm": "layers.#.operator_norm",
        "blk.#.attn_q_norm": "layers.#.self_attn.q_layernorm",
        "blk.#.attn_k_norm": "layers.#.self_attn.k_layernorm",
        "blk.#.attn_output": "layers.#.self_attn.out_proj",
        "blk.#.shortconv.conv": "layers.#.conv.conv",
        "blk.#.shortconv.in_proj": "layers.#.conv.in_proj",
        "blk.#.shortconv.out_proj": "layers.#.conv.out_proj",
        "blk.#.ffn_norm": "layers.#.ffn_norm",
        "blk.#.ffn_gate": "layers.#.feed_forward.w1",
        "blk.#.ffn_down": "layers.#.feed_forward.w2",
        "blk.#.ffn_up": "layers.#.feed_forward.w3",
    },
    "gpt2": {
        "token_embd": "wte",
        "position_embd": "wpe",
        "output_norm": "ln_f",
        "output": "lm_head",
        "blk.#.attn_norm": "h.#.ln_1",
        "blk.#.attn_qkv": "h.#.attn.c_attn",
        "blk.#.attn_output": "h.#.attn.c_proj",
        "blk.#.ffn_norm": "h.#.ln_2",
        "blk.#.ffn_up": "h.#.mlp.c_fc",
        "blk.#.ffn_down": "h.#.mlp.c_proj",
    },
}
_INTERLEAVED_ROTARY = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe")
# With this many dimensions, a tensor has lost one of size 1. Files have the gate either way.
_SQUEEZED = {"shortconv.conv.weight": 2, "ffn_gate_inp_shexp.weight": 1}
_STACKED = re.compile(r"(_exps|attn_[kv]_b)\.")  # a matrix for each expert or head
_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.*)")
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*)\.(weight|bias)")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Interleaved(StoredTensor):
    """Queries or keys. In the file, the two rows of a head that turn together are neighbours."""

    head_dim: int

    def read_raw(self, start: int, stop: int) -> HostArray:
        size = self.head_dim
        first = start - start % size
        heads = super().read_raw(first, stop + -stop % size)
        halves = heads.reshape(-1, size // 2, 2, *heads.shape[1:]).swapaxes(1, 2)
        return halves.reshape(heads.shape)[start - first : stop - first]


@dataclass(frozen=True, eq=False, kw_only=True)
class _NormPlusOne(StoredTensor):
    """The converter has added the 1 that the family's equations add."""

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        return convert(super().read(start, stop, "float32") - np.float32(1), dtype)


def rename_tensors(header: Header, config: Config) -> dict[str, Tensor]:
    """One with a name that transformers lacks keeps it, and so is refused by that name."""
    architecture = header.metadata["general.architecture"]
    names = _NAMES.get(architecture, _LLAMA)
    delta_net = DeltaNet(config) if names is _QWEN3_5 else None
    num_blocks = header.metadata[f"{architecture}.block_count"]
    drafting = range(config.get("num_hidden_layers", num_blocks), num_blocks)
    tensors: dict[str, Tensor] = {}
    for name, tensor in header.tensors.items():
        block = _BLOCK.fullmatch(name)
        if name in ROTARY_TENSORS or (block and int(block[1]) in drafting):
            continue
        if tensor.format and len(tensor.shape) != 2 + bool(_STACKED.search(name)):
            raise CheckpointError(f"{name} is stored as {tensor.format}, but is not a matrix")
        if block and delta_net and (parts := delta_net.restore(block[2], tensor)):
            tensors |= {f"layers.{block[1]}.linear_attn.{own}": t for own, t in parts.items()}
            continue
        if block and (whole := names.get(f"blk.#.{block[2]}")):
            name = whole.replace("#", block[1])
        elif match := _NAME.fullmatch(name):
            layer, module, kind = match.groups()
            if known := names.get(module if layer is None else f"blk.#.{module}"):
                name = f"{known.replace('#', str(layer))}.{kind}"
            if architecture in _INTERLEAVED_ROTARY and module in ("attn_q", "attn_k"):
                tensor = _Interleaved(**vars(tensor), head_dim=config["head_dim"])
            elif architecture in _NORMS_PLUS_ONE and module.endswith("norm"):
                tensor = _NormPlusOne(**vars(tensor))
        is_squeezed = block and _SQUEEZED.get(block[2]) == len(tensor.shape)
        tensors[name] = unsqueezed(tensor) if is_squeezed else tensor
    return tensors
