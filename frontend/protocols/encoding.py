"""Writes a reply as JSON, a piece at a time.

Arrays and logprobs take several times their memory once they are Python numbers, structs or text.
So a reply holds the engine's own results, and each part is converted only as it is written.
"""

import base64
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import msgspec
import numpy as np

from samebit.frontend.exactness.records import EncodedArray
from samebit.kernels.dtypes import HostArray

T = TypeVar("T")

# The most that a float32 takes in a reply, for each of its own bytes.
BASE64_GROWTH = 4 / 3
FLOAT_GROWTH = len("[-0.000012345678901234567],") / 4

_BASE64_STEP = 3 << 14  # a multiple of 3, so that only the last piece is padded
_HOLE = b"\0"  # which JSON always escapes


class LazyList(Sequence[T]):
    """Like `map(convert, *columns)`, but it can be read again."""

    def __init__(self, convert: Callable[..., T], *columns: Sequence[Any]) -> None:
        if len(set(map(len, columns))) != 1:
            raise ValueError("the columns differ in length")
        self._convert = convert
        self._columns = columns

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, index: Any) -> Any:
        parts = [column[index] for column in self._columns]
        return LazyList(self._convert, *parts) if type(index) is slice else self._convert(*parts)

    def __iter__(self) -> Iterator[T]:
        return map(self._convert, *self._columns)


class _Base64:
    def __init__(self, array: HostArray) -> None:
        self.data = np.ascontiguousarray(array, "<f4").reshape(-1).view(np.uint8).data


def as_base64(array: HostArray) -> str:
    """Stands for the string, in a reply."""
    return cast(str, _Base64(array))


def as_encoded_array(tensor: Any) -> EncodedArray:
    array = np.asarray(tensor)
    return {"dtype": "float32", "shape": list(array.shape), "data": as_base64(array)}


def as_floats(array: HostArray) -> list[Any]:
    """Stands for the nested lists, in a reply."""
    return cast(list[Any], array)


def encode(reply: object) -> bytes:
    return b"".join(encode_in_pieces(reply))


def encode_in_pieces(reply: object) -> Iterator[bytes]:
    """Yields a reply's JSON in pieces that are quick to make, and end between characters."""
    deferred: list[object] = []

    def leave_hole(part: object) -> msgspec.Raw:
        deferred.append(part)
        return msgspec.Raw(_HOLE)

    outline = msgspec.json.encode(reply, enc_hook=leave_hole)
    *befores, rest = outline.split(_HOLE) if deferred else [outline]
    for before, part in zip(befores, deferred, strict=True):
        yield before
        yield from _encode_deferred(part)
    yield rest


def _encode_deferred(part: object) -> Iterator[bytes]:
    if isinstance(part, _Base64):
        yield b'"'
        for start in range(0, len(part.data), _BASE64_STEP):
            yield base64.b64encode(part.data[start : start + _BASE64_STEP])
        yield b'"'
    elif isinstance(part, np.ndarray) and part.ndim < 2:
        yield msgspec.json.encode(part.tolist())
    elif isinstance(part, np.ndarray | LazyList):
        yield b"["
        for index, item in enumerate(part):
            if index:
                yield b","
            yield from encode_in_pieces(item)
        yield b"]"
    else:
        raise TypeError(f"a reply cannot hold a {type(part).__name__}")
