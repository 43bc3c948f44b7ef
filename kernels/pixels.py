"""From an image's 8-bit pixels to the floats that a tower reads."""

import numpy as np
from msgspec import Struct

from samebit.kernels.dtypes import HostArray

Channels = float | tuple[float, float, float]


class PixelScale(Struct, frozen=True, kw_only=True):
    """A processor's settings, under transformers' names."""

    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = 0.5
    image_std: Channels = 0.5

    def table(self) -> HostArray:
        """Returns float32 [256, 3]: the value of each level in each channel.

        Each step is one correctly rounded operation, so every machine gets the same bits.
        """
        levels = np.arange(256, dtype=np.float64) * (self.rescale_factor if self.do_rescale else 1)
        values = np.repeat(levels.astype(np.float32)[:, None], 3, axis=1)
        if not self.do_normalize:
            return values
        mean, std = (np.array(each, np.float32) for each in (self.image_mean, self.image_std))
        return np.asarray((values - mean) / std)

    def values(self, pixels: HostArray) -> HostArray:
        """Takes uint8 [height, width, 3] to float32 of that shape."""
        return np.asarray(self.table()[pixels, np.arange(3)])
