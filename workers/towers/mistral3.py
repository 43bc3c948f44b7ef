"""Mistral 3: Pixtral reads a whole image in its own shape, and a token ends each row of it."""

import math
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from msgspec import Struct, field

from samebit.kernels.dtypes import HostArray
from samebit.kernels.rotary import Rotary, RotaryTable
from samebit.workers.graph.scope import (
    IMAGE_EMBEDDINGS,
    Heads,
    Scope,
    activate,
    merge_rows,
    rotate_rows,
)
from samebit.workers.graph.values import Input, Value, Weight
from samebit.workers.loading.tensors import Tensor, regrouped
from samebit.workers.models.config import Config, Count, Size, activation_named
from samebit.workers.models.llama import QKV, Llama
from samebit.workers.models.model import Model
from samebit.workers.protocol import CheckpointError
from samebit.workers.towers.axial import axial_angles, read_axial
from samebit.workers.towers.tower import CLIP_SCALE, Cut, Resample, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

_EPS = 1e-5
_MERGER = "patch_merger.merging_layer"


class _Edge(Struct, frozen=True):
    longest_edge: Size


class _Resizing(Struct, kw_only=True):
    do_resize: Literal[True] = True
    do_center_crop: Literal[False] = False
    size: _Edge = _Edge(1024)
    resample: Resample = 3


class _Pixtral(Struct, kw_only=True):
    model_type: Literal["pixtral"] = "pixtral"
    hidden_size: Size = 1024
    intermediate_size: Size = 4096
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 16
    patch_size: Size = 16
    hidden_act: str = "gelu"

    def states(self, m: Scope) -> Value:
        patches = Input(name="patches", width=3 * self.patch_size**2)
        angles = Input(name="angles", width=self.heads.head_dim)
        h = m.rms_norm("ln_pre", m.linear("patch_conv", patches, self.hidden_size), _EPS)
        for i in range(self.num_hidden_layers):
            h = self.layer(m.at(f"transformer.layers.{i}"), h, angles)
        return h

    def layer(self, m: Scope, h: Value, angles: Value) -> Value:
        q, k, v = m.at("attention").linears(QKV, m.rms_norm("attention_norm", h, _EPS), self.heads)
        a = m.attention(rotate_rows(q, angles), rotate_rows(k, angles), v, self.heads, causal=False)
        h = h + m.linear("attention.o_proj", a, h.width)
        x, activation = m.rms_norm("ffn_norm", h, _EPS), activation_named(self.hidden_act)
        return h + m.at("feed_forward").gated_mlp(x, self.intermediate_size, activation)

    @property
    def heads(self) -> Heads:
        count = self.num_attention_heads
        return Heads(count, count, self.hidden_size // count)


class Mistral3(Tower, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("mistral3",)
    tensors: ClassVar[str] = r"(vision_tower|multi_modal_projector)\..*"
    marker: ClassVar[str] = "[IMG]"
    resizing: ClassVar[type[Struct]] = _Resizing

    vision_config: _Pixtral
    image_token_id: Count = field(default=10, name="image_token_index")
    spatial_merge_size: Size = 2
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = False
    vision_feature_layer: Literal[-1] = -1
    # Set by `resolve`
    rotary: Rotary = field(default=Rotary(), name="_rotary")
    text_eps: float = field(default=0.0, name="_text_eps")

    def rows(self, m: Scope) -> dict[str, Value]:
        h, bias = self.vision_config.states(m.at("vision_tower")), self.multimodal_projector_bias
        m = m.at("multi_modal_projector")
        blocks = merge_rows(m.rms_norm("norm", h, self.text_eps), self.block_side**2)
        x = m.linear("linear_1", m.linear(_MERGER, blocks, h.width), self.text_width, bias)
        x = activate(x, activation_named(self.projector_hidden_act))
        return {IMAGE_EMBEDDINGS: m.linear("linear_2", x, self.text_width, bias)}

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        table = RotaryTable(self.rotary, self.vision_config.heads.head_dim)
        angles = axial_angles(table, self.patch_places(pixels), (np.s_[::2], np.s_[1::2]))
        return {"patches": self.patches(pixels), "angles": angles}

    def arranged(self, tensor: Tensor, weight: Weight) -> Tensor:
        """The merger's columns are stored feature by feature, and read patch by patch."""
        is_merger = weight.name.endswith(f"{_MERGER}.weight") and tensor.shape == weight.shape
        return regrouped(tensor, self.vision_config.hidden_size) if is_merger else tensor

    def cut(self, image: "Image", resizing: _Resizing) -> Cut:
        side, ratio = self.token_side, max(max(image.size) / resizing.size.longest_edge, 1)
        columns, rows = (-(-math.floor(length / ratio) // side) for length in image.size)
        if not columns or not rows:
            raise ValueError("its shorter side would be less than a pixel")
        text = "[IMG_BREAK]".join([self.marker * columns] * rows) + "[IMG_END]"
        return Cut([image.resize((columns * side, rows * side), resizing.resample)], text)

    def max_tokens(self, resizing: _Resizing) -> int:
        return (-(-resizing.size.longest_edge // self.token_side)) ** 2

    @classmethod
    def processor_settings(cls, stored: Config) -> Config:
        return CLIP_SCALE | stored

    def resolve(self, config: Config, text: Model) -> None:
        vision = self.vision_config
        self.rotary = read_axial(config["vision_config"], vision.hidden_size / vision.heads[0])
        if not isinstance(text, Llama):
            raise CheckpointError(f"its text model, {text.model_type}, has no rms_norm_eps")
        self.text_eps = text.rms_norm_eps

    @property
    def patch_size(self) -> int:
        return self.vision_config.patch_size

    @property
    def block_side(self) -> int:
        return self.spatial_merge_size
