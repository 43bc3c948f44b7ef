"""The reply bodies. A field that may be UNSET is ours or vLLM's, and is sent only on request."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from samebit.frontend.exactness.records import EncodedArray


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Reply(Struct, kw_only=True):
    id: str
    created: int
    model: str
    system_fingerprint: str


class RankedLogprob(Struct):
    logprob: float
    rank: int | None
    decoded_token: str | None


class Choice(Struct, kw_only=True):
    index: int
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    token_ids: list[int] | UnsetType = UNSET
    logits: EncodedArray | UnsetType = UNSET
    hidden_states: EncodedArray | UnsetType = UNSET


class CompletionLogprobs(Struct):
    tokens: Sequence[str]
    token_logprobs: Sequence[float | None]
    top_logprobs: Sequence[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Choice, kw_only=True):
    text: str
    logprobs: CompletionLogprobs | None = None
    seed: int | UnsetType = UNSET  # its prompt's, when there are several prompts
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: Sequence[dict[int, RankedLogprob] | None] | UnsetType = UNSET
    prompt_logits: EncodedArray | UnsetType = UNSET
    prompt_hidden_states: EncodedArray | UnsetType = UNSET


class Completion(Reply, kw_only=True):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"] = "text_completion"
    seed: int
    choices: list[CompletionChoice]
    usage: Usage | None = None


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: Sequence[TokenLogprob]


class FunctionCall(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ToolCall(Struct, kw_only=True):
    """In a stream, the first piece of a call has its id, type and name."""

    index: int | UnsetType = UNSET  # in streams only
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionCall


class AssistantMessage(Struct, kw_only=True):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | None
    reasoning: str | UnsetType | None = UNSET  # in a stream, only where there is some
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Choice, kw_only=True):
    message: AssistantMessage | UnsetType = UNSET
    delta: AssistantMessage | UnsetType = UNSET  # in a stream, in place of `message`
    logprobs: ChatLogprobs | None = None


class ChatCompletion(Reply, kw_only=True):
    object: Literal["chat.completion", "chat.completion.chunk"]
    seed: int
    choices: list[ChatChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: Sequence[dict[int, RankedLogprob] | None] | UnsetType = UNSET
    prompt_logits: EncodedArray | UnsetType = UNSET
    prompt_hidden_states: EncodedArray | UnsetType = UNSET


class Embedding(Struct):
    index: int
    embedding: list[float] | str
    object: Literal["embedding"] = "embedding"


class Classification(Struct):
    index: int
    label: str | None
    probs: list[float]
    num_classes: int


class Score(Struct):
    index: int
    score: float
    object: Literal["score"] = "score"


class Pooled(Struct):
    index: int
    data: list[Any] | str  # nested numbers, or their base64
    shape: list[int]
    dtype: Literal["float32"] = "float32"
    object: Literal["pooling"] = "pooling"


class ListReply(Reply, kw_only=True):
    object: Literal["list"] = "list"
    usage: Usage


class Embeddings(ListReply, kw_only=True):
    data: list[Embedding]


class Classifications(ListReply, kw_only=True):
    data: list[Classification]


class Scores(ListReply, kw_only=True):
    data: list[Score]


class Poolings(ListReply, kw_only=True):
    data: list[Pooled]


class RankedDocument(Struct):
    index: int
    relevance_score: float
    document: dict[str, str] | UnsetType = UNSET


class Ranking(Reply, kw_only=True):
    results: list[RankedDocument]
    usage: Usage


class Tokens(Struct):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class ModelCard(Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "samebit"
    max_model_len: int
    tasks: list[str]
    system_fingerprint: str
    parent: str | None = None  # an adapter's base model


class AdapterChange(Struct):
    message: str


class Models(Struct):
    data: list[ModelCard]
    object: Literal["list"] = "list"


class TokenizerInfo(Struct):
    tokenizer_class: str
    vocab_size: int
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | dict[str, str] | None


class Version(Struct):
    version: str


class Health(Struct):
    status: Literal["ok"] = "ok"


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct):
    error: ErrorDetail
