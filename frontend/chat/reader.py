"""Splits a model's text into thoughts, text and tool calls, as it is written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from samebit.frontend.chat.calls import CallReader
from samebit.frontend.chat.cursor import Cursor, MismatchError, Parsing
from samebit.frontend.chat.formats import CallForm, ThoughtForm
from samebit.frontend.chat.schemas import Schema

Kind = Literal["thought", "text", "call", "arguments"]


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call: the tool's name. Its arguments follow.


@dataclass(frozen=True, kw_only=True)
class ReadingPlan:
    thought: ThoughtForm
    starts_in_thought: bool = False  # the prompt has opened one
    splits_reasoning: bool = True  # False: a thought stays in the content, with its markers
    calls: tuple[CallForm, ...] = ()
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of each
    named_tool: str | None = None  # then the whole answer is this tool's arguments
    parallel: bool = True  # False: calls after the first are left out
    # False: a call is held until it is whole, and one that is cut or malformed stays content.
    # True: it is given out once its arguments begin, and they end where it breaks.
    # It is the same for a whole reply as for a stream, so that the two agree.
    streams_arguments: bool = False
    only_calls: bool = False  # a constraint sees to it that no text follows a call


class _Prose:
    """Holds back white space, which is layout if a call or a marker stands beside it."""

    def __init__(self, give: Callable[[str], None], *, trims: bool) -> None:
        self._give = give
        self._held = ""
        self._trims = trims

    def write(self, text: str) -> None:
        text = text.lstrip() if self._trims else text
        if solid := text.rstrip():
            self._give(self._held + solid)
            self._held, self._trims = "", False
        self._held += text[len(solid) :]

    def trim(self) -> None:
        self._held, self._trims = "", True

    def flush(self) -> None:
        self._give(self._held)


class Reader:
    """Joined, the pieces are the same wherever the text was cut. No text makes it raise."""

    def __init__(self, plan: ReadingPlan) -> None:
        self.is_thinking = plan.starts_in_thought
        self._plan = plan
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._content = _Prose(lambda text: self._give("text", text), trims=False)
        self._reasoning = _Prose(lambda text: self._give("thought", text), trims=True)
        self._num_calls = 0
        self._parser = self._read()

    def feed(self, text: str, *, shown: bool = True) -> None:
        self._cursor.append(text, shown=shown)
        next(self._parser, None)

    def end(self) -> None:
        self._cursor.has_ended = True
        next(self._parser, None)

    def take(self) -> list[Piece]:
        """Returns the pieces that have become certain since the last call."""
        pieces: list[Piece] = []
        for kind, run in groupby(self._pieces, lambda piece: piece.kind):
            texts = [piece.text for piece in run]
            pieces += [
                Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)])
            ]
        self._pieces = []
        return pieces

    def _give(self, kind: Kind, text: str) -> None:
        self._num_calls += kind == "call"
        is_surplus = kind in ("call", "arguments") and self._num_calls > 1
        if (text or kind == "call") and (self._plan.parallel or not is_surplus):
            self._pieces.append(Piece(kind, text))

    def _read(self) -> Parsing[None]:
        plan, cursor = self._plan, self._cursor
        if plan.starts_in_thought:
            yield from self._read_thought()
        else:
            self._content.write((yield from cursor.skip_space()))
            if (yield from cursor.sees(plan.thought.opener)):
                yield from self._read_thought()
        if self.is_thinking:  # to the very end
            self._content.flush()
        elif plan.named_tool is None:
            yield from self._read_answer()
        else:
            yield from cursor.skip_space()
            self._give("call", plan.named_tool)
            yield from cursor.until((), lambda text: self._give("arguments", text))

    def _read_thought(self) -> Parsing[None]:
        cursor, form = self._cursor, self._plan.thought
        prose = self._reasoning if self._plan.splits_reasoning else self._content
        self.is_thinking = True
        # A model may repeat the opener that the prompt has written.
        prose.write((yield from cursor.skip_space()))
        if (yield from cursor.sees(form.opener)):
            self._pass_marker(form.opener)
        if (yield from cursor.until([form.closer], prose.write)):
            self._pass_marker(form.closer)
            self.is_thinking = False

    def _pass_marker(self, marker: str) -> None:
        end = self._cursor.at + len(marker)
        if self._plan.splits_reasoning:
            self._cursor.at = end
            self._content.trim()
        else:
            self._cursor.copy(end, self._content.write)

    def _read_answer(self) -> Parsing[None]:
        cursor, thought = self._cursor, self._plan.thought
        self._content.write((yield from cursor.skip_space()))
        yield from self._read_calls("")
        markers = {form.opener for form in self._plan.calls if form.opener} | {*thought.layout}
        if thought.answer:  # a model that marks its answers can think again after one
            markers.add(thought.opener)
        longest_first = sorted(markers, key=lambda marker: (-len(marker), marker))
        while marker := (yield from cursor.until(longest_first, self._content.write)):
            if marker == thought.opener:
                yield from self._read_thought()
            elif marker in thought.layout:
                self._pass_marker(marker)
            else:
                yield from self._read_calls(marker)
        self._content.flush()

    def _read_calls(self, opener: str) -> Parsing[None]:
        """What turns out to be no call is content, as far as it was read.

        So nothing is read over and over, and a call quoted inside a broken one is not run.
        """
        cursor, start = self._cursor, self._cursor.at
        end = start + len(opener)
        for form in self._plan.calls:
            if form.opener == opener:
                cursor.at = start + len(opener)
                if (yield from self._read_form(form)):
                    self._content.trim()
                    return
                # Not for a bare call, whose bracket may have been the start of a marker.
                end = max(end, cursor.at) if opener else end
        cursor.at = start
        cursor.copy(end, self._content.write)

    def _read_form(self, form: CallForm) -> Parsing[bool]:
        plan, cursor = self._plan, self._cursor
        held: list[Piece] = []
        given_up_to = None  # the place in the text
        # With no marker, JSON is a call only if no text follows it.
        needs_end = not form.opener and not plan.only_calls

        def begin(name: str) -> None:
            # With no marker, only a tool's name tells a call from an answer in JSON.
            if not form.opener and name not in plan.tools:
                raise MismatchError
            held.append(Piece("call", name))

        def write(text: str) -> None:
            nonlocal given_up_to
            held.append(Piece("arguments", text))
            if plan.streams_arguments and not needs_end:
                give_held()
                given_up_to = cursor.at

        def give_held() -> None:
            for piece in held:
                self._give(*piece)
            held.clear()

        try:
            yield from CallReader(cursor, plan.tools, begin, write).read(form)
            if needs_end:
                yield from cursor.skip_space()
                if (yield from cursor.peek()):
                    return False
        except MismatchError:
            if given_up_to is None:
                return False
            cursor.at = given_up_to  # the rest is content
            return True
        give_held()
        return True
