"""What Gemma's towers share: the text model that they need, and Gemma 4's rule for resizing."""

import math
from typing import TYPE_CHECKING, ClassVar, Literal

from msgspec import Struct

from samebit.workers.models import text_config
from samebit.workers.models.config import Config, Count
from samebit.workers.models.gemma import Gemma3
from samebit.workers.models.model import Model
from samebit.workers.protocol import CheckpointError
from samebit.workers.towers.tower import Cut, Resample, Tower

if TYPE_CHECKING:
    from PIL.Image import Image


def require_gemma(text: Model) -> None:
    """Without a full layer, the KV cache need not have room for a window and an image at once."""
    kinds = text.layer_types if isinstance(text, Gemma3) and not text.is_encoder else None
    if "full_attention" not in (kinds or ()):
        raise CheckpointError("its text model is no Gemma decoder with a layer of full attention")


class _Resizing(Struct, kw_only=True):
    do_resize: Literal[True] = True
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280
    resample: Resample = 3


class SizedByBudget(Tower, kw_only=True):
    """An image keeps its shape, and is scaled up or down to a budget of tokens."""

    marker: ClassVar[str] = "<|image|>"
    resizing: ClassVar[type[Struct]] = _Resizing
    default_attention: ClassVar[str | None] = None  # the text's `use_bidirectional_attention`

    image_token_id: Count = 258880

    def cut(self, image: "Image", resizing: _Resizing) -> Cut:
        side, most, (width, height) = self.token_side, resizing.max_soft_tokens, image.size
        scale = math.sqrt(most * side**2 / (width * height))
        columns, rows = (math.floor(scale * length / side) for length in image.size)
        if not rows or not columns:
            columns, rows = (min(max(a // b, 1), most) for a, b in (image.size, (height, width)))
        tile = image.resize((columns * side, rows * side), resizing.resample)
        return Cut([tile], f"<|image>{self.marker * (columns * rows)}<image|>")

    def max_tokens(self, resizing: _Resizing) -> int:
        return resizing.max_soft_tokens

    def num_tokens(self, height: int, width: int) -> int:
        fits = max(height, width) <= self.num_places * self.patch_size
        return super().num_tokens(height, width) if fits else 0

    @classmethod
    def processor_settings(cls, stored: Config) -> Config:
        return dict(do_normalize=False, image_mean=0.0, image_std=1.0) | stored

    def resolve(self, config: Config, text: Model) -> None:
        require_gemma(text)
        kind = text_config(config).get("use_bidirectional_attention", self.default_attention)
        self.sees_ahead_in = "sliding" if kind == "vision" else None

    @property
    def num_places(self) -> int:
        """The most patches along a side, for which the tower's table has positions."""
        raise NotImplementedError
