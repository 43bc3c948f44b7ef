"""A conversation, as every protocol hands it over, and the model that is to answer it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from functools import cached_property
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.params import StructuredOutputsParams
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat.formats import Format, format_of
from samebit.frontend.chat.grammar import control_tokens
from samebit.frontend.chat.template import thinking_variables
from samebit.frontend.model.tokenizer import Codec

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolMode = Literal["none", "auto", "required", "named"]


class ContentPart(TypedDict):
    type: str
    text: NotRequired[str]
    refusal: NotRequired[str | None]
    image_url: NotRequired[str | dict[str, Any] | None]
    detail: NotRequired[str | None]


class Function(TypedDict):
    name: Annotated[str, Meta(min_length=1, max_length=1024)]  # each choice may repeat it
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[Any]


class Tool(TypedDict):
    type: NotRequired[Literal["function"]]
    function: Function


@dataclass(kw_only=True)
class Conversation:
    """Messages and tools have the form that chat templates take, which is OpenAI's."""

    # What the model reads.
    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Tool] = ()
    documents: Sequence[Mapping[str, Any]] | None = None
    reasoning_effort: ReasoningEffort | None = None
    template_variables: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # None: unless the final message is continued

    # What it may write.
    tool_choice: ToolMode = "auto"
    chosen_tools: Sequence[str] = ()  # the only ones that may be called; empty: all
    parallel_tool_calls: bool = True
    response_format: StructuredOutputsParams | None = None  # holds the text, and allows calls
    structured_outputs: StructuredOutputsParams | None = None  # holds the whole output

    # How its answer is read; see ReadingPlan.
    splits_reasoning: bool = True
    streams_arguments: bool = False

    @property
    def forces_call(self) -> bool:
        return self.tool_choice in ("required", "named")


@dataclass(frozen=True)
class ChatModel:
    """How one model reads a conversation, and how it writes its thoughts and calls."""

    codec: Codec
    template: str | None = None  # None: the model's own
    template_variables: Mapping[str, Any] | None = None  # a conversation's own override these
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    time_zone: tzinfo | None = None  # None: the machine's

    @cached_property
    def format(self) -> Format:
        return format_of(self.codec, self.template, self.tool_call_parser, self.reasoning_parser)

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        return control_tokens(self.codec)

    def prompt(
        self, conversation: Conversation, now: float, cache_salt: str | None = None
    ) -> ChatPrompt:
        """Returns the prompt. The template sees the time `now`, so a result verifies any day."""
        add_generation_prompt = conversation.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not conversation.continue_final_message
        return ChatPrompt(
            conversation.messages,
            tools=conversation.tools or None,
            chat_template=self.template,
            chat_template_kwargs=self._variables(conversation),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            cache_salt=cache_salt,
            mm_processor_kwargs=conversation.mm_processor_kwargs,
            now=now,
            time_zone=self.time_zone,
        )

    def _variables(self, conversation: Conversation) -> dict[str, Any]:
        variables = dict(self.template_variables or {})
        if (effort := conversation.reasoning_effort) is not None:
            if effort == "none" and self.format.thought.is_harmony:
                message = 'this model always reasons; ask for the effort "low"'
                raise RequestError(message, "reasoning_effort")
            variables |= {"reasoning_effort": effort, **thinking_variables(effort != "none")}
        if conversation.documents is not None:
            variables["documents"] = conversation.documents
        return {**variables, **(conversation.template_variables or {})}
