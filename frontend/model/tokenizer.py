"""A model's tokenizer, as the engine uses it: text to ids, and ids to raw bytes."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from samebit.frontend.model.fingerprint import digest_tokenizer
from samebit.frontend.model.hub import VOCABULARIES, read_settings
from samebit.workers.protocol import CheckpointError

if TYPE_CHECKING:
    from tokenizers import Encoding

# AutoTokenizer imports torch, and the classes that it chooses between do not. For these pairs of a
# model type and a declared class its choice is plain. It is asked about every other pair.
_GENERIC = "TokenizersBackend"
PLAIN_CHOICES: dict[tuple[str, str | None], str] = {
    ("llama", "GPT2Tokenizer"): "GPT2Tokenizer",
    ("llama", "LlamaTokenizer"): "LlamaTokenizer",
    ("gpt2", None): "GPT2Tokenizer",
    ("gpt2", "GPT2Tokenizer"): "GPT2Tokenizer",
    ("qwen2", "Qwen2Tokenizer"): "Qwen2Tokenizer",
    ("qwen3", "Qwen2Tokenizer"): "Qwen2Tokenizer",
    ("bert", None): "BertTokenizer",
    ("bert", "BertTokenizer"): "BertTokenizer",
    ("distilbert", None): "BertTokenizer",
    ("distilbert", "DistilBertTokenizer"): "DistilBertTokenizer",
    ("roberta", None): "RobertaTokenizer",
    ("roberta", "RobertaTokenizer"): "RobertaTokenizer",
    ("xlm-roberta", None): "XLMRobertaTokenizer",
    ("xlm-roberta", "XLMRobertaTokenizer"): "XLMRobertaTokenizer",
    ("mistral", "LlamaTokenizer"): _GENERIC,
    **{
        (model_type, declared): _GENERIC
        for model_type in ("llama", "mistral", "qwen3", "gpt2", "bert", "distilbert", "roberta")
        for declared in (_GENERIC, "PreTrainedTokenizer")
    },
}
# Only the batch call releases the GIL. It also starts a thread pool, so short texts avoid it.
_LONG_TEXT_CHARS = 8192
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level vocabularies write a printable byte as itself, and the others as characters from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def load_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> Any:
    """What `AutoTokenizer.from_pretrained` gives, without importing torch where that can be."""
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARIES):
        raise CheckpointError(
            f"{folder} holds no tokenizer; name one with tokenizer=, or pass "
            "skip_tokenizer_init=True and give prompts as token ids"
        )
    import transformers

    config = read_settings(folder / "config.json")
    settings = read_settings(folder / "tokenizer_config.json")
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    pair = str(config.get("model_type")), str(declared).removesuffix("Fast") if declared else None
    name = None if "auto_map" in settings else PLAIN_CHOICES.get(pair)
    try:
        # That class forces SentencePiece's steps on any vocabulary, and so would lose the spaces of
        # DeepSeek's Llamas. AutoTokenizer's list of such models goes by hub name, not by folder.
        if name == "LlamaTokenizer" and _is_byte_level(folder / "tokenizer.json"):
            name = _GENERIC
        if name is not None:
            return getattr(transformers, name).from_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded: {error}") from error


def _is_byte_level(path: Path) -> bool:
    if not path.exists():
        return False
    parts = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
    return b'"ByteLevel"' in bytes(parts.get("decoder", b""))


class _Table(dict[int, bytes]):
    """Filled as ids are looked up: most of a vocabulary never is."""

    def __init__(self, compute: Callable[[int], bytes]) -> None:
        self._compute = compute

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = value = self._compute(token_id)
        return value


class Codec:
    """Safe on any thread. It takes over `tokenizer`, a tokenizer of transformers."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise CheckpointError(f"{type(tokenizer).__name__} is not backed by `tokenizers`")
        self._tokenizer = tokenizer
        self._lent: Any = None
        self.backend = tokenizer.backend_tokenizer
        # tokenizer.json may ask for both. Padding would reach a mean, and nothing is cut unasked.
        self.backend.no_padding()
        self.backend.no_truncation()
        self.digest = digest_tokenizer(self.backend)
        self.bos_token_id: int | None = tokenizer.bos_token_id
        self.eos_token_id: int | None = tokenizer.eos_token_id
        self.gives_token_types = "token_type_ids" in tokenizer.model_input_names
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self._decoder = self.backend.decoder
        steps = b"" if self._decoder is None else self._decoder.__getstate__()
        self._is_byte_level = b'"ByteLevel"' in steps
        self.has_byte_tokens = b'"ByteFallback"' in steps
        # A token's own bytes. An id that the model has and the tokenizer lacks has none.
        self.token_bytes: Callable[[int], bytes] = _Table(self._find_bytes).__getitem__

    def lend(self) -> Any:
        """A copy for the user, because calling it sets padding and truncation on its backend."""
        if self._lent is None:
            self._lent = copy.deepcopy(self._tokenizer)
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
        text: str = self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens)
        return text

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
