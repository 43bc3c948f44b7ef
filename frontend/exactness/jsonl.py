"""Reads the lines of a JSONL file as people save it."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# JSON begins with ASCII, so where its zero bytes fall tells the encoding of an unmarked file.
_ZEROS = (
    (rb"[^\0]\0\0\0", "utf-32-le"),
    (rb"\0\0\0[^\0]", "utf-32-be"),
    (rb"[^\0]\0", "utf-16-le"),
    (rb"\0[^\0]", "utf-16-be"),
)
_UNDECODED = re.compile("[\ud800-\udfff]")


class Line(NamedTuple):
    number: int  # from 1, counting blank lines too
    text: str  # empty if there is an error
    error: str | None = None


def read_lines(path: str | os.PathLike[str], *, max_chars: int | None = None) -> Iterator[Line]:
    """Yields each line that is not blank. One that cannot be read costs only itself."""
    with open(path, "rb") as raw:
        encoding = _detect_encoding(raw.peek(4)[:4])
        errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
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


def _detect_encoding(head: bytes) -> str:
    marked = (encoding for mark, encoding in _MARKS if head.startswith(mark))
    unmarked = (encoding for zeros, encoding in _ZEROS if re.match(zeros, head))
    return next(marked, None) or next(unmarked, "utf-8")
