"""Seeded pictures, and prompts that hold them."""

import base64
import struct
import zlib
from io import BytesIO

import numpy as np
from PIL import Image

from tests.checkpoints import TOWERS


def picture(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def as_file(image, format="PNG", **options):
    image.save(file := BytesIO(), format, **options)
    return file.getvalue()


def png_of_zeros(side):
    """Returns the start of a PNG file, which is all that should be read of it."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return (
        as_file(picture(1, 1))[:8]
        + header
        + chunk(b"IDAT", zlib.compress(bytes(10**6)))
        + chunk(b"IEND", b"")
    )


def data_url(file, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(file).decode()}"


def prompt_with(family, *parts):
    """Returns a prompt of these texts and images, in this order."""
    text = "".join(part if isinstance(part, str) else TOWERS[family].image for part in parts)
    images = [part for part in parts if not isinstance(part, str)]
    return {"prompt": text, "multi_modal_data": {"image": images}}
