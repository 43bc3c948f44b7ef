"""What Qwen's towers share: an image in its own shape, a rotary by row and column, and M-RoPE."""

import math
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, Struct, field

from samebit.kernels.dtypes import HostArray
from samebit.kernels.rotary import Rotary, RotaryTable
from samebit.workers.graph.scope import Heads, Scope, rotate_rows
from samebit.workers.graph.values import GivenIds, Input, Value
from samebit.workers.models import text_config
from samebit.workers.models.config import Config, Count, Size, parse
from samebit.workers.models.llama import Llama
from samebit.workers.models.model import Model
from samebit.workers.models.rope import rope_settings
from samebit.workers.protocol import CheckpointError
from samebit.workers.towers.axial import axial_angles, read_axial
from samebit.workers.towers.tower import CLIP_SCALE, Cut, Resample, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

EPS = 1e-6
Sections = tuple[Count, Count, Count]
_MAX_RATIO = 200  # of an image's sides
_Least = Annotated[int, Meta(gt=0, le=2**24)]  # an image grows to it before its tokens are counted


class _Sections(Struct):
    mrope_section: Sections | None = None


class _Area(Struct, frozen=True):
    """Both are numbers of pixels, whatever their names say."""

    shortest_edge: _Least
    longest_edge: Size


class _Resizing(Struct, kw_only=True):
    do_resize: Literal[True] = True
    size: _Area
    min_pixels: _Least | None = None
    max_pixels: Size | None = None
    resample: Resample = 3

    @property
    def bounds(self) -> tuple[int, int]:
        return self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge


class QwenVision(Struct, kw_only=True):
    hidden_size: Size
    patch_size: Size
    num_heads: Size = 16
    out_hidden_size: Size = 3584
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2  # an image is a video of this many equal frames

    def embed(self, m: Scope, bias: bool) -> Value:
        patches = Input(name="patches", width=3 * self.temporal_patch_size * self.patch_size**2)
        return m.linear("patch_embed.proj", patches, self.hidden_size, bias)

    def attention(self, m: Scope, x: Value, angles: Value, within: GivenIds | None = None) -> Value:
        heads = Heads(self.num_heads, self.num_heads, self.head_dim)
        q, k, v = m.linears("qkv", x, heads, bias=True)
        q, k = rotate_rows(q, angles), rotate_rows(k, angles)
        a = m.attention(q, k, v, heads, causal=False, within=within)
        return m.linear("proj", a, x.width, bias=True)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads


class QwenTower(Tower, kw_only=True):
    tensors: ClassVar[str] = r"visual\..*"
    marker: ClassVar[str] = "<|image_pad|>"
    resizing: ClassVar[type[Struct]] = _Resizing
    default_sections: ClassVar[Sections]

    vision_config: QwenVision
    image_token_id: Count = 151655
    rotary: Rotary = field(default=Rotary(), name="_rotary")  # set by `resolve`

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        vision = self.vision_config
        frames = self.patches(pixels)[:, :, None].repeat(vision.temporal_patch_size, axis=2)
        table = RotaryTable(self.rotary, vision.head_dim // 2)
        angles = axial_angles(table, self.patch_places(pixels), (np.s_[:], np.s_[:]))
        return {"patches": frames, "angles": angles}

    def cut(self, image: "Image", resizing: _Resizing) -> Cut:
        if max(image.size) / min(image.size) > _MAX_RATIO:
            raise ValueError(f"one side is over {_MAX_RATIO} times as long as the other")
        side, area, (least, most) = self.token_side, math.prod(image.size), resizing.bounds
        columns, rows = (round(length / side) for length in image.size)
        if columns * rows * side**2 > most:
            scale = math.sqrt(area / most)
            columns, rows = (max(math.floor(length / scale / side), 1) for length in image.size)
        elif columns * rows * side**2 < least:
            scale = math.sqrt(least / area)
            columns, rows = (math.ceil(length * scale / side) for length in image.size)
        tile = image.resize((columns * side, rows * side), resizing.resample)
        return Cut([tile], self.marker * (columns * rows))

    def max_tokens(self, resizing: _Resizing) -> int:
        """A thin image may pass the bound, as its sides are rounded up to whole tokens."""
        least, most = (pixels / self.token_side**2 for pixels in resizing.bounds)
        grown = (math.sqrt(least * _MAX_RATIO) + 1) * (math.sqrt(least / _MAX_RATIO) + 1)
        return math.ceil(max(most, math.sqrt(most * _MAX_RATIO), grown))

    @classmethod
    def processor_settings(cls, stored: Config) -> Config:
        stored = CLIP_SCALE | stored
        size = dict(shortest_edge=56**2, longest_edge=28**2 * 1280)
        size |= parse(stored.get("size", {}), Config, "the image processor's size")
        size["shortest_edge"] = stored.pop("min_pixels", size["shortest_edge"])
        size["longest_edge"] = stored.pop("max_pixels", size["longest_edge"])
        return stored | {"size": size}

    def resolve(self, config: Config, text: Model) -> None:
        vision = self.vision_config
        self.rotary = read_axial(config["vision_config"], vision.hidden_size / vision.num_heads)
        if vision.out_hidden_size != text.hidden_size:
            raise CheckpointError("config.json: out_hidden_size is not the text's hidden_size")
        if not isinstance(text, Llama) or not (rope := text.rope(0)):
            raise CheckpointError(f"its text model, {text.model_type}, has no rotary")
        given = parse(rope_settings(text_config(config)) or {}, _Sections)
        sections = given.mrope_section or self.default_sections
        self.pair_axes = self.share_pairs(sections, rope.table.width // 2)

    def share_pairs(self, sections: Sections, num_pairs: int) -> tuple[int, ...]:
        """Returns `pair_axes`. A section is the number of pairs for one axis."""
        raise NotImplementedError

    @property
    def patch_size(self) -> int:
        return self.vision_config.patch_size

    @property
    def block_side(self) -> int:
        return self.vision_config.spatial_merge_size
