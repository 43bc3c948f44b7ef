"""Qwen2.5-VL: most layers attend within square windows, so the patches go window by window."""

from typing import ClassVar

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.workers.graph.scope import IMAGE_EMBEDDINGS, Scope, activate, merge_rows, pick_rows
from samebit.workers.graph.values import GivenIds, Input, Value
from samebit.workers.models.config import Config, Count, Size, activation_named
from samebit.workers.models.model import Model
from samebit.workers.protocol import CheckpointError
from samebit.workers.towers.qwen import EPS, QwenTower, QwenVision, Sections


class _Vision(QwenVision, kw_only=True):
    depth: Size = 32
    hidden_size: Size = 3584
    intermediate_size: Size = 3420
    hidden_act: str = "silu"
    patch_size: Size = 14
    window_size: Size = 112  # in pixels
    fullatt_block_indexes: tuple[Count, ...] = (7, 15, 23, 31)

    def rows(self, m: Scope) -> Value:
        h, angles = self.embed(m, bias=False), Input(name="angles", width=self.head_dim)
        for i in range(self.depth):
            within = None if i in self.fullatt_block_indexes else GivenIds("windows")
            h = self.layer(m.at(f"blocks.{i}"), h, angles, within)
        h = m.rms_norm("merger.ln_q", pick_rows(h, GivenIds("by block")), EPS)
        x = merge_rows(h, self.spatial_merge_size**2)
        x = activate(m.linear("merger.mlp.0", x, x.width, bias=True), "gelu")
        return m.linear("merger.mlp.2", x, self.out_hidden_size, bias=True)

    def layer(self, m: Scope, h: Value, angles: Value, within: GivenIds | None) -> Value:
        h = h + self.attention(m.at("attn"), m.rms_norm("norm1", h, EPS), angles, within)
        x, activation = m.rms_norm("norm2", h, EPS), activation_named(self.hidden_act)
        return h + m.at("mlp").gated_mlp(x, self.intermediate_size, activation, bias=True)


class Qwen2_5VL(QwenTower, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("qwen2_5_vl",)
    default_sections: ClassVar[Sections] = (16, 24, 24)

    vision_config: _Vision

    def rows(self, m: Scope) -> dict[str, Value]:
        return {IMAGE_EMBEDDINGS: self.vision_config.rows(m.at("visual"))}

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        side = self.vision_config.window_size // self.token_side * self.block_side  # in patches
        rows, columns = (places // side for places in self.patch_places(pixels))
        windows = rows * (columns.max() + 1) + columns
        order = np.argsort(windows, kind="stable")
        by_block = super().inputs(pixels) | {"windows": windows}
        by_window = {name: values[order] for name, values in by_block.items()}
        return by_window | {"by block": np.argsort(order).astype(np.int32)}

    def share_pairs(self, sections: Sections, num_pairs: int) -> tuple[int, ...]:
        if sum(sections) != num_pairs:
            raise CheckpointError(f"config.json: mrope_section does not add up to {num_pairs}")
        return tuple(axis for axis, count in enumerate(sections) for _ in range(count))

    def resolve(self, config: Config, text: Model) -> None:
        super().resolve(config, text)
        if self.vision_config.window_size < self.token_side:
            raise CheckpointError("config.json: window_size is less than a token's side")
