"""From a prompt's images to tiles, and to the placeholder tokens whose places their rows take."""

import re
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import asdict

from samebit.frontend.api import validation
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import ImageOutOfReachError, PromptTooLongError, RequestError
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
            images.append(PlacedImage(image, f"multi_modal_data['image'][{index}]"))
    return images


class _CutImage(NamedTuple):
    tiles: list[ImageTile]
    text: str


class CutImages:
    """Takes a prompt's images one by one, and then writes them into the prompt."""

    def __init__(
        self, tower: ModelTower, args: EngineArgs, resizing: Any, max_tokens: int, field: str
    ) -> None:
        self._model_tower, self._tower = tower, tower.stored.tower
        self._args, self._resizing, self._max_tokens, self._field = (
            args,
            resizing,
            max_tokens,
            field,
        )
        self.tiles: list[ImageTile] = []
        self.texts: list[str] = []  # for each image; none if tiles were given
        self.num_tokens = self.num_bytes = 0

    def open(self, image: PlacedImage) -> PlacedImage:
        """Gets its file, and checks the limits by its header. The source is then a PIL image."""
        from samebit.frontend.images.files import open_image
        from samebit.frontend.images.urls import OutOfReach, read_url

        try:
            source = image.source
            source = read_url(source, self._args) if isinstance(source, str) else source
            return image._replace(source=open_image(source, self._args.limits))
        except ValueError as error:
            kind = ImageOutOfReachError if isinstance(error, OutOfReach) else RequestError
            raise kind(f"{image.place} {error}", self._field) from None

    def add(self, image: PlacedImage) -> PlacedImage:
        """Decodes and resizes an image. Returns it in a form that needs neither again."""
        if not isinstance(image.source, ImageTile | _CutImage):
            image = self.open(image)
        source, place = image
        try:
            if isinstance(source, ImageTile):
                self._add_tile(source)
            else:
                source = source if isinstance(source, _CutImage) else self._cut(source)
                self.texts.append(source.text)
                for tile in source.tiles:
                    self._add_tile(tile)
        except ValueError as error:
            raise RequestError(f"{place} {error}", self._field) from None
        if self.num_tokens > self._max_tokens:
            raise PromptTooLongError(
                f"the images up to {place} have {self.num_tokens:,} tokens but max_model_len is "
                f"{self._max_tokens:,}; send fewer, or smaller ones by mm_processor_kwargs",
                self._field,
                num_tokens=self.num_tokens,
                limit=self._max_tokens,
            )
        return PlacedImage(source, place)

    def _cut(self, image: Any) -> _CutImage:
        from samebit.frontend.images.files import as_tile, to_rgb

        image = to_rgb(image)
        try:
            tiles, text = self._tower.cut(image, self._resizing)
        except ValueError as error:
            raise ValueError(f"cannot be resized for this model: {error}") from None
        return _CutImage(list(map(as_tile, tiles)), text)

    def _add_tile(self, tile: ImageTile) -> None:
        height, width, pixels = tile
        is_typed = [*map(type, tile)] == [int, int, bytes]
        count = self._tower.num_tokens(height, width) if is_typed else 0
        if count <= 0 or height <= 0 or len(pixels) != 3 * height * width:
            raise ValueError(f"has a tile of {width} by {height} that the tower cannot read")
        # One that is too long for the context is refused as that.
        if self._max_tokens >= count > (most := self._model_tower.info.max_tile_tokens):
            raise ValueError(
                f"has a tile of {count:,} tokens, but the engine's own mm_processor_kwargs allow "
                f"{most:,}; make it smaller"
            )
        in_a_step = self._model_tower.info.max_step_tokens
        if self._tower.sees_ahead_in and self._max_tokens >= count > in_a_step:
            raise ValueError(
                f"has a tile of {count:,} tokens, which this model computes in one step; raise "
                "max_num_batched_tokens to that"
            )
        self.tiles.append(tile)
        self.num_tokens += count
        self.num_bytes += len(pixels)

    @property
    def marker(self) -> str:
        return self._tower.marker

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
            patches, sees_ahead = count * tower.block_side**2, bool(tower.sees_ahead_in)
            tiles.append(Tile(digest, height, width, patches, places, pixels, sees_ahead))
        return PromptImages(tiles, self._model_tower, self._model_tower.digest())

    def _check_markers(self, count: int) -> None:
        if count != len(self.texts):
            raise RequestError(
                f"the prompt needs {self._tower.marker} once for each image, but has it {count} "
                f"times for {len(self.texts)}",
                self._field,
            )


class ImageReader:
    """Safe on any thread."""

    def __init__(self, args: EngineArgs, tower: ModelTower, max_model_len: int) -> None:
        self._tower, self._args, self._max_model_len = tower, args, max_model_len
        self.max_file_bytes = args.limits.max_image_bytes

    def begin(self, images: Sequence[PlacedImage], settings: object, field: str) -> CutImages:
        """Checks all that needs no image to be read. `settings` are mm_processor_kwargs."""
        try:
            self._tower.digest()
        except RequestError as error:
            raise RequestError(f"{images[0].place} is an image, but {error}", field) from None
        num_tiles = sum(isinstance(image.source, ImageTile) for image in images)
        if 0 < num_tiles < len(images):
            raise RequestError("a prompt takes images or an output's tiles, and not both", field)
        if len(images) - num_tiles > (most := self._args.max_images):
            message = f"the prompt has {len(images):,} images, but limit_mm_per_prompt allows "
            raise RequestError(f"{message}{most:,}", field)
        resizing = self._resizing(settings)
        return CutImages(self._tower, self._args, resizing, self._max_model_len, field)

    def _resizing(self, settings: object) -> Any:
        if not isinstance(settings, Mapping | None):
            raise validation.refuse("mm_processor_kwargs", "a dict", settings)
        usual = self._tower.stored.resizing
        given = {**(self._args.mm_processor_kwargs or {}), **(settings or {})}
        for key in given:
            if key not in (*_FOR_VIDEO, *(known := usual.__struct_fields__)):
                message = f"mm_processor_kwargs takes {', '.join(known)} here, and not {key!r:.40}"
                raise RequestError(message, "mm_processor_kwargs")
        try:
            return msgspec.convert(asdict(usual) | given, type(usual))
        except msgspec.ValidationError as error:
            raise RequestError(f"mm_processor_kwargs: {error}", "mm_processor_kwargs") from None
