"""Feeds a choice's tokens to the reader."""

from collections import deque

from samebit.frontend.api.outputs import CompletionOutput
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.chat.reader import Piece, Reader, ReadingPlan
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.detokenizer import Detokenizer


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
            reader.end()
        return reader.take()
