"""The request bodies. Only types are checked here: the engine checks values, for every caller."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct

from samebit.workers.protocol import LogprobsMode, PoolingTask

# One text, one list of token ids, or a list of either.
Prompts = str | list[str | int | list[int]]
Texts = str | Annotated[list[str], Meta(min_length=1)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class RequestBody(Struct, kw_only=True):
    model: str | None = None


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding that clients discard; none is sent


class NamedSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any] | None = None  # None: any JSON object
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    whitespace_pattern: str | None = None


class SamplingFields(RequestBody, kw_only=True):
    """The fields that pass to SamplingParams under their own names, if they are given."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    logprobs_mode: LogprobsMode | None = None
    return_logits: bool | None = None
    return_prompt_logits: bool | None = None
    return_hidden_states: bool | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: Prompts
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ContentPart(TypedDict):
    type: str
    text: NotRequired[str]
    refusal: NotRequired[str | None]


class PastFunctionCall(TypedDict):
    name: str
    arguments: str | dict[str, Any]


class PastToolCall(TypedDict):
    function: PastFunctionCall
    id: NotRequired[str | None]


class Message(TypedDict):
    role: str
    content: NotRequired[str | list[ContentPart] | None]
    name: NotRequired[str | None]
    reasoning: NotRequired[Any]
    tool_calls: NotRequired[list[PastToolCall] | None]
    tool_call_id: NotRequired[str | None]
    audio: NotRequired[None]
    function_call: NotRequired[None]


class Function(TypedDict):
    name: Annotated[str, Meta(min_length=1, max_length=1024)]  # each choice may repeat it
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[Any]


class Tool(TypedDict):
    type: NotRequired[Literal["function"]]
    function: Function


class AllowedTools(TypedDict):
    mode: NotRequired[Literal["auto", "required"]]
    tools: Annotated[list[Tool], Meta(min_length=1)]


class ChosenTools(TypedDict, total=False):
    type: Literal["function", "allowed_tools"]
    function: Function
    allowed_tools: AllowedTools


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0)] | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ChosenTools = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    documents: list[dict[str, Any]] | None = None


class PooledRequest(RequestBody, kw_only=True):
    prompt_name: str | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None


class ClassifyRequest(PooledRequest, kw_only=True):
    input: Prompts
    cache_salt: str | None = None
    add_special_tokens: bool = True


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class PoolingRequest(EmbeddingRequest, kw_only=True):
    task: PoolingTask | None = None


class ScoreRequest(PooledRequest, kw_only=True):
    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None  # older names of the same two
    text_2: Texts | None = None


class Document(Struct, forbid_unknown_fields=True):
    text: str


class RerankRequest(PooledRequest, kw_only=True):
    query: str
    documents: Annotated[list[str | Document], Meta(min_length=1)]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0: all
    return_documents: bool = True


class TokenizeRequest(RequestBody, kw_only=True):
    """Takes `prompt` or `messages`."""

    prompt: str | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    tools: list[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # by default for a prompt, and not for messages
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    documents: list[dict[str, Any]] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody, kw_only=True):
    tokens: list[int]


class LoadAdapterRequest(RequestBody, kw_only=True):
    lora_name: str
    lora_path: str  # a folder on the server, or a name on the hub
    load_inplace: bool = False  # replace the adapter that has this name


class UnloadAdapterRequest(RequestBody, kw_only=True):
    lora_name: str
    lora_int_id: int | None = None  # the name decides, as in vLLM
