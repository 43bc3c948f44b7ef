"""Decodes an image as people have it into upright RGB pixels, and stores tiles as PNG."""

import threading
from io import BytesIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from samebit.frontend.api.limits import Limits
from samebit.frontend.api.prompts import ImageTile

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Pillow reads a file at its first use, and requests on several threads may share one image.
_LOADING = [threading.Lock() for _ in range(61)]  # an image's id picks one


def open_image(given: object, limits: Limits) -> Image.Image:
    """Reads no more than a file's header. A ValueError says what is wrong, as a predicate."""
    if isinstance(given, bytes | bytearray):
        image = _open_file(given, limits)
    elif isinstance(given, np.ndarray):
        if given.dtype != np.uint8 or given.ndim < 2 or given.shape[2:] not in ((), (3,), (4,)):
            raise ValueError(
                f"is a {given.dtype} array of {list(given.shape)}, but needs uint8 and [height, "
                "width] or [height, width, 3 or 4]"
            )
        image = Image.fromarray(given)
    elif isinstance(given, Image.Image):
        image = given
    else:
        kind = type(given).__name__
        raise ValueError(f"must be a PIL image, an array or a file's bytes, not {kind}")
    if not 0 < image.width * image.height <= limits.max_image_pixels:
        raise ValueError(
            f"has {image.width:,} by {image.height:,} pixels, but needs from 1 to "
            f"max_image_pixels, which is {limits.max_image_pixels:,}; resize it"
        )
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    """Decodes the first frame, turns it as its EXIF says, and lays any transparency on white."""
    try:
        with _LOADING[id(image) % len(_LOADING)]:
            image = ImageOps.exif_transpose(image)  # always a copy
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    except Exception as error:  # each of Pillow's decoders raises types of its own
        cause = str(error) or "its file was closed before the pixels were loaded"
        raise ValueError(f"is cut off or damaged: {cause}") from None


def _open_file(data: bytes | bytearray, limits: Limits) -> Image.Image:
    check_size(len(data), limits)
    try:
        return Image.open(BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(
            f"is too large for Pillow, whatever max_image_pixels allows; resize it: {error}"
        ) from None
    except UnidentifiedImageError:
        raise ValueError("is not a PNG, JPEG, WebP or GIF file, or its header is cut off") from None
    except Exception as error:
        raise ValueError(f"is cut off or damaged: {error}") from None


def check_size(num_bytes: int, limits: Limits) -> None:
    if num_bytes > limits.max_image_bytes:
        raise ValueError(
            f"has more bytes than max_image_bytes, which is {limits.max_image_bytes:,}; compress "
            "it or raise the limit"
        )


def tile_to_png(tile: ImageTile) -> bytes:
    image = Image.frombytes("RGB", (tile.width, tile.height), tile.pixels)
    image.save(file := BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def tile_from_png(data: bytes) -> ImageTile:
    return as_tile(to_rgb(open_image(data, Limits())))


def as_tile(image: Image.Image) -> ImageTile:
    return ImageTile(image.height, image.width, image.tobytes())
