"""What every tower is: how its processor cuts an image into tiles, and its equations for one tile.

A tile is what a tower reads at once: a whole resized image, or one piece of it. Its patches are the
tower's rows. They come block by block, so that the patches which make one token are neighbours.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
from msgspec import Struct, field

from samebit.kernels.dtypes import HostArray
from samebit.kernels.pixels import PixelScale
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Value, Weight
from samebit.workers.loading.tensors import Tensor
from samebit.workers.models.config import Config, Count
from samebit.workers.models.model import Model

if TYPE_CHECKING:
    from PIL.Image import Image

Resample = Literal[0, 1, 2, 3, 4, 5]  # Pillow's number of a filter
CLIP_SCALE: Config = dict(
    image_mean=(0.48145466, 0.4578275, 0.40821073), image_std=(0.26862954, 0.26130258, 0.27577711)
)


class Cut(NamedTuple):
    tiles: list["Image"]
    text: str  # what stands for the image in a prompt, with a placeholder for each token


class Tower(Struct, kw_only=True):
    """Its fields are those of the wrapper's config.json, with transformers' names and defaults.

    The fingerprint covers them as it does a `Model`'s.
    """

    model_types: ClassVar[tuple[str, ...]]  # of the wrappers; a class that sets this is listed
    tensors: ClassVar[str]  # a pattern for its tensors' names, without a leading "model."
    tensor_aliases: ClassVar[Mapping[str, str]] = {}
    marker: ClassVar[str]  # the token that a prompt has once for each image, before `cut`
    # The processor's settings that `cut` follows. A request may change them.
    resizing: ClassVar[type[Struct]]

    image_token_id: Count  # the placeholder
    text_width: int = field(default=0, name="_text_width")
    pixel_scale: PixelScale = field(default=PixelScale(), name="_processor")
    # With M-RoPE, what each pair of the text's rotary turns by: 0 is time, 1 a row and 2 a column.
    pair_axes: tuple[int, ...] = field(default=(), name="_pair_axes")
    # The text's layers in which an image's tokens also see its later ones.
    sees_ahead_in: Literal["all", "sliding"] | None = field(default=None, name="_sees_ahead_in")

    @classmethod
    def processor_settings(cls, stored: Config) -> Config:
        """Returns the image processor's settings with its defaults, and in one spelling."""
        return stored

    def resolve(self, config: Config, text: Model) -> None:
        """Refuses the settings that it cannot follow, and fills in implicit ones."""

    def arranged(self, tensor: Tensor, weight: Weight) -> Tensor:
        """Returns a stored tensor as the equations read it. Its shape is checked afterwards."""
        return tensor

    def cut(self, image: "Image", resizing: Any) -> Cut:
        """Resizes an RGB image as the model's processor does. A ValueError refuses it."""
        raise NotImplementedError

    def inputs(self, pixels: HostArray) -> dict[str, HostArray]:
        """Returns the graph's inputs by name, for uint8 [height, width, 3]."""
        raise NotImplementedError

    def rows(self, m: Scope) -> dict[str, Value]:
        """Returns a row for each token, under the names by which the text model takes them."""
        raise NotImplementedError

    @property
    def patch_size(self) -> int:
        raise NotImplementedError

    @property
    def block_side(self) -> int:
        """A square of this many patches a side becomes one token."""
        raise NotImplementedError

    @property
    def fixed_side(self) -> int | None:
        """The side of every tile in pixels, if they are all one square."""
        return None

    def max_tokens(self, resizing: Any) -> int:
        """Returns the most tokens that a tile can have."""
        assert self.fixed_side
        return (self.fixed_side // self.token_side) ** 2

    @property
    def token_side(self) -> int:
        return self.patch_size * self.block_side

    def num_tokens(self, height: int, width: int) -> int:
        """Returns a tile's tokens, or 0 if the tower cannot read one of that size."""
        side = self.token_side
        if (
            height % side
            or width % side
            or (self.fixed_side and {height, width} != {self.fixed_side})
        ):
            return 0
        return height * width // side**2

    def patch_places(self, pixels: HostArray) -> tuple[HostArray, HostArray]:
        """Returns the row and the column of each patch, as int32."""
        n, (height, width) = self.block_side, np.array(pixels.shape[:2]) // self.patch_size
        grid = np.indices((height, width), np.int32).reshape(2, height // n, n, width // n, n)
        rows, columns = grid.swapaxes(2, 3).reshape(2, -1)
        return rows, columns

    def patches(self, pixels: HostArray) -> HostArray:
        """Returns float32 [patches, 3, patch_size, patch_size], rescaled and normalised."""
        size, (rows, columns) = self.patch_size, self.patch_places(pixels)
        grid = self.pixel_scale.values(pixels).reshape(len(pixels) // size, size, -1, size, 3)
        return grid[rows, :, columns].transpose(0, 3, 1, 2)
