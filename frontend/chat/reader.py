"""Splits a model's text into thoughts, text and tool calls, as it is written."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from samebit.frontend.chat import harmony
from samebit.frontend.chat.calls import CallReader
from samebit.frontend.chat.cursor import Cursor, MismatchError, Parsing
from samebit.frontend.chat.formats import HARMONY_CALL, CallForm, ThoughtForm
from samebit.frontend.chat.literals import to_json
from samebit.frontend.chat.schemas import Schema

Kind = Literal["thought", "text", "call", "arguments"]

_JSON_LINE = "\n{"


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call: the tool's name. Its arguments follow.


@dataclass(frozen=True, kw_only=True)
class ReadingPlan:
    thought: ThoughtForm
    starts_in_thought: bool = False  # the prompt has opened one
    splits_reasoning: bool = True  # False: a thought stays in the content, but for Harmony's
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

    __slots__ = ("_give", "_held", "_kind", "_trims")

    def __init__(self, kind: Kind, give: Callable[[Kind, str], None], *, trims: bool) -> None:
        self._kind, self._give = kind, give
        self._held = ""
        self._trims = trims

    def write(self, text: str) -> None:
        text = text.lstrip() if self._trims else text
        if solid := text.rstrip():
            self._give(self._kind, self._held + solid)
            self._held, self._trims = "", False
        self._held += text[len(solid) :]

    def trim(self) -> None:
        self._held, self._trims = "", True

    def flush(self) -> None:
        self._give(self._kind, self._held)


class Reader:
    """Parses text into pieces. How the text was cut changes nothing, and no text makes it raise."""

    __slots__ = (
        *("is_thinking", "_plan", "_cursor", "_pieces", "_content", "_reasoning", "_num_calls"),
        *("_was_cut", "_openers", "_json_closers", "_parser"),
    )

    def __init__(self, plan: ReadingPlan) -> None:
        self.is_thinking = plan.starts_in_thought
        self._plan = plan
        self._cursor = Cursor()
        self._pieces: list[Piece] = []
        self._content = _Prose("text", self._give, trims=False)
        self._reasoning = _Prose("thought", self._give, trims=True)
        self._num_calls = 0
        self._was_cut = False
        self._openers = sorted({form.opener for form in plan.calls if form.opener})
        # JSON that one of these follows is a call whose opener the model has left out.
        self._json_closers = [f.closer for f in plan.calls if f.is_json and f.closer[:1] == "<"]
        self._parser = self._read_messages() if plan.thought.is_harmony else self._read()

    def feed(self, text: str, *, shown: bool = True) -> None:
        self._cursor.append(text, shown=shown)
        next(self._parser, None)

    def end(self, *, was_cut: bool = False) -> None:
        """Ends the text. `was_cut` says that a limit or a stop ended it, and not the model."""
        self._cursor.has_ended, self._was_cut = True, was_cut
        next(self._parser, None)

    def take(self) -> list[Piece]:
        """Returns the pieces that have become certain since the last call."""
        given, self._pieces = self._pieces, []
        if len(given) < 2:
            return given
        pieces: list[Piece] = []
        for kind, run in groupby(given, lambda piece: piece.kind):
            texts = [piece.text for piece in run]
            pieces += [
                Piece(kind, text) for text in (texts if kind == "call" else ["".join(texts)])
            ]
        return pieces

    def _give(self, kind: Kind, text: str) -> None:
        self._num_calls += kind == "call"
        is_surplus = kind in ("call", "arguments") and self._num_calls > 1
        if (text or kind == "call") and (not is_surplus or self._plan.parallel):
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
            yield from self._read_named(plan.named_tool)

    def _read_named(self, tool: str) -> Parsing[None]:
        """Reads the whole answer as this tool's arguments, which only a cut can break."""
        cursor = self._cursor
        yield from cursor.skip_space()
        if self._plan.streams_arguments:
            self._give("call", tool)
            yield from cursor.until((), lambda text: self._give("arguments", text))
            return
        texts: list[str] = []
        yield from cursor.until((), texts.append)
        if to_json(text := "".join(texts)) is None:
            self._give("text", text)
        else:
            self._give_calls([Piece("call", tool), Piece("arguments", text)])

    def _read_thought(self) -> Parsing[None]:
        cursor, form = self._cursor, self._plan.thought
        prose = self._reasoning if self._plan.splits_reasoning else self._content
        self.is_thinking = True
        # A model may repeat the opener that the prompt has written.
        prose.write((yield from cursor.skip_space()))
        if (yield from cursor.sees(form.opener)):
            self._pass_marker(form.opener)
        while marker := (yield from cursor.until([form.closer, *self._openers], prose.write)):
            if marker == form.closer:
                self._pass_marker(form.closer)
                self.is_thinking = False
                return
            yield from self._read_drafts(prose)

    def _read_drafts(self, prose: _Prose) -> Parsing[None]:
        """Reads calls inside a thought. They stay thought unless the model ends its turn there."""
        cursor, start, closer = self._cursor, self._cursor.at, self._plan.thought.closer
        calls: list[Piece] = []
        are_whole = True
        while are_whole and (opener := (yield from cursor.sees_any(self._openers))):
            are_whole = yield from self._read_any_form(opener, calls)
            yield from cursor.skip_space()
        is_last = are_whole and not (yield from cursor.peek()) and not self._was_cut
        end = cursor.at
        if is_last and closer not in cursor.text[start:]:
            self.is_thinking = False
            self._give_calls(calls)
            self._content.trim()
            return
        cursor.at = start
        while cursor.at < end and not (yield from cursor.sees(closer)):
            cursor.copy(cursor.at + 1, prose.write)

    def _pass_marker(self, marker: str) -> None:
        end = self._cursor.at + len(marker)
        if self._plan.splits_reasoning:
            self._cursor.at = end
            self._content.trim()
        else:
            self._cursor.copy(end, self._content.write)

    def _read_answer(self) -> Parsing[None]:
        cursor, layout = self._cursor, self._plan.thought.layout
        self._content.write((yield from cursor.skip_space()))
        yield from self._read_calls("", self._read_bare(may_end=True))
        has_bare_json = any(form.is_json and not form.opener for form in self._plan.calls)
        markers = [*self._openers, *layout, *[_JSON_LINE] * has_bare_json]
        while marker := (yield from cursor.until(markers, self._content.write)):
            if marker in layout:
                self._pass_marker(marker)
            elif marker == _JSON_LINE:
                cursor.copy(cursor.at + 1, self._content.write)
                yield from self._read_calls("", self._read_bare(may_end=False))
            else:
                yield from self._read_calls(marker, self._read_any_form(marker))
        self._content.flush()

    def _read_calls(self, opener: str, reading: Parsing[bool]) -> Parsing[None]:
        """Runs `reading`. If that finds no call, what it has read becomes content.

        So nothing is read over and over, and a call quoted inside a broken one is not run.
        """
        cursor, start = self._cursor, self._cursor.at
        if (yield from reading):
            self._content.trim()
        else:
            # Not for a bare call, whose bracket may have been the start of a marker.
            end, cursor.at = cursor.at if opener else start, start
            cursor.copy(end, self._content.write)

    def _read_bare(self, *, may_end: bool) -> Parsing[bool]:
        """Reads calls without an opener. A closer must follow, or with `may_end` the end."""
        if self._plan.only_calls:
            return (yield from self._read_any_form(""))
        cursor = self._cursor
        calls: list[Piece] = []
        if not (yield from self._read_any_form("", calls)):
            return False
        yield from cursor.skip_space()
        if closer := (yield from cursor.sees_any(self._json_closers)):
            cursor.at += len(closer)
        elif not may_end or (yield from cursor.peek()):
            return False
        self._give_calls(calls)
        return True

    def _read_any_form(self, opener: str, kept: list[Piece] | None = None) -> Parsing[bool]:
        """Tries each form. If none fits, the cursor stays where the furthest one broke."""
        cursor = self._cursor
        start = end = cursor.at + len(opener)
        for form in self._plan.calls:
            if form.opener == opener:
                cursor.at = start
                if (yield from self._read_form(form, kept)):
                    return True
                end = max(end, cursor.at)
        cursor.at = end
        return False

    def _read_form(
        self, form: CallForm, kept: list[Piece] | None = None, name: str = ""
    ) -> Parsing[bool]:
        """Gives out the calls, or else adds them to `kept`."""
        plan, cursor = self._plan, self._cursor
        streams = plan.streams_arguments and kept is None and not form.is_slip
        held: list[Piece] = []
        given_up_to = None  # the place in the text

        def begin(name: str) -> None:
            # With no marker, only a tool's name tells a call from text.
            if not form.is_marked and name not in plan.tools:
                raise MismatchError
            held.append(Piece("call", name))

        def write(text: str) -> None:
            nonlocal given_up_to
            held.append(Piece("arguments", text))
            if streams:
                self._give_calls(held)
                given_up_to = cursor.at

        try:
            yield from CallReader(cursor, plan.tools, begin, write).read(form, name)
        except MismatchError:
            if given_up_to is None:
                return False
            cursor.at = given_up_to  # the rest is content
            return True
        if kept is None:
            self._give_calls(held)
        else:
            kept += held
        return True

    def _give_calls(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            self._give(*piece)
        pieces.clear()

    def _read_messages(self) -> Parsing[None]:
        """Reads Harmony. Its thoughts are always split off, as its headers are no text."""
        cursor, ends = self._cursor, (harmony.END, harmony.CALL)
        if not self.is_thinking:
            self._content.write((yield from cursor.skip_space()))
            if (yield from cursor.sees("to=")):  # the prompt has begun this header
                yield from self._read_header()
        markers = (harmony.START, harmony.CHANNEL, *ends)
        while True:
            prose = self._reasoning if self.is_thinking else self._content
            if not (marker := (yield from cursor.until(markers, prose.write))):
                break
            self.is_thinking = False
            if marker in ends:
                cursor.at += len(marker)
                self._content.trim()
            else:
                yield from self._read_header()
        self._content.flush()

    def _read_header(self) -> Parsing[None]:
        """Reads a Harmony header and, if it names a tool, the call's arguments."""
        plan, cursor, start = self._plan, self._cursor, self._cursor.at
        marker = yield from cursor.until((harmony.MESSAGE, harmony.END), lambda _: None)
        header = harmony.parse_header(cursor.text[start : cursor.at])
        if header and marker is None and self._was_cut:
            return
        if header and marker == harmony.MESSAGE:
            cursor.at += len(marker)
            name = header.recipient.removeprefix(harmony.FUNCTIONS)
            is_call = name and plan.calls and (name != header.recipient or name in plan.tools)
            if not is_call or (yield from self._read_form(HARMONY_CALL, name=name)):
                # A message to a tool that the caller lacks, such as a browser, is no answer.
                self.is_thinking = not is_call and (header.channel == "analysis" or bool(name))
                self._content.trim()
                return
        end, cursor.at = cursor.at, start
        cursor.copy(end, self._content.write)
