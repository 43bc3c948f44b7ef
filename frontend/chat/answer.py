"""Turns the tokens of one choice into events.

An answer is a row of blocks: thoughts, texts and calls. Each block opens, grows by deltas and
closes, and then the answer ends. Every protocol writes its stream and its whole reply from these.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from samebit.frontend.api.outputs import CompletionOutput
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.chat.reader import Kind, Piece, Reader, ReadingPlan
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.detokenizer import Detokenizer

BlockKind = Literal["thought", "text", "call"]


@dataclass(slots=True)
class Block:
    kind: BlockKind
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

    __slots__ = ("_block", "_tokens", "blocks", "last")

    def __init__(self, tokens: "TokenReader | None") -> None:
        """Without `tokens`, the whole output is read as text."""
        self.blocks: list[Block] = []
        self.last: CompletionOutput | None = None  # the output that ended the answer
        self._tokens = tokens
        self._block: Block | None = None  # the open one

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
        events: list[Event] = []
        pieces: Sequence[tuple[Kind, str]]
        pieces = self._tokens.read(output) if self._tokens else (("text", output.text),)
        block = self._block
        for kind, text in pieces:
            if kind == "call":
                block = self._open(kind, events, name=text)
                continue
            if kind != "arguments" and (block is None or block.kind != kind):
                block = self._open(kind, events)
            if block and text:
                block.deltas.append(text)
                events.append(Event("delta", block, text))
        if output.finish_reason:
            self.last, block = output, block or self._open("text", events)
            events += Event("close", block), Event("end", block)
        return events

    def _open(self, kind: BlockKind, events: list[Event], name: str = "") -> Block:
        if self._block:
            events.append(Event("close", self._block))
        events.append(Event("open", Block(kind, len(self.blocks), name)))
        self._block = Block(kind, len(self.blocks), name)
        self.blocks.append(self._block)
        return self._block


class TokenReader:
    """Reads a choice's text, with the special tokens that are markers put back in their places.

    The text has the last word: a stop string or a stop token has been cut from it, and not from
    the tokens.
    """

    __slots__ = (
        *("num_reasoning_tokens", "_reader", "_codec", "_skipped", "_markup", "_detokenizer"),
        *("_waiting", "_text"),
    )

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
        self._waiting: tuple[tuple[int, str], ...] = ()
        self._text = ""

    def read(self, completion: CompletionOutput) -> list[Piece]:
        reader, is_last = self._reader, completion.finish_reason is not None
        waiting = [*self._waiting]
        for token_id in completion.token_ids:
            name = self._codec.decode([token_id]) if token_id in self._skipped else ""
            marker = name if name and name in self._markup else ""
            waiting.append((len(self._detokenizer.push(token_id)), marker))
        text, at, num_fed = self._text + completion.text, 0, 0
        for length, marker in waiting:
            if at + length > len(text):
                break
            was_thinking = reader.is_thinking
            reader.feed(marker or text[at : at + length], shown=not marker)
            self.num_reasoning_tokens += was_thinking or reader.is_thinking
            at, num_fed = at + length, num_fed + 1
        self._text, self._waiting = text[at:], tuple(waiting[num_fed:])
        if is_last:
            reader.feed(self._text)
            is_eos = completion.finish_reason == "stop" and completion.stop_reason is None
            reader.end(was_cut=not is_eos)
        return reader.take()
