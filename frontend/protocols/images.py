"""Reads a conversation's images off the event loop, each once the memory budget has room for it."""

import asyncio
from dataclasses import replace

from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat.image_parts import images_of, with_images
from samebit.frontend.inputs.images import ImageReader
from samebit.frontend.protocols.memory import Lease

# Pillow holds 4 bytes a pixel: of the image, its turned copy, and those that lay it on white.
_DECODING_BYTES = 20
_RESIZING_BYTES = 48 << 20  # an image may be enlarged, and then cut into copies


async def read_images(prompt: ChatPrompt, reader: ImageReader, memory: Lease) -> ChatPrompt:
    """Returns the prompt with its images cut into tiles."""
    if not (images := images_of(prompt.messages)):
        return prompt
    reading = await asyncio.to_thread(
        reader.begin, [*images.values()], prompt.mm_processor_kwargs, "messages"
    )
    for mark, image in images.items():
        is_in_body = isinstance(image.source, str) and image.source.startswith("data:")
        file_bytes = len(image.source) if is_in_body else 2 * reader.max_file_bytes
        await memory.hold(images=reading.num_bytes + file_bytes)
        image = await asyncio.to_thread(reading.open, image)
        peak = _DECODING_BYTES * image.source.width * image.source.height + _RESIZING_BYTES
        await memory.hold(images=reading.num_bytes + file_bytes + peak)
        images[mark] = image = await asyncio.to_thread(reading.add, image)
    await memory.hold(images=reading.num_bytes)
    return replace(prompt, messages=with_images(prompt.messages, images))
