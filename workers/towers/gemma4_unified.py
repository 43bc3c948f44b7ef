"""Gemma 4 12B has no layers for images: each token is a projection of its own square of pixels."""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from msgspec import Struct

from samebit.kernels.dtypes import HostArray
from samebit.workers.graph.scope import IMAGE_EMBEDDINGS, Scope
from samebit.workers.graph.values import GivenIds, Input, Value, Weight
from samebit.workers.loading.tensors import StoredTensor, Tensor
from samebit.workers.models.config import Positive, Size
from samebit.workers.towers.gemma import SizedByBudget

_EPS = 1e-5


class _Vision(Struct, kw_only=True):
    patch_size: Size = 16
    pooling_kernel_size: Size = 3
    mm_embed_dim: Size = 3840
    mm_posemb_size: Size = 1120
    rms_norm_eps: Positive = 1e-6


class Gemma4UnifiedTower(SizedByBudget, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4_unified",)
    tensors: ClassVar[str] = r"embed_vision\..*"
    tensor_aliases: ClassVar[Mapping[str, str]] = {
        r"^(vision_embedder|embed_vision\.multimodal_embedder)\.": "embed_vision.",
        r"pos_embedding$": "table.weight",
    }
    default_attention: ClassVar[str | None] = "vision"

    vision_config: _Vision

    def rows(self, m: Scope) -> dict[str, Value]:
        m, vision = m.at("embed_vision"), self.vision_config
        x = m.layer_norm("patch_ln1", Input(name="patches", width=3 * self.patch_size**2), _EPS)
        h = m.layer_norm("patch_ln2", m.linear("patch_dense", x, vision.mm_embed_dim, True), _EPS)
        for ids in (GivenIds("columns"), GivenIds("rows")):
            h = h + m.embed("table", 2 * self.num_places, h.width, ids)
        x = m.rms_norm(None, m.layer_norm("pos_norm", h, _EPS), vision.rms_norm_eps)
        return {IMAGE_EMBEDDINGS: m.linear("embedding_projection", x, self.text_width)}

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        patches, (rows, columns) = self.patches(pixels), self.patch_places(pixels)
        by_pixel = patches.transpose(0, 2, 3, 1)
        return {"patches": by_pixel, "columns": 2 * columns, "rows": 2 * rows + 1}

    def arranged(self, tensor: Tensor, weight: Weight) -> Tensor:
        """For each place, the table has an entry as a column and then one as a row."""
        is_table = tensor.shape == (self.num_places, 2, weight.shape[-1])
        if is_table and isinstance(tensor, StoredTensor):
            return replace(tensor, shape=(2 * self.num_places, weight.shape[-1]))
        return tensor

    @property
    def patch_size(self) -> int:
        return self.vision_config.patch_size * self.vision_config.pooling_kernel_size

    @property
    def block_side(self) -> int:
        return 1

    @property
    def num_places(self) -> int:
        return self.vision_config.mm_posemb_size
