"""Gemma 4: an image in its own shape, scaled to a budget of tokens, which are averaged blocks."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

import numpy as np
from msgspec import Struct, field

from samebit.kernels.dtypes import HostArray
from samebit.kernels.rotary import Rotary, RotaryTable
from samebit.workers.graph.scope import (
    IMAGE_EMBEDDINGS,
    Heads,
    Scope,
    activate,
    mean_rows,
    rotate_rows,
)
from samebit.workers.graph.values import GivenIds, Input, Value, Weight
from samebit.workers.loading.tensors import StoredTensor, Tensor, picked_rows
from samebit.workers.models.config import Config, Positive, Size, activation_named
from samebit.workers.models.llama import QKV
from samebit.workers.models.model import Model
from samebit.workers.towers.axial import axial_angles, read_axial
from samebit.workers.towers.gemma import SizedByBudget

_TURNED = tuple(f"{x}_{part}.weight" for x in "qk" for part in ("proj.linear", "norm"))


class _Vision(Struct, kw_only=True):
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    num_hidden_layers: Size = 16
    num_attention_heads: Size = 12
    num_key_value_heads: Size = 12
    head_dim: Size = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: Positive = 1e-6
    pooling_kernel_size: Size = 3
    patch_size: Size = 16
    position_embedding_size: Size = 10240
    use_clipped_linears: bool = False
    standardize: bool = False

    def rows(self, m: Scope) -> Value:
        patches = Input(name="patches", width=3 * self.patch_size**2)
        h = m.linear("patch_embedder.input_proj", patches, self.hidden_size)
        for ids in (GivenIds("columns"), GivenIds("rows")):
            h = h + m.embed("patch_embedder.table", 2 * self.position_embedding_size, h.width, ids)
        angles = Input(name="angles", width=self.head_dim)
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"encoder.layers.{i}"), h, angles)
        h = mean_rows(h, self.pooling_kernel_size**2) * math.sqrt(h.width)
        return m.times_vector("std_scale", m.biased("std_bias", h)) if self.standardize else h

    def layer(self, m: Scope, h: Value, angles: Value) -> Value:
        eps = self.rms_norm_eps
        a = self.attention(m.at("self_attn"), m.rms_norm("input_layernorm", h, eps), angles)
        h = h + m.rms_norm("post_attention_layernorm", a, eps)
        x, width = m.rms_norm("pre_feedforward_layernorm", h, eps), self.intermediate_size
        gate, up = (self.linear(m.at(f"mlp.{name}_proj"), x, width) for name in ("gate", "up"))
        x = activate(gate, activation_named(self.hidden_activation)) * up
        y = self.linear(m.at("mlp.down_proj"), x, h.width)
        return h + m.rms_norm("post_feedforward_layernorm", y, eps)

    def attention(self, m: Scope, x: Value, angles: Value) -> Value:
        heads = Heads(self.num_attention_heads, self.num_key_value_heads, self.head_dim)
        q, k, v = (
            m.rms_norm(norm, self.linear(m.at(name), x, n), self.rms_norm_eps, width=self.head_dim)
            for name, n, norm in zip(QKV, heads.widths, ("q_norm", "k_norm", None), strict=True)
        )
        q, k = rotate_rows(q, angles), rotate_rows(k, angles)
        a = m.attention(q, k, v, heads, scale=1, causal=False, rounded=not self.use_clipped_linears)
        return self.linear(m.at("o_proj"), a, x.width)

    def linear(self, m: Scope, x: Value, width: int) -> Value:
        if not self.use_clipped_linears:
            return m.linear("linear", x, width)
        return _clipped(m, "output", m.linear("linear", _clipped(m, "input", x), width))


def _clipped(m: Scope, name: str, x: Value) -> Value:
    """Adds what `x` lacks of its minimum, and takes off what it has above its maximum."""
    raised = m.biased(f"{name}_min", x * -1, "relu", plus=x)
    return m.biased(f"{name}_max", x, "relu", times=-1.0, plus=raised)


class Gemma4Tower(SizedByBudget, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    tensors: ClassVar[str] = r"(vision_tower|embed_vision)\..*"
    tensor_aliases: ClassVar[Mapping[str, str]] = {r"position_embedding_table$": "table.weight"}

    vision_config: _Vision
    rotary: Rotary = field(default=Rotary(), name="_rotary")  # set by `resolve`

    def rows(self, m: Scope) -> dict[str, Value]:
        vision = self.vision_config
        x = m.rms_norm(None, vision.rows(m.at("vision_tower")), vision.rms_norm_eps)
        return {IMAGE_EMBEDDINGS: m.linear("embed_vision.embedding_projection", x, self.text_width)}

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        vision, (rows, columns) = self.vision_config, self.patch_places(pixels)
        table = RotaryTable(self.rotary, vision.head_dim // 2)
        return {
            "patches": 2 * (self.patches(pixels).transpose(0, 2, 3, 1) - np.float32(0.5)),
            "angles": axial_angles(table, (columns, rows), (np.s_[:], np.s_[:])),
            "columns": columns,
            "rows": rows + vision.position_embedding_size,
        }

    def arranged(self, tensor: Tensor, weight: Weight) -> Tensor:
        name, shape = weight.name, weight.shape
        if isinstance(tensor, StoredTensor) and tensor.shape == (2, shape[0] // 2, *shape[1:]):
            return replace(tensor, shape=shape)  # the table for columns, then the one for rows
        if isinstance(tensor, StoredTensor) and tensor.shape in ((), (1,)):  # one for all columns
            tensor = picked_rows(replace(tensor, shape=(1,)), np.zeros(shape[0], int))
        if name.endswith(("_max", "std_bias")):  # they are subtracted
            return tensor.view(lambda start, stop, _: -tensor.read(start, stop, "float32"))
        if name.endswith(_TURNED) and tensor.shape == shape:
            # Each half of a head turns by itself. With its middle quarters swapped, a head turns
            # as one, and the products of queries and keys stay the same.
            quarters = np.arange(shape[0]).reshape(-1, 2, 2, self.vision_config.head_dim // 4)
            return picked_rows(tensor, quarters.swapaxes(1, 2).ravel())
        return tensor

    def resolve(self, config: Config, text: Model) -> None:
        super().resolve(config, text)
        given = {"rope_theta": 100.0} | config["vision_config"]
        self.rotary = read_axial(given, self.vision_config.head_dim)

    @property
    def patch_size(self) -> int:
        return self.vision_config.patch_size

    @property
    def block_side(self) -> int:
        return self.vision_config.pooling_kernel_size

    @property
    def num_places(self) -> int:
        return self.vision_config.position_embedding_size
