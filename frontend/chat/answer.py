"""Turns the tokens of one choice into events.

An answer is a row of blocks: thoughts, texts and calls. Each block opens, grows by deltas and
closes, and then the answer ends. Every protocol writes its stream and its whole reply from these.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from samebit.frontend.api.outputs import CompletionOutput
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.chat.reader import Kind, Piece, Reader, ReadingPlan
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.detokenizer import Detokenizer


@dataclass
class Block:
    kind: Literal["thought", "text", "call"]
    index: int  # among the answer's blocks
    name: str = ""  # of a call's tool
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The text so far. A call's text is its arguments."""
        return "".join(self.deltas)

    @property
    def arguments(self) -> dict[str, Any] | None:
        """The call's parsed arguments, or None if it was cut short or broke in mid-stream."""
        try:
            return msgspec.json.decode(self.text, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return None


class Event(msgspec.Struct):
    kind: Literal["open", "delta", "close", "end"]
    block: Block  # empty when it opens; the last one at the end
    delta: str = ""


class AnswerReader:
    """Reads one choice's outputs, and keeps the answer that its events add up to."""

    def __init__(self, tokens: "TokenReader | None") -> None:
        """Without `tokens`, the whole output is read as text."""
        self.blocks: list[Block] = []
        self.last: CompletionOutput | None = None  # the output that ended the answer
        self._tokens = tokens

    @property
    def was_cut(self) -> bool:
        """Whether the answer ran into the token limit or the end of the context."""
        return self.last is not None and self.last.finish_reason == "length"

    @property
    def has_whole_call(self) -> bool:
        return any(block.kind == "call" and block.arguments is not None for block in self.blocks)

    @property
    def num_reasoning_tokens(self) -> int:
        return self._tokens.num_reasoning_tokens if self._tokens else 0

    def read(self, output: CompletionOutput) -> list[Event]:
        blocks = self.blocks
        events: list[Event] = []
        pieces: Sequence[tuple[Kind, str]]
        pieces = self._tokens.read(output) if self._tokens else [("text", output.text)]
        for kind, text in pieces:
            if kind == "call":
                events += self._open(Block(kind, len(blocks), name=text))
                continue
            if kind != "arguments" and not (blocks and blocks[-1].kind == kind):
                events += self._open(Block(kind, len(blocks)))
            if text:
                blocks[-1].deltas.append(text)
                events.append(Event("delta", blocks[-1], text))
        if output.finish_reason:
            self.last = output
            events += [] if blocks else self._open(Block("text", 0))
            events += Event("close", blocks[-1]), Event("end", blocks[-1])
        return events

    def _open(self, block: Block) -> list[Event]:
        closing = [Event("close", last) for last in self.blocks[-1:]]
        self.blocks.append(block)
        return [*closing, Event("open", replace(block, deltas=[]))]


class TokenReader:
    """Reads a choice's text, with the special tokens that are markers put back in their places.

    The text has the last word: a stop string or a stop token has been cut from it, and not from
    the tokens.
    """

    def __init__(
        self, plan: ReadingPlan, codec: Codec, params: SamplingParams, prompt_token_ids: list[int]
    ) -> None:
        self.num_reasoning_tokens = 0
        self._reader = Reader(plan)
        self._codec = codec
        self._skipped = codec.special_ids if params.skip_special_tokens else frozenset()
        self._markup = repr((plan.thought, plan.calls))
        self._detokenizer = Detokenizer(codec, prompt_token_ids, params.skip_special_tokens)
        # For each token that is still to be fed: how much of the text is its own, and its marker.
        self._waiting: deque[tuple[int, str]] = deque()
        self._text = ""

    def read(self, completion: CompletionOutput) -> list[Piece]:
        reader, is_last = self._reader, completion.finish_reason is not None
        for token_id in completion.token_ids:
            name = self._codec.decode([token_id]) if token_id in self._skipped else ""
            marker = name if name in self._markup else ""
            self._waiting.append((len(self._detokenizer.push(token_id)), marker))
        text, at = self._text + completion.text, 0
        while self._waiting and at + self._waiting[0][0] <= len(text):
            length, marker = self._waiting.popleft()
            was_thinking = reader.is_thinking
            reader.feed(marker or text[at : at + length], shown=not marker)
            self.num_reasoning_tokens += was_thinking or reader.is_thinking
            at += length
        self._text = text[at:]
        if is_last:
            reader.feed(self._text)
            is_eos = completion.finish_reason == "stop" and completion.stop_reason is None
            reader.end(was_cut=not is_eos)
        return reader.take()
