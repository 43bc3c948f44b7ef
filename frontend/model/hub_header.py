"""Reads the header of a GGUF file on the hub, and leaves its weights there."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_url,
    hf_raise_for_status,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from samebit.workers.loading.gguf.header import MAX_HEADER_BYTES, Header, parse_part
from samebit.workers.loading.tensors import StoredTensor


class UnreadableError(Exception):
    """The hub did not serve some bytes. That says nothing about the file."""


@dataclass(frozen=True)
class _File:
    url: str
    token: bool | str | None = field(repr=False)

    def size(self) -> int:
        with _as_unreadable():
            size = get_hf_file_metadata(self.url, self.token).size
        if size is None:
            raise UnreadableError("the hub does not give the file's size")
        return size

    def chunks(self, start: int, stop: int) -> Generator[bytes]:
        """Yields a range as it arrives. Closing the iterator ends the transfer."""
        headers = build_hf_headers(token=self.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        options: dict[str, Any] = dict(headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        with _as_unreadable(), get_session().stream("GET", self.url, **options) as response:
            hf_raise_for_status(response)
            if start and response.status_code != 206:  # a whole file still starts with its header
                raise UnreadableError("the hub serves no ranges")
            for chunk in response.iter_bytes():
                yield chunk[: stop - start]
                if (start := start + len(chunk)) >= stop:
                    return
            raise UnreadableError("the reply ended early")


@dataclass(frozen=True, eq=False, kw_only=True)
class _Tensor(StoredTensor):
    """A few tensors are settings, such as Llama 3's rotary factors, so a check reads them."""

    file: _File

    def _read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = b"".join(self.file.chunks(offset, offset + len(buffer)))


def read_part(repository: str, commit: str, token: bool | str | None, path: Path) -> Header:
    """Returns the header of one of a repository's files, or raises UnreadableError."""
    file = _File(hf_hub_url(repository, str(path), revision=commit), token)
    size = file.size()
    status = os.stat_result((0, 0, 0, 0, 0, 0, size, 0, 0, 0))
    chunks = file.chunks(0, min(size, MAX_HEADER_BYTES))

    def read(count: int) -> bytearray:
        data = bytearray()
        while len(data) < count and (chunk := next(chunks, None)) is not None:
            data += chunk
        return data

    with closing(chunks):
        return parse_part(path, read, status, partial(_Tensor, file=file))


@contextmanager
def _as_unreadable() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the network or of HTTP
        raise UnreadableError(error) from error
