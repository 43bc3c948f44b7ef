"""From a prompt's images to tiles, and to the placeholder tokens whose places their rows take."""

import re
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from samebit.frontend.api import validation
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import PromptTooLongError, RequestError
from samebit.frontend.api.prompts import ImageTile, PlacedImage
from samebit.frontend.model.literal_text import Span
from samebit.frontend.model.tower import ModelTower
from samebit.frontend.results.checked import PromptImages
from samebit.workers.protocol import Tile

_FOR_VIDEO = ("fps", "num_frames", "min_frames", "max_frames")  # settings that no image reads


def images_in(data: object) -> list[PlacedImage]:
    """Reads a prompt's `multi_modal_data`."""
    if not isinstance(data, Mapping | None):
        raise validation.refuse("multi_modal_data", "a dict", data)
    images = []
    for kind, given in (data or {}).items():
        each = given if type(given) in (list, tuple) else [] if given is None else [given]
        if each and kind != "image":
            message = f"multi_modal_data has {kind!r:.40}, which is not supported: Samebit reads "
            raise RequestError(f"{message}text and images, and no audio or video", "prompt")
        for index, image in enumerate(each):
            place = f"multi_modal_data's image {index}"
            images.append(image if isinstance(image, PlacedImage) else PlacedImage(image, place))
    return images


class CutImages:
    """A prompt's tiles, and the text that stands for each image if that is not yet in it."""

    def __init__(self, tower: ModelTower, field: str) -> None:
        self._model_tower, self._tower, self._field = tower, tower.stored.tower, field
        self.tiles: list[ImageTile] = []
        self.texts: list[str] = []
        self.num_tokens = 0

    def add(self, tile: ImageTile) -> None:
        count = self._tower.num_tokens(tile.height, tile.width)
        if count <= 0 or tile.height <= 0 or len(tile.pixels) != 3 * tile.height * tile.width:
            raise ValueError(
                f"has a tile of {tile.width} by {tile.height} that the tower cannot read"
            )
        if count > (most := self._model_tower.info.max_tile_tokens):
            raise ValueError(
                f"has a tile of {count:,} tokens, but max_model_len and the engine's "
                f"mm_processor_kwargs allow {most:,}; make it smaller"
            )
        self.tiles.append(tile)
        self.num_tokens += count

    def write_into(self, text: str, literal_spans: Sequence[Span]) -> tuple[str, list[Span]]:
        """Replaces each image's marker by its text. Returns the spans too, which move with it."""
        if not self.texts:
            return text, list(literal_spans)
        marker, literal = self._tower.marker, {start for start, _ in literal_spans}
        places = [
            m.start() for m in re.finditer(re.escape(marker), text) if m.start() not in literal
        ]
        self._check_markers(len(places))
        edges = zip([0, *(place + len(marker) for place in places)], [*places, None], strict=True)
        written = "".join(
            text[a:b] + own for (a, b), own in zip(edges, [*self.texts, ""], strict=True)
        )
        growth = np.cumsum([0, *(len(own) - len(marker) for own in self.texts)])
        shifts = growth[np.searchsorted(places, [start for start, _ in literal_spans])].tolist()
        return written, [(a + n, b + n) for (a, b), n in zip(literal_spans, shifts, strict=True)]

    def write_into_ids(self, ids: list[int], encode: Callable[[str], list[int]]) -> list[int]:
        """Does as `write_into`, unless the ids have all placeholders, as a processor's have."""
        is_written = ids.count(self._tower.image_token_id) == self.num_tokens != len(self.texts)
        if is_written or not self.texts:
            return ids
        marker = encode(self._tower.marker)[0]
        self._check_markers(ids.count(marker))
        own = map(encode, self.texts)
        return [each for token in ids for each in (next(own) if token == marker else (token,))]

    def placed_in(self, ids: list[int]) -> PromptImages:
        """Gives each tile in turn the positions of its placeholders."""
        tower = self._tower
        positions = [i for i, token in enumerate(ids) if token == tower.image_token_id]
        if len(positions) != self.num_tokens:
            raise RequestError(
                f"the images have {self.num_tokens:,} tokens, but the prompt has their "
                f"placeholder, id {tower.image_token_id}, {len(positions):,} times; write it only "
                "for images, and truncate only text",
                self._field,
            )
        tiles = []
        for height, width, pixels in self.tiles:
            count = tower.num_tokens(height, width)
            own, positions = positions[:count], positions[count:]
            runs = [list(run) for _, run in groupby(enumerate(own), lambda at: at[1] - at[0])]
            digest = sha256(f"{height} {width} ".encode() + pixels).digest()
            places = tuple((run[0][1], len(run)) for run in runs)
            tiles.append(Tile(digest, height, width, count * tower.block_side**2, places, pixels))
        return PromptImages(tiles, self._model_tower, self._model_tower.digest())

    def _check_markers(self, count: int) -> None:
        if count != len(self.texts):
            raise RequestError(
                f"the prompt needs {self._tower.marker} once for each image, but has it {count} "
                f"times for {len(self.texts)}",
                self._field,
            )


class ImageReader:
    """Safe on any thread. Pillow is imported at the first image."""

    def __init__(self, args: EngineArgs, tower: ModelTower, max_model_len: int) -> None:
        self.tower, self._args, self._max_model_len = tower, args, max_model_len

    def read(self, images: Sequence[PlacedImage], settings: object, field: str) -> CutImages:
        """Decodes and resizes the images, one at a time. `settings` are mm_processor_kwargs."""
        cut, resizing = CutImages(self.tower, field), self._resizing(settings)
        are_tiles = all(isinstance(image.source, ImageTile) for image in images)
        if not are_tiles and len(images) > (most := self._args.max_images):
            message = (
                f"the prompt has {len(images):,} images, but limit_mm_per_prompt allows {most}"
            )
            raise RequestError(message, field)
        for source, place in images:
            try:
                if are_tiles:
                    cut.add(source)
                else:
                    self._cut(source, resizing, cut)
            except ValueError as error:
                raise RequestError(f"{place} {error}", field) from None
            if cut.num_tokens > self._max_model_len:
                raise PromptTooLongError(
                    f"the images up to {place} have {cut.num_tokens:,} tokens but max_model_len is "
                    f"{self._max_model_len:,}; send fewer, or smaller ones by mm_processor_kwargs",
                    field,
                    num_tokens=cut.num_tokens,
                    limit=self._max_model_len,
                )
        return cut

    def _cut(self, source: object, resizing: Any, cut: CutImages) -> None:
        from samebit.frontend.inputs.image_files import open_image, to_rgb

        image = to_rgb(open_image(source, self._args.limits))
        try:
            tiles, text = self.tower.stored.tower.cut(image, resizing)
        except ValueError as error:
            raise ValueError(f"cannot be resized for this model: {error}") from None
        for tile in tiles:
            cut.add(ImageTile(tile.height, tile.width, tile.tobytes()))
        cut.texts.append(text)

    def _resizing(self, settings: object) -> Any:
        if not isinstance(settings, Mapping | None):
            raise validation.refuse("mm_processor_kwargs", "a dict", settings)
        usual = self.tower.stored.resizing
        given = {**(self._args.mm_processor_kwargs or {}), **(settings or {})}
        for key in given:
            if key not in (*_FOR_VIDEO, *(known := usual.__struct_fields__)):
                message = f"mm_processor_kwargs takes {', '.join(known)} here, and not {key!r:.40}"
                raise RequestError(message, "mm_processor_kwargs")
        try:
            return msgspec.convert(asdict(usual) | given, type(usual))
        except msgspec.ValidationError as error:
            raise RequestError(f"mm_processor_kwargs: {error}", "mm_processor_kwargs") from None
