"""SmolVLM and Idefics3: square tiles and a small copy of the whole image, each read by SigLIP."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from samebit.kernels.dtypes import HostArray
from samebit.workers.graph.scope import IMAGE_EMBEDDINGS, Scope, merge_rows
from samebit.workers.graph.values import Value
from samebit.workers.models.config import Config, Count, Size
from samebit.workers.models.model import Model
from samebit.workers.protocol import CheckpointError
from samebit.workers.towers.siglip import Siglip
from samebit.workers.towers.tower import Cut, Resample, Tower

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096  # the processor's own bound


class _Edge(Struct, frozen=True):
    longest_edge: Annotated[int, Meta(gt=0, le=2**20)]


class _Resizing(Struct, kw_only=True):
    do_resize: Literal[True] = True
    size: _Edge = _Edge(4 * 364)
    do_image_splitting: bool = True
    max_image_size: _Edge = _Edge(364)  # of a tile
    resample: Resample = 1


class _Vision(Siglip, kw_only=True):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: Size = 32


class SmolVLM(Tower, kw_only=True):
    model_types: ClassVar[tuple[str, ...]] = ("idefics3", "smolvlm")
    tensors: ClassVar[str] = r"(vision_model|connector)\..*"
    marker: ClassVar[str] = "<image>"
    resizing: ClassVar[type[Struct]] = _Resizing

    image_token_id: Count = 128257
    scale_factor: Size = 2
    vision_config: _Vision = field(default_factory=_Vision)

    def rows(self, m: Scope) -> dict[str, Value]:
        h = merge_rows(self.vision_config.states(m.at("vision_model")), self.scale_factor**2)
        projection = "connector.modality_projection.proj"
        return {IMAGE_EMBEDDINGS: m.linear(projection, h, self.text_width)}

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        return self.vision_config.inputs(self.patches(pixels), self.patch_places(pixels))

    def cut(self, image: "Image", resizing: _Resizing) -> Cut:
        side, resample = self.fixed_side, resizing.resample
        if resizing.max_image_size.longest_edge != side:
            raise ValueError(f"max_image_size must be the side of the tower's tiles, {side}")
        image = image.resize(_scaled(image, resizing.size.longest_edge), resample)
        if resizing.do_image_splitting:
            image = image.resize(_in_whole_tiles(image, side), resample)
        placeholders = self.marker * self.num_tokens(side, side)
        tiles, text = [], ""
        if resizing.do_image_splitting and max(image.size) > side:
            for row, top in enumerate(range(0, image.height, side), 1):
                for column, left in enumerate(range(0, image.width, side), 1):
                    tiles.append(image.crop((left, top, left + side, top + side)))
                    text += f"{_AROUND}<row_{row}_col_{column}>{placeholders}"
                text += "\n"
            text += "\n"
        tiles.append(image.resize((side, side), resample))
        return Cut(tiles, f"{text}{_AROUND}{_WHOLE}{placeholders}{_AROUND}")

    def resolve(self, config: Config, text: Model) -> None:
        if self.fixed_side % self.token_side:
            raise CheckpointError(
                f"config.json: the tower's image_size, {self.fixed_side}, is no multiple of "
                "patch_size times scale_factor"
            )

    @property
    def patch_size(self) -> int:
        return self.vision_config.patch_size

    @property
    def block_side(self) -> int:
        return self.scale_factor

    @property
    def fixed_side(self) -> int:
        return self.vision_config.image_size


def _with_long_side(size: tuple[int, int], long: int) -> int:
    """Returns the shorter side that keeps the shape, rounded as the processor rounds it."""
    ratio = size[0] / size[1]
    return int(long / ratio if ratio >= 1 else long * ratio)


def _turned_like(size: tuple[int, int], long: int, short: int) -> tuple[int, int]:
    return (long, short) if size[0] >= size[1] else (short, long)


def _scaled(image: "Image", long: int) -> tuple[int, int]:
    short = _with_long_side(image.size, long)
    size = _turned_like(image.size, long, max(short + short % 2, 1))
    if max(size) <= _LONGEST_EDGE:
        return size
    return _turned_like(size, _LONGEST_EDGE, max(_with_long_side(size, _LONGEST_EDGE), 1))


def _in_whole_tiles(image: "Image", side: int) -> tuple[int, int]:
    long = -(-max(image.size) // side) * side
    short = -(-max(_with_long_side(image.size, long), 1) // side) * side
    return _turned_like(image.size, long, short)
