"""What Responses and Messages share: a reply is the blocks of one answer."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from msgspec import UNSET, UnsetType

from samebit.frontend.api.errors import RequestAbortedError, RequestError
from samebit.frontend.api.outputs import RequestOutput, WeightSpan
from samebit.frontend.chat.answer import AnswerReader, Block, Event
from samebit.frontend.chat.conversation import Conversation, Tool
from samebit.frontend.protocols.bodies import Reply
from samebit.frontend.protocols.generation import Chunk, Generation, GenerationRequest, Output
from samebit.frontend.protocols.service import ReplyMeta, Service


class BlocksReply(Reply, kw_only=True):
    seed: int
    prompt_token_ids: list[int] | UnsetType = UNSET
    token_ids: list[int] | UnsetType = UNSET
    spans: list[WeightSpan] | UnsetType = UNSET  # if the weights were updated meanwhile


def function_tool(tool: Mapping[str, Any], names: Mapping[str, str]) -> Tool:
    """Renames a tool's keys by `names`, and keeps their order, which a template writes."""
    function: Any = {
        names[k]: value for k, value in tool.items() if k in names and value is not None
    }
    return {"type": "function", "function": function}


def unsupported(path: str, kind: object, advice: str) -> RequestError:
    return RequestError(f"{path} has the type {kind!r}, and {advice}", path)


class BlocksGeneration(Generation):
    __slots__ = ("_spans_so_far", "_token_ids")

    def __init__(self, service: Service, request: GenerationRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        self._token_ids: list[int] = []
        self._spans_so_far: list[WeightSpan] | UnsetType = UNSET

    async def prepare_conversation(self, conversation: Conversation, **sampling: Any) -> None:
        if conversation.forces_call:  # a format is about text, and there will be none
            conversation = replace(conversation, response_format=None)
        await super().prepare_conversation(conversation, **sampling)

    @abstractmethod
    def _reply(self) -> BlocksReply:
        """Returns the reply so far."""

    @abstractmethod
    def _event_chunks(self, event: Event) -> list[Chunk]: ...

    @property
    def _answer(self) -> AnswerReader:
        return self._answers[0]

    def _chunks(self, index: int, output: Output) -> list[Chunk]:
        chunks = []
        for event in self._read(output):
            chunks += self._event_chunks(event)
        return chunks

    def _whole(self, outputs: Sequence[RequestOutput]) -> Reply:
        self._read(outputs[0])
        return self._reply()

    def _read(self, output: Output) -> list[Event]:
        events = []
        for completion in output.outputs:
            if completion.finish_reason == "abort":
                # Neither protocol has such a reason to stop, and their clients retry this error.
                raise RequestAbortedError("a pause or /abort_requests ended it; send it again")
            self._token_ids += completion.token_ids
            self._spans_so_far = self._spans(completion)
            events += self._answers[0].read(completion)
        return events

    def _fields_so_far(self) -> dict[str, Any]:
        fields = self._reply_fields() | {"spans": self._spans_so_far}
        if self.request.return_token_ids:
            fields["prompt_token_ids"] = self.states[0].prompt_token_ids
            fields["token_ids"] = list(self._token_ids)
        return fields

    def _block_call_id(self, block: Block) -> str:
        return self._call_id(0, block.index + 1)
