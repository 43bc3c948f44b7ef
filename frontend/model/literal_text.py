"""Tokenizes a text in parts of which a control token's spelling is only text."""

import os
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

Span = tuple[int, int]  # the start and the end of a slice of a text

# Added tokens are also runs of spaces and plain words. A tag has a word between two signs.
_TAG = re.compile(r"[^\w\s]\W*\w.*[^\w\s]")


@dataclass
class LiteralEncoding:
    """The fields of `tokenizers.Encoding` that a prompt is made from."""

    ids: list[int]
    special_tokens_mask: list[int]  # 1 for the tokens that the tokenizer put around the text

    @property
    def sequence_ids(self) -> list[int | None]:
        return [None if is_added else 0 for is_added in self.special_tokens_mask]

    def __len__(self) -> int:
        return len(self.ids)


class LiteralTokenizer:
    """A twin of a tokenizer, which knows each special token and tag only by a secret alias.

    The twin reads the whole text at once, so a literal span merges with its neighbours as any text.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._added = {
            token_id: token
            for token_id, token in backend.get_added_tokens_decoder().items()
            if not (token.special and backend.encode_special_tokens)
        }
        secret = secrets.token_hex(8)
        self._aliases = {
            token.content: f"\0{secret}{token_id}\0"
            for token_id, token in self._added.items()
            if token.special or _TAG.fullmatch(token.content)
        }
        self.tags = re.compile(_any_of(self._aliases) or "(?!)")  # finds what has an alias

    def with_aliases(self, text: str, literal_spans: Sequence[Span]) -> str:
        """Returns the text for `encode`. The spans are in order and do not overlap."""
        parts, position = [], 0
        for start, end in [*literal_spans, (len(text), len(text))]:
            before = self.tags.sub(lambda tag: self._aliases[tag[0]], text[position:start])
            parts += [before, text[start:end]]
            position = end
        return "".join(parts)

    def encode(self, text: str, *, add_special_tokens: bool) -> LiteralEncoding:
        twin, true_ids = self._twin
        (encoding,) = twin.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        result = LiteralEncoding([], [])
        for token_id, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            ids = [token_id] if is_added else true_ids.get(token_id, [token_id])
            result.ids += ids
            result.special_tokens_mask += [is_added] * len(ids)
        return result

    @cached_property
    def _twin(self) -> tuple[Any, dict[int, list[int]]]:
        """The twin, and the true ids for those of its own ids that differ."""
        from tokenizers import AddedToken, Tokenizer

        model = self._backend.model
        twin = Tokenizer(model)  # which shares the vocabulary
        for step in ("normalizer", "pre_tokenizer", "post_processor"):
            if (value := getattr(self._backend, step)) is not None:
                setattr(twin, step, value)
        tokens = {
            token_id: AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if (alias := self._aliases.get(token.content))
            else token
            for token_id, token in self._added.items()
        }
        twin.add_tokens(list(tokens.values()))
        true_ids: dict[Any, list[int]] = {
            twin.token_to_id(t.content): [i] for i, t in tokens.items()
        }
        # A vocabulary can hold a tag as an ordinary piece too, as Unigram's do. The unknown token
        # also stands for other text, and stays.
        unknown = {piece.id for piece in model.tokenize("\U0010fffd")}
        for tag in self._aliases:
            if (piece_id := model.token_to_id(tag)) is not None and piece_id not in unknown:
                true_ids[piece_id] = [piece.id for char in tag for piece in model.tokenize(char)]
        return twin, true_ids


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of the words. It is a trie, as some tokenizers have thousands."""
    branches = []
    for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1]):
        alike = list(group)
        prefix = os.path.commonprefix(alike)  # noqa: RUF071
        rest = _any_of(word[len(prefix) :] for word in alike) if first else ""
        branches.append(re.escape(prefix) + rest)
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
