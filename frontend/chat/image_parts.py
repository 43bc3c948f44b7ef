"""The images in messages. While a chat is written, a mark in a message's text stands for each."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import PlacedImage

IMAGE_PARTS = ("image_url", "input_image", "image_pil", "image")

_SECRET = secrets.token_hex(8)  # so that no caller's text is a mark
IMAGE_MARK = re.compile(f"({_SECRET}:[0-9]+:[0-9]+;)")

Run = Callable[[list[dict[str, Any]]], str]


def mark_of(message_index: int, part_index: int) -> str:
    return f"{_SECRET}:{message_index}:{part_index};"


def image_part(source: object, place: str) -> dict[str, Any]:
    return {"type": "image", "image": PlacedImage(source, place)}


def read_part(part: Mapping[str, Any], place: str) -> PlacedImage:
    """Reads an image's part in the form of OpenAI's two protocols, of vLLM or of transformers."""
    keys = ("image_url", "image_pil", "image", "url")
    source = next((part[key] for key in keys if part.get(key) is not None), None)
    if isinstance(source, PlacedImage):
        return source
    if isinstance(source, Mapping):
        part, source = source, source.get("url")
    if source is None:
        raise RequestError(f"{place} has the type of an image, but no image_url", "messages")
    if part.get("detail") == "low":
        advice = "leave it out, and resize the image or pass mm_processor_kwargs"
        raise RequestError(
            f'{place} asks for the detail "low", which is not supported; {advice}', "messages"
        )
    return PlacedImage(source, place)


def images_of(messages: Sequence[Any]) -> dict[str, PlacedImage]:
    """Returns the images by their marks. Whatever else is malformed is left to be refused later."""
    return {
        mark_of(i, j): read_part(part, f"messages[{i}].content[{j}]")
        for i, message in enumerate(messages)
        for j, part in enumerate(_parts_of(message))
        if isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS
    }


def with_images(
    messages: Sequence[Mapping[str, Any]], images: Mapping[str, PlacedImage]
) -> list[Mapping[str, Any]]:
    """Returns the messages with these in place of the images that have their marks."""

    def parts(i: int) -> Iterator[Any]:
        for j, part in enumerate(messages[i]["content"]):
            yield image_part(*images[mark]) if (mark := mark_of(i, j)) in images else part

    return [{**m, "content": [*parts(i)]} if _parts_of(m) else m for i, m in enumerate(messages)]


def _parts_of(message: Any) -> Sequence[Any]:
    if hasattr(message, "model_dump"):
        message = message.model_dump(exclude_none=True)
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def run_with_images(run: Run, messages: list[dict[str, Any]], marker: str, only_parts: bool) -> str:
    """Runs a template, and returns its text with each image's mark in place of the `marker`.

    An image is given as a part of the content. Where a template takes no parts, as many do not for
    a tool's result, the marker goes into the text. With `only_parts`, all contents are lists.
    """
    marks = [mark for m in messages for mark in IMAGE_MARK.findall(m["content"] or "")]

    def attempt(roles_with_parts: set[str]) -> str:
        text = run(
            [_written(m, m["role"] in roles_with_parts, marker, only_parts) for m in messages]
        )
        if not (marks and marker):
            return text
        first, *rest = text.split(marker)
        if len(rest) != len(marks):
            raise ValueError(f"it writes {marker} {len(rest)} times for {len(marks)} images")
        return first + "".join(mark + after for mark, after in zip(marks, rest, strict=True))

    for roles in ({m["role"] for m in messages}, {"user"}) if marks else ():
        with suppress(Exception):  # a template can fail in any way
            return attempt(roles)
    return attempt(set())


def _written(message: dict[str, Any], as_parts: bool, marker: str, only_parts: bool) -> Any:
    if (content := message["content"]) is None:
        return message
    pieces = IMAGE_MARK.split(content) if as_parts else [IMAGE_MARK.sub(lambda _: marker, content)]
    if len(pieces) == 1 and not only_parts:
        return message | {"content": pieces[0]}
    parts = [
        {"type": "image"} if nth % 2 else {"type": "text", "text": piece}
        for nth, piece in enumerate(pieces)
        if piece or len(pieces) == 1
    ]
    return message | {"content": parts}
