"""Turns token ids into text as they come.

The law: however the ids are grouped, the pieces and the final `flush` join to the decoding of the
context and the ids together, less the context's complete characters. Only the bytes of an
incomplete character are held back, and bytes that are not UTF-8 become U+FFFD.
"""

import re
from codecs import utf_8_decode
from collections.abc import Mapping, Sequence

from samebit.frontend.model.tokenizer import Codec

_MAX_PENDING_BYTES = 3
_NO_TOKENS: Mapping[int, str] = {}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


class Detokenizer:
    __slots__ = ("_at_start", "_codec", "_joined", "_last", "_omitted", "_pending")

    def __init__(
        self,
        codec: Codec,
        context: Sequence[int] = (),
        skip_special_tokens: bool = False,
        spaces_between_special_tokens: bool = True,  # False: not even those that a decoder adds
    ) -> None:
        self._codec = codec
        self._omitted = codec.special_ids if skip_special_tokens else frozenset()
        is_spaced = skip_special_tokens or spaces_between_special_tokens
        self._joined = _NO_TOKENS if is_spaced else codec.added_tokens
        self._last = -1
        tail = b""
        for token_id in reversed(context):
            if token_id not in self._omitted:
                tail = codec.token_bytes(token_id) + tail
                if len(tail) >= _MAX_PENDING_BYTES:
                    break
        self._at_start = not tail
        self._pending = self._decode(tail)[1]

    def push(self, token_id: int) -> str:
        """Takes a token, and returns the text that it adds."""
        if token_id in self._omitted:
            return ""
        is_alone = not (self._pending or self._at_start or self._joined)
        if is_alone and (data := self._codec.token_bytes(token_id)).isascii():
            return data.decode()
        text, self._pending = self._decode(self._pending + self._bytes(token_id))
        self._last = token_id
        if self._at_start:
            self._at_start = not self._codec.token_bytes(token_id)
        return text

    def peek(self, token_id: int) -> str:
        """Returns the text that this token would add."""
        if token_id in self._omitted:
            return ""
        return self._decode(self._pending + self._bytes(token_id))[0]

    def flush(self) -> str:
        text, self._pending = self._decode(self._pending, final=True)
        return text

    def _bytes(self, token_id: int) -> bytes:
        codec = self._codec
        if token_id in self._joined and self._last in self._joined:
            return self._joined[token_id].encode()
        return codec.opening_bytes(token_id) if self._at_start else codec.token_bytes(token_id)

    def _decode(self, data: bytes, final: bool = False) -> tuple[str, bytes]:
        if self._codec.has_byte_tokens:
            # Such tokenizers write one U+FFFD for each bad byte, and the others one for each run.
            text, used = utf_8_decode(data, "surrogateescape", final)
            return _ESCAPED_BYTE.sub("\ufffd", text), data[used:]
        text, used = utf_8_decode(data, "replace", final)
        return text, data[used:]
