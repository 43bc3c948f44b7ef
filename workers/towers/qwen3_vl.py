"""Qwen3-VL and Qwen3.5: a table of positions is stretched over the image.

Qwen3-VL also adds what some of its tower's layers give to the text's first layers (DeepStack).
"""

import math
from itertools import product
from typing import ClassVar

import numpy as np
from msgspec import field

from samebit.kernels.dtypes import HostArray
from samebit.workers.graph.scope import IMAGE_EMBEDDINGS, Scope, activate, after_layer, merge_rows
from samebit.workers.graph.values import GivenIds, Input, Value
from samebit.workers.models.config import Count, Size, activation_named
from samebit.workers.towers.qwen import EPS, QwenTower, QwenVision, Sections


class _Vision(QwenVision, kw_only=True):
    depth: Size = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    hidden_act: str = "gelu_pytorch_tanh"
    patch_size: Size = 16
    num_position_embeddings: Size = 2304
    deepstack_visual_indexes: tuple[Count, ...] = (8, 16, 24)

    def rows(self, m: Scope) -> dict[str, Value]:
        h, angles = self.embed(m, bias=True), Input(name="angles", width=self.head_dim)
        for i in range(4):  # the table's entries around a patch
            ids = GivenIds(f"near {i}")
            entry = m.embed("pos_embed", self.num_position_embeddings, h.width, ids)
            h = h + entry * Input(name=f"share {i}", width=1)
        count, rows = self.spatial_merge_size**2, dict[str, Value]()
        for i in range(self.depth):
            h = self.layer(m.at(f"blocks.{i}"), h, angles)
            if i in self.deepstack_visual_indexes:
                own = m.at(f"deepstack_merger_list.{self.deepstack_visual_indexes.index(i)}")
                x = own.layer_norm("norm", merge_rows(h, count), EPS)
                rows[after_layer(len(rows))] = self.merger(own, x)
        x = merge_rows(m.layer_norm("merger.norm", h, EPS), count)
        return rows | {IMAGE_EMBEDDINGS: self.merger(m.at("merger"), x)}

    def layer(self, m: Scope, h: Value, angles: Value) -> Value:
        h = h + self.attention(m.at("attn"), m.layer_norm("norm1", h, EPS), angles)
        x = m.linear("mlp.linear_fc1", m.layer_norm("norm2", h, EPS), self.intermediate_size, True)
        x = activate(x, activation_named(self.hidden_act))
        return h + m.linear("mlp.linear_fc2", x, h.width, bias=True)

    def merger(self, m: Scope, x: Value) -> Value:
        x = activate(m.linear("linear_fc1", x, x.width, bias=True), "gelu")
        return m.linear("linear_fc2", x, self.out_hidden_size, bias=True)


class Qwen3VL(QwenTower, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_vl", "qwen3_vl_moe")
    default_sections: ClassVar[Sections] = (24, 20, 20)

    vision_config: _Vision

    def rows(self, m: Scope) -> dict[str, Value]:
        return self.vision_config.rows(m.at("visual"))

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        inputs = super().inputs(pixels)
        side = math.isqrt(self.vision_config.num_position_embeddings)
        by_axis = (_neighbours(places, side) for places in self.patch_places(pixels))
        for i, ((row, down), (column, across)) in enumerate(product(*by_axis)):
            inputs |= {f"near {i}": row * side + column, f"share {i}": down * across}
        return inputs

    def share_pairs(self, sections: Sections, num_pairs: int) -> tuple[int, ...]:
        """The axes take turns, and time gets the pairs that the others leave."""
        return tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(num_pairs))


class _PlainVision(_Vision, kw_only=True):
    deepstack_visual_indexes: tuple[Count, ...] = field(default=(), name="_no_deepstack")


class Qwen3_5(Qwen3VL, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_5", "qwen3_5_moe")
    default_sections: ClassVar[Sections] = (11, 11, 10)

    vision_config: _PlainVision
    image_token_id: Count = 248056


def _neighbours(places: HostArray, side: int) -> list[tuple[HostArray, HostArray]]:
    """Returns the table's entry before each place and the one after, each with its share.

    The first and last places meet the table's ends. Each step is one float32 operation, so every
    machine gets the same bits.
    """
    at = places.astype(np.float32) * np.float32(side - 1) / np.float32(max(places.max(), 1))
    before, beyond = at.astype(np.int32), at - np.floor(at)
    return [(before, 1 - beyond), (np.minimum(before + 1, side - 1), beyond)]
