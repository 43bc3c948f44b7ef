"""A tokenizer's part of the fingerprint.

Stored records outlive library versions, and those spell one tokenizer's JSON in different ways. So
this hashes the tables, and tries the steps around them on a fixed text. Any change here changes
every fingerprint.
"""

import json
from hashlib import sha256
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

# Case, accents in both forms, compatibility forms, digits, white space, punctuation and scripts.
_PROBE = (
    "The Quick fox's  DON'T\ttab\r\n\n  indent_1234567 3.14, (a+b)=c?! caf\u00e9 cafe\u0301 "
    "\ufb01ne \uff21\u00bd \u00a0\u200b\x01 \u0416\u0443\u043a \u0645\u0627\u0621 "
    "\u6771\u4eac\u3067 \ud55c\uad6d \u20ac5 \U0001f642 end . "
)


class _Model(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # ids, or Unigram's scores in order of id
    merges: list[tuple[str, str] | str] = []  # older versions join each pair with a space


def digest_tokenizer(backend: Any) -> str:
    """Hashes a `tokenizers.Tokenizer`, which must neither pad nor truncate."""
    model = msgspec.json.decode(backend.model.__getstate__(), type=_Model)
    if isinstance(model.vocab, dict):
        tokens = sorted(model.vocab, key=model.vocab.__getitem__)
        numbers = np.array(sorted(model.vocab.values()), "<i8").tobytes()
    else:
        tokens = [token for token, _ in model.vocab]
        # Scores were float32 in SentencePiece, and JSON parsers differ in a double's last bit.
        numbers = np.array([score for _, score in model.vocab], "<f4").tobytes()
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model.merges]
    added = sorted((i, t.content, t.special) for i, t in backend.get_added_tokens_decoder().items())
    # Added tokens may swallow the spaces beside them.
    text = _PROBE + "".join(f"{content} a{content}b " for _, content, _ in added[:8])
    parts = (
        "\0".join(tokens).encode(),
        numbers,
        "\0".join(merges).encode(),
        json.dumps([added, _try(backend, text), _try(backend, " a", "b ")]).encode(),
    )
    return sha256(b"".join(sha256(part).digest() for part in parts)).hexdigest()


def _try(backend: Any, *texts: str) -> object:
    try:
        encoding = backend.encode(*texts)
    except Exception:  # the library's only type; a vocabulary may lack a token for the unknown
        return None
    return encoding.ids, encoding.type_ids, backend.decode(encoding.ids, skip_special_tokens=False)
