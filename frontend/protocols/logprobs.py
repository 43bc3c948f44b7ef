"""Logprobs in the shapes of completions, of chat and of vLLM."""

import math
from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from samebit.frontend.api.outputs import Logprob
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.protocols.encoding import LazyList

FLOOR = -9999.0  # stands for -inf, which JSON lacks; OpenAI uses the same number

Position = Mapping[int, Logprob]


class RankedLogprob(Struct):
    logprob: float
    rank: int | None
    decoded_token: str | None


class CompletionLogprobs(Struct):
    tokens: Sequence[str]
    token_logprobs: Sequence[float | None]
    top_logprobs: Sequence[dict[str, float] | None]
    text_offset: list[int]


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: Sequence[TokenLogprob]


class LogprobWriter:
    def __init__(self, codec: Codec | None, *, ids_as_names: bool) -> None:
        self._codec = codec
        self._ids_as_names = ids_as_names or codec is None

    def for_completion(
        self,
        token_ids: Sequence[int],
        positions: Sequence[Position | None],
        offsets: list[int],
    ) -> CompletionLogprobs:
        return CompletionLogprobs(
            LazyList(self._name, token_ids),
            LazyList(_own_value, token_ids, positions),
            LazyList(self._by_name, positions),
            offsets,
        )

    def for_chat(
        self,
        token_ids: Sequence[int],
        positions: Sequence[Position],
        num_best: int,
        asked_ids: Collection[int],
    ) -> ChatLogprobs:
        def write(token_id: int, position: Position) -> TokenLogprob:
            ranked = sorted((-entry.logprob, other, entry) for other, entry in position.items())
            top = [
                TopLogprob(self._name(other), _value(entry), list(self._bytes(other)))
                for place, (_, other, entry) in enumerate(ranked)
                if place < num_best or other in asked_ids
            ]
            name, value = self._name(token_id), _value(position[token_id])
            return TokenLogprob(name, value, list(self._bytes(token_id)), top)

        return ChatLogprobs(LazyList(write, token_ids, positions))

    def _by_name(self, position: Position | None) -> dict[str, float] | None:
        """Returns logprobs by token name. Of two alike, the later is named by its id."""
        if not position:
            return None
        named: dict[str, float] = {}
        for token_id, entry in position.items():
            name = self._name(token_id)
            named[f"token_id:{token_id}" if name in named else name] = _value(entry)
        return named

    def _name(self, token_id: int) -> str:
        if self._ids_as_names:
            return f"token_id:{token_id}"
        raw = self._bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _bytes(self, token_id: int) -> bytes:
        return self._codec.token_bytes(token_id) if self._codec else b""


def by_token_id(positions: Sequence[Position | None]) -> Sequence[dict[int, RankedLogprob] | None]:
    return LazyList(_ranked, positions)


def _ranked(position: Position | None) -> dict[int, RankedLogprob] | None:
    if not position:
        return None
    return {i: RankedLogprob(_value(e), e.rank, e.decoded_token) for i, e in position.items()}


def _own_value(token_id: int, position: Position | None) -> float | None:
    return _value(position[token_id]) if position else None


def _value(entry: Logprob) -> float:
    return FLOOR if entry.logprob == -math.inf else entry.logprob
