"""The forms that a prompt can take."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import tzinfo
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]  # only prompts with the same salt share cached blocks


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]  # handed back in the output, and not read
    token_type_ids: NotRequired[list[int] | None]
    cache_salt: NotRequired[str | None]


@dataclass
class ChatPrompt:
    """A conversation, to be written out by a chat template."""

    messages: Sequence[Mapping[str, Any]]
    _: KW_ONLY
    chat_template: str | None = None  # None: the model's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    cache_salt: str | None = None
    now: float | None = None  # the time that the template sees, as from time.time(); None: today's
    time_zone: tzinfo | None = None  # in which it sees that time; None: the machine's


@dataclass
class PairPrompt:
    """Two texts that a cross-encoder reads together."""

    query: str
    document: str
    chat_template: str | None = None  # writes them, as the roles `query` and `document`


Prompt = str | list[int] | TextPrompt | TokensPrompt | ChatPrompt | PairPrompt
PromptType = Prompt  # vLLM's name
