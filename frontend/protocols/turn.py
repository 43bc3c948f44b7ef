"""What Responses and Messages share: a chat with one choice, whose reply is a list of blocks."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from msgspec import UNSET, UnsetType

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.outputs import CompletionOutput, RequestOutput
from samebit.frontend.chat.reader import Piece
from samebit.frontend.protocols.chat_completions import Chat, parse_arguments
from samebit.frontend.protocols.errors import ApiError, to_api_error
from samebit.frontend.protocols.generation import Chunk
from samebit.frontend.protocols.replies import Reply
from samebit.frontend.protocols.requests import ChatRequest, RequestBody
from samebit.frontend.protocols.service import ReplyMeta, Service

Event = dict[str, Any]


class TurnRequest(RequestBody, kw_only=True):
    """The fields that mean what they mean in a chat completion."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_ids: bool = False


class TurnReply(Reply, kw_only=True):
    seed: int
    prompt_token_ids: list[int] | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET


def to_chat_request(request: TurnRequest, **translated: Any) -> ChatRequest:
    shared = {name: getattr(request, name) for name in TurnRequest.__struct_fields__}
    return ChatRequest(**shared | translated)


def function_tool(tool: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """In chat's form. Keys keep their order, which a template writes; `names` lists them."""
    function = {names[k]: value for k, value in tool.items() if k in names and value is not None}
    return {"type": "function", "function": function}


def require(holder: Any, path: str, key: str) -> Any:
    if holder.get(key) is None:
        raise ApiError(f"{path}.{key} is required", param=f"{path}.{key}")
    return holder[key]


def unsupported(path: str, kind: object, advice: str) -> ApiError:
    return ApiError(f"{path} has the type {kind!r}, and {advice}", param=path)


@dataclass
class Block:
    kind: Literal["reasoning", "content", "call"]
    number: int
    name: str = ""  # of the tool
    call_id: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> dict[str, Any] | None:
        """None unless this is a whole call."""
        return parse_arguments(self.text) if self.kind == "call" else None


class Turn(Chat):
    """A whole reply is what a stream's events add up to."""

    field_names: ClassVar[Mapping[str, str]]  # this protocol's, for those of a chat

    def __init__(self, service: Service, request: ChatRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        if self._tool_choice.is_forced:
            request.response_format = None  # it is about text, and there will be none
        self._splits_reasoning, self._streams_arguments = True, request.stream
        self._blocks: list[Block] = []
        self._token_ids: list[int] = []
        self._fingerprint = ""
        self._last: CompletionOutput | None = None  # set once the choice has finished
        self._events: list[Event] = []

    @classmethod
    @contextmanager
    def own_field_names(cls) -> Iterator[None]:
        try:
            yield
        except (ApiError, RequestError) as cause:
            error = to_api_error(cause)
            if (name := cls.field_names.get(error.param or "")) is None:
                raise
            message = str(error).removeprefix(f"{error.param}: ")
            raise ApiError(f"{name}: {message}", param=name, code=error.code) from None

    @abstractmethod
    def _whole(self) -> TurnReply:
        """The reply so far."""

    @abstractmethod
    def _start_events(self) -> list[Event]: ...

    @abstractmethod
    def _open_events(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _delta_event(self, block: Block, text: str) -> Event: ...

    @abstractmethod
    def _close_events(self, block: Block) -> list[Event]: ...

    @abstractmethod
    def _end_events(self) -> list[Event]: ...

    def _render_whole(self, outputs: Sequence[RequestOutput]) -> Reply:
        self._render_chunks(0, outputs[0])
        return self._whole()

    def _render_chunks(self, index: int, output: RequestOutput) -> Sequence[Chunk]:
        self._fingerprint = output.fingerprint
        self._events = [] if self._firsts else self._start_events()
        self._choices(index, output)
        if self._last is not None:
            if not self._blocks:
                self._add(Piece("content", ""))
            self._events += self._close_events(self._blocks[-1]) + self._end_events()
        return list(self._events)

    def _read(self, completion: CompletionOutput) -> list[Piece]:
        self._token_ids += completion.token_ids
        for piece in super()._read(completion):
            self._add(piece)
        self._last = completion if completion.finish_reason else None
        return []

    def _add(self, piece: Piece) -> None:
        blocks, (kind, text) = self._blocks, piece
        if kind != "arguments" and (kind == "call" or not blocks or blocks[-1].kind != kind):
            self._events += self._close_events(blocks[-1]) if blocks else []
            blocks.append(Block(kind, len(blocks)))
            if kind == "call":
                blocks[-1].name, blocks[-1].call_id = text, self._call_id(0, len(blocks))
            self._events += self._open_events(blocks[-1])
        if kind != "call" and text:
            blocks[-1].pieces.append(text)
            self._events.append(self._delta_event(blocks[-1], text))

    @property
    def _was_cut(self) -> bool:
        return self._last is not None and self._last.finish_reason in ("length", "abort")

    def _common_fields(self, kind: str) -> dict[str, Any]:
        """Those of `TurnReply`."""
        fields = self._service.reply_fields(kind, self.request, self._meta, self._fingerprint)
        common = {**fields, "id": f"{kind}_{self._meta.id}", "seed": self._seed(0)}
        if self.request.return_token_ids:
            common["prompt_token_ids"] = self.states[0].prompt_token_ids
            common["token_ids"] = list(self._token_ids)
        return common
