"""A model's tokenizer, as the engine uses it: text to ids, and ids to raw bytes."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from samebit.frontend.model.fingerprint import digest_tokenizer
from samebit.frontend.model.gguf_tokenizer import GgufTokenizer
from samebit.frontend.model.literal_text import LiteralTokenizer
from samebit.workers.protocol import CheckpointError

if TYPE_CHECKING:
    from tokenizers import Encoding

# Only the batch call releases the GIL. It also starts a thread pool, so short texts avoid it.
_LONG_TEXT_CHARS = 8192
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a printable byte as itself, and the others as characters from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class _Table(dict[int, bytes]):
    """Each token's bytes, computed on first lookup, as most of a vocabulary is never used."""

    def __init__(self, compute: Callable[[int], bytes]) -> None:
        self._compute = compute

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = value = self._compute(token_id)
        return value


class Codec:
    """Encodes and decodes, on any thread, with a tokenizer of transformers that it takes over."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise CheckpointError(f"{type(tokenizer).__name__} is not backed by `tokenizers`")
        self._tokenizer = tokenizer
        self._lent: Any = None
        self.backend = tokenizer.backend_tokenizer
        # tokenizer.json may ask for both. Padding would reach a mean, and nothing is cut unasked.
        self.backend.no_padding()
        self.backend.no_truncation()
        if getattr(self.backend.model, "dropout", None):  # random merges, meant for training
            self.backend.model.dropout = None
        self.digest = digest_tokenizer(self.backend)
        self.bos_token_id: int | None = tokenizer.bos_token_id
        self.eos_token_id: int | None = tokenizer.eos_token_id
        self.gives_token_types = "token_type_ids" in tokenizer.model_input_names
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.added_tokens: dict[int, str] = {i: token.content for i, token in added.items()}
        self._decoder = self.backend.decoder
        steps = b"" if self._decoder is None else self._decoder.__getstate__()
        self._is_byte_level = b'"ByteLevel"' in steps
        self.has_byte_tokens = b'"ByteFallback"' in steps
        # A token's own bytes. An id that the model has and the tokenizer lacks has none.
        self.token_bytes: Callable[[int], bytes] = _Table(self._find_bytes).__getitem__

    @cached_property
    def literal(self) -> LiteralTokenizer:
        return LiteralTokenizer(self.backend)

    def lend(self) -> Any:
        """Returns a copy for the user, as calling a tokenizer sets its padding and truncation."""
        if self._lent is None:
            own = self._tokenizer
            is_gguf = isinstance(own, GgufTokenizer)
            self._lent = own.for_transformers() if is_gguf else copy.deepcopy(own)
        return self._lent

    @property
    def chat_tokenizer(self) -> Any:
        """The user's copy if there is one, so that a template set on it takes effect."""
        return self._tokenizer if self._lent is None else self._lent

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        template: str | dict[str, str] | None = self.chat_tokenizer.chat_template
        return template

    def encode(self, text: str, pair: str | None = None, *, add_special_tokens: bool) -> Encoding:
        if len(text) + len(pair or "") < _LONG_TEXT_CHARS:
            encoding: Encoding = self.backend.encode(
                text, pair, add_special_tokens=add_special_tokens
            )
        else:
            batch = [text if pair is None else (text, pair)]
            (encoding,) = self.backend.encode_batch_fast(
                batch, add_special_tokens=add_special_tokens
            )
        return encoding

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        ids = list(token_ids)
        if len(ids) < _LONG_TEXT_CHARS:
            return str(self.backend.decode(ids, skip_special_tokens=skip_special_tokens))
        return str(self.backend.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0])

    def opening_bytes(self, token_id: int) -> bytes:
        """A token's bytes at the very start of a text, where some decoders drop a space."""
        own = self.token_bytes(token_id)
        if self._is_byte_level or not own or (len(own) == 1 and not own.isascii()):
            return own
        return self._join([self.backend.id_to_token(token_id)]).encode()

    def _find_bytes(self, token_id: int) -> bytes:
        token: str | None = self.backend.id_to_token(token_id)
        if token is None:
            return b""
        if self._is_byte_level:
            is_encoded = all(char in _BYTE_OF_CHAR for char in token)
            return bytes(map(_BYTE_OF_CHAR.__getitem__, token)) if is_encoded else token.encode()
        if self.has_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        return self._join(["a", token]).removeprefix(self._anchor).encode()

    @cached_property
    def _anchor(self) -> str:
        return self._join(["a"])

    def _join(self, tokens: list[str]) -> str:
        return " ".join(tokens) if self._decoder is None else str(self._decoder.decode(tokens))
