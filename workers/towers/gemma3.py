"""Gemma 3: SigLIP reads an image squeezed into a square, and each block of patches is averaged."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from samebit.kernels.dtypes import HostArray
from samebit.workers.graph.scope import IMAGE_EMBEDDINGS, Scope, mean_rows
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Config, Count, Positive, Size
from samebit.workers.models.model import Model
from samebit.workers.protocol import CheckpointError
from samebit.workers.towers.gemma import require_gemma
from samebit.workers.towers.siglip import Siglip
from samebit.workers.towers.tower import Cut, Resample, Tower

if TYPE_CHECKING:
    from PIL.Image import Image


class _Size(Struct, frozen=True):
    height: Size
    width: Size


class _Resizing(Struct, kw_only=True):
    do_resize: Literal[True] = True
    size: _Size = _Size(224, 224)
    resample: Resample = 2
    do_pan_and_scan: bool = False  # whether crops of a long image follow it
    pan_and_scan_min_crop_size: Size = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(gt=0, le=64)] = 4
    pan_and_scan_min_ratio_to_activate: Positive = 1.2


class Gemma3Tower(Tower, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("gemma3",)
    tensors: ClassVar[str] = r"(vision_tower(?!\.head\.)|multi_modal_projector)\..*"
    tensor_aliases: ClassVar[Mapping[str, str]] = {
        r"\.vision_model\.": ".",
        r"_projection_weight$": "_projection.weight",
    }
    marker: ClassVar[str] = "<start_of_image>"
    resizing: ClassVar[type[Struct]] = _Resizing

    vision_config: Siglip = field(default_factory=Siglip)
    image_token_id: Count = field(default=262144, name="image_token_index")
    mm_tokens_per_image: Size = 256

    def rows(self, m: Scope) -> dict[str, Value]:
        x = mean_rows(self.vision_config.states(m.at("vision_tower")), self.block_side**2)
        m = m.at("multi_modal_projector")
        x = m.rms_norm("mm_soft_emb_norm", x, self.vision_config.layer_norm_eps, offset=1)
        x = m.linear("mm_input_projection", x, self.text_width, transposed=True)
        return {IMAGE_EMBEDDINGS: x}

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        return self.vision_config.inputs(self.patches(pixels), self.patch_places(pixels))

    def cut(self, image: "Image", resizing: _Resizing) -> Cut:
        side = self.fixed_side
        if resizing.size != _Size(side, side):
            raise ValueError(f"size must be that of the tower's tiles, {side} by {side}")
        placeholders = "<image_soft_token>" * self.mm_tokens_per_image
        text = f"\n\n{self.marker}{placeholders}<end_of_image>\n\n"
        if crops := _crops(image, resizing):
            more = " ".join([text] * len(crops))
            text = f"Here is the original image {text} and here are some crops to help you see "
            text += f"better {more}"
        return Cut([each.resize((side, side), resizing.resample) for each in (image, *crops)], text)

    @classmethod
    def processor_settings(cls, stored: Config) -> Config:
        """transformers' processor lays its own defaults for crops over the stored ones."""
        return {key: value for key, value in stored.items() if "pan_and_scan" not in key}

    def resolve(self, config: Config, text: Model) -> None:
        self.sees_ahead_in = "all"
        require_gemma(text)
        side = self.fixed_side
        if not self.block_side or self.num_tokens(side, side) != self.mm_tokens_per_image:
            raise CheckpointError(
                "config.json: the tower's patches do not make mm_tokens_per_image equal squares"
            )

    @property
    def patch_size(self) -> int:
        return self.vision_config.patch_size

    @property
    def block_side(self) -> int:
        return self.vision_config.side // math.isqrt(self.mm_tokens_per_image)

    @property
    def fixed_side(self) -> int:
        return self.vision_config.image_size


def _crops(image: "Image", resizing: _Resizing) -> list["Image"]:
    (short, long), least = sorted(image.size), resizing.pan_and_scan_min_crop_size
    if not resizing.do_pan_and_scan or long / short < resizing.pan_and_scan_min_ratio_to_activate:
        return []
    count = max(min(math.floor(long / short + 0.5), long // least), 2)
    count = min(count, resizing.pan_and_scan_max_num_crops)
    if min(length := -(-long // count), short) < least:
        return []
    edges = [(start, min(start + length, long)) for start in range(0, long, length)]
    if image.width >= image.height:
        return [image.crop((start, 0, stop, short)) for start, stop in edges]
    return [image.crop((0, start, short, stop)) for start, stop in edges]
