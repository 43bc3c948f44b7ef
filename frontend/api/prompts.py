"""The forms that a prompt can take."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import tzinfo
from typing import Any, NamedTuple, NotRequired, TypedDict


class ImageTile(NamedTuple):
    """An image, or a piece of one, as it was resized for the model."""

    height: int
    width: int
    pixels: bytes  # RGB, row by row

    def __repr__(self) -> str:
        return f"ImageTile(height={self.height}, width={self.width}, ...)"


class PlacedImage(NamedTuple):
    source: Any
    place: str  # where the request has it, for an error to name


class _Images(TypedDict, total=False):
    # {"image": one or a list}: PIL images, files' bytes, or an output's `prompt_tiles`.
    multi_modal_data: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None


class TextPrompt(_Images):
    prompt: str
    cache_salt: NotRequired[str | None]  # only prompts with the same salt share cached blocks


class TokensPrompt(_Images):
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
    mm_processor_kwargs: Mapping[str, Any] | None = None  # how to resize its images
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
