"""Reads the lines of a JSONL file as people save it."""

import io
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

_UNDECODED = re.compile("[\ud800-\udfff]")


class Line(NamedTuple):
    number: int  # from 1, counting blank lines too
    text: str  # empty if there is an error
    error: str | None = None

    def parse(self) -> Any:
        """Returns the line's JSON, or raises a ValueError that says why it has none."""
        if self.error:
            raise ValueError(self.error)
        try:
            return msgspec.json.decode(self.text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"a line must be one whole JSON object ({error})") from None


def read_lines(path: str | os.PathLike[str], *, max_chars: int | None = None) -> Iterator[Line]:
    """Yields each line that is not blank. One that cannot be read costs only itself."""
    with open(path, "rb") as raw:
        encoding = json.detect_encoding(raw.peek(4))
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with io.TextIOWrapper(raw, encoding, errors) as file:
            number = 1
            try:
                while text := file.readline(-1 if max_chars is None else max_chars + 1):
                    if max_chars is not None and len(text.removesuffix("\n")) > max_chars:
                        while text and not text.endswith("\n"):
                            text = file.readline(1 << 20)
                        yield Line(number, "", f"the line has over {max_chars:,} characters")
                    elif _UNDECODED.search(text):
                        yield Line(number, "", f"the line is not valid {encoding}; save as UTF-8")
                    # Files that were joined have marks in the middle, and DOS ends one with Ctrl-Z.
                    elif text := text.strip().strip("\ufeff\x1a").strip():
                        yield Line(number, text)
                    number += 1
            except UnicodeDecodeError:
                yield Line(number, "", f"the rest of the file is not valid {encoding}")
