"""/v1/completions: OpenAI's protocol for continuing prompts."""

from collections.abc import Sequence
from typing import Literal

from msgspec import UNSET, UnsetType

from samebit.frontend.api.outputs import CompletionOutput
from samebit.frontend.exactness.records import EncodedArray
from samebit.frontend.protocols.bodies import Reply, Usage
from samebit.frontend.protocols.choices import Choice, ChoicesGeneration, ChoicesRequest
from samebit.frontend.protocols.errors import renaming
from samebit.frontend.protocols.generation import Output
from samebit.frontend.protocols.logprobs import CompletionLogprobs, Position, RankedLogprob
from samebit.frontend.protocols.service import Prompts, ReplyMeta, Service
from samebit.frontend.results.detokenizer import Detokenizer

_DEFAULT_MAX_TOKENS = 16
# Upper estimates of what is repeated in a reply: a token id, a logprob, a byte of text.
_TOKEN_BYTES = 64
_LOGPROB_BYTES = 128
_ESCAPED_BYTES = len("\\u0000")


class CompletionRequest(ChoicesRequest, kw_only=True):
    prompt: Prompts
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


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


async def answer(
    service: Service, request: CompletionRequest, meta: ReplyMeta
) -> "CompletionGeneration":
    """Continue prompts."""
    prompts = service.split_prompts(request.prompt, "prompt", request.cache_salt)
    response_format, structured_outputs = request.constraints()
    names = {"structured_outputs": "response_format"} if response_format else {}
    prompt_logprobs = request.prompt_logprobs
    if request.echo:
        service.require_codec()
        if prompt_logprobs is None:
            prompt_logprobs, names["prompt_logprobs"] = request.logprobs, "logprobs"
    generation = CompletionGeneration(service, request, meta)
    with renaming(**names):
        await generation.prepare(
            prompts,
            _DEFAULT_MAX_TOKENS,
            prompt_logprobs=prompt_logprobs,
            structured_outputs=response_format or structured_outputs,
        )
    return generation


class CompletionGeneration(ChoicesGeneration):
    """Choice `i * n + j` is choice j of prompt i."""

    __slots__ = ("_echoes", "_offsets")
    request: CompletionRequest
    reply_type, id_prefix = Completion, "cmpl-"

    def __init__(self, service: Service, request: CompletionRequest, meta: ReplyMeta) -> None:
        super().__init__(service, request, meta)
        self._offsets: dict[int, int] = {}  # by choice, once begun: where its next token starts
        self._echoes: dict[int, tuple[str, list[int]]] = {}  # by prompt

    def _count_repeated_bytes(self) -> int:
        """The engine holds a prompt's tokens and logprobs once, and each choice repeats them."""
        request, params = self.request, self._params()
        if params.n == 1:
            return 0
        token_bytes = _TOKEN_BYTES * (request.echo or request.return_token_ids)
        if (best := params.prompt_logprobs) is not None:
            best = self._service.engine.model_info.vocab_size if best == -1 else best
            token_bytes += _LOGPROB_BYTES * (1 + best + len(params.logprob_token_ids or ()))
        total = 0
        for state in self.states:
            total += token_bytes * len(state.prompt_token_ids)
            if request.echo:
                pieces = map(self._service.require_codec().token_bytes, state.prompt_token_ids)
                total += _ESCAPED_BYTES * max(sum(map(len, pieces)), len(state.prompt or ""))
        return (params.n - 1) * total

    def _count(self, index: int, output: Output) -> int:
        num_echoed = len(self.states[index].prompt_token_ids) if self.request.echo else 0
        return super()._count(index, output) + num_echoed * len(output.outputs)

    def _reply(self, choices: list[CompletionChoice], usage: Usage | None) -> Completion:
        return Completion(**self._reply_fields(), choices=choices, usage=usage)

    def _choice(self, prompt_index: int, completion: CompletionOutput) -> CompletionChoice:
        choice = CompletionChoice(
            index=completion.index, text=completion.text, finish_reason=completion.finish_reason
        )
        if len(self.states) > 1:
            choice.index += prompt_index * self._params(prompt_index).n
            choice.seed = self._params(prompt_index).seed or 0
        index, echo = choice.index, None
        if index not in self._offsets:
            self._add_prompt_fields(choice, prompt_index, arrays=completion.index == 0)
            if self.request.echo:
                echo, _ = self._echo(prompt_index)
                choice.text = echo + completion.text
            self._offsets[index] = len(echo or "")
        if self.request.logprobs is not None or completion.logprobs:
            choice.logprobs = self._write_logprobs(prompt_index, index, echo, completion)
        return choice

    def _echo(self, prompt_index: int) -> tuple[str, list[int]]:
        """Returns a prompt's text and, for logprobs, its tokens' offsets. Choices share both."""
        if prompt_index not in self._echoes:
            text, state = self._prompt_text(prompt_index), self.states[prompt_index]
            is_scored = self._params(prompt_index).logprobs is not None
            offsets = self._find_in_prompt(text, state.prompt_token_ids) if is_scored else []
            self._echoes[prompt_index] = text, offsets
        return self._echoes[prompt_index]

    def _prompt_text(self, prompt_index: int) -> str:
        state = self.states[prompt_index]
        if state.prompt is not None:
            return state.prompt
        detokenizer = Detokenizer(self._service.require_codec())
        text = "".join(map(detokenizer.push, state.prompt_token_ids))
        # If the prompt ends inside a character, an output's text begins with that character.
        return text if self._params(prompt_index).max_tokens else text + detokenizer.flush()

    def _write_logprobs(
        self, prompt_index: int, index: int, echo: str | None, completion: CompletionOutput
    ) -> CompletionLogprobs:
        token_ids: list[int] = []
        positions: list[Position | None] = []
        offsets: list[int] = []
        if echo is not None:
            token_ids += self.states[prompt_index].prompt_token_ids
            positions += self._firsts[prompt_index].prompt_logprobs or [None] * len(token_ids)
            offsets += self._echo(prompt_index)[1]
        codec = self._service.engine.codec
        skips = self._params(prompt_index).skip_special_tokens
        omitted = codec.special_ids if codec and skips else ()
        for token_id, position in zip(completion.token_ids, completion.logprobs or [], strict=True):
            token_ids.append(token_id)
            positions.append(position)
            offsets.append(self._offsets[index])
            if token_id not in omitted:
                self._offsets[index] += len(position[token_id].decoded_token or "")
        return self._logprobs.for_completion(token_ids, positions, offsets)

    def _find_in_prompt(self, text: str, token_ids: list[int]) -> list[int]:
        """Returns where each token starts in `text`, which lacks what the tokenizer added."""
        codec = self._service.require_codec()
        detokenizer = Detokenizer(codec)
        offsets, offset = [], 0
        for token_id in token_ids:
            offsets.append(offset)
            piece = detokenizer.push(token_id)
            if not text.startswith(piece, offset):
                piece = "" if token_id in codec.special_ids else piece.removeprefix(" ")
            offset = min(offset + len(piece), len(text))
        return offsets
