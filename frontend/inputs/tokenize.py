"""The one path from a prompt, in any of its forms, to checked token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from samebit.frontend.api import validation
from samebit.frontend.api.errors import PromptTooLongError, RequestError
from samebit.frontend.api.limits import Limits
from samebit.frontend.api.prompts import ChatPrompt, PairPrompt, Prompt
from samebit.frontend.chat.control_tokens import write_chat
from samebit.frontend.chat.image_parts import images_of
from samebit.frontend.chat.template import opens_with_bos
from samebit.frontend.inputs.images import CutImages, ImageReader, images_in
from samebit.frontend.inputs.long_texts import enough_of
from samebit.frontend.model.literal_text import LiteralTokenizer, Span
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.checked import TokenizedPrompt
from samebit.workers.protocol import ModelInfo

_PROMPT_KEYS = ("prompt", "prompt_token_ids", "token_type_ids", "cache_salt")
_MAX_TOKENS_TO_LIST = 2**21  # for a caller who only wants the ids
_MEDIA_KEYS = ("multi_modal_data", "multi_modal_uuids", "mm_processor_kwargs")
_OPTION_KEYS = (
    "add_special_tokens",
    "truncate_prompt_tokens",
    "truncation_side",
    "truncation",
    "max_length",
)


@dataclass(frozen=True)
class Tokenization:
    add_special_tokens: bool | None = None  # None: to plain text, and not to a chat
    max_tokens: int | None = None  # -1: the model's limit
    side: str | None = None  # the end that is cut; None: left

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None, tokenizer_side: str) -> Self:
        """Reads `tokenization_kwargs`, in the words of vLLM or of transformers."""
        if not isinstance(options, Mapping | None):
            raise validation.refuse("tokenization_kwargs", "a dict", options)
        given = {key: value for key, value in (options or {}).items() if value is not None}
        for key in given:
            validation.one_of("tokenization_kwargs", key, _OPTION_KEYS)
        limit, side = given.get("truncate_prompt_tokens"), given.get("truncation_side")
        if validation.flag("truncation", given.get("truncation", "max_length" in given)):
            limit, side = given.get("max_length", limit or -1), side or tokenizer_side
        if limit is not None:
            limit = validation.integer("truncate_prompt_tokens", limit, -1)
        if side is not None:
            validation.one_of("truncation_side", side, ("left", "right"))
        if "add_special_tokens" in given:
            validation.flag("add_special_tokens", given["add_special_tokens"])
        return cls(given.get("add_special_tokens"), limit, side)


class _Rules(NamedTuple):
    add_special_tokens: bool
    limit: int | None  # cut the prompt to this many tokens
    keep_end: bool
    must_fit: bool  # in the model's context
    literal_spans: Sequence[Span] = ()  # where the text only spells a control token


class PromptTokenizer:
    def __init__(
        self, codec: Codec | None, model: ModelInfo, limits: Limits, images: ImageReader
    ) -> None:
        self._images = images
        self._codec = codec
        self._model = model
        self._limits = limits
        self._last_salt: str | None = None

    def read(
        self, prompt: Prompt, options: Tokenization, *, reserve: int | None = None
    ) -> TokenizedPrompt:
        """Tokenizes a prompt. With `reserve` it is meant for the model, so a huge one is refused.

        One that is cut to fit the model leaves that many positions for the output.
        """
        limit, length = options.max_tokens, self._model.max_model_len
        if limit == -1:
            reserved = reserve or 0
            limit = length - (reserved if reserved < length else 1)
        elif limit is not None:
            validation.integer("truncate_prompt_tokens", limit, 1, length)
        add_special_tokens = options.add_special_tokens is not False
        spans: list[Span] = []
        cut = None
        if isinstance(prompt, str):
            prompt = {"prompt": prompt}
        elif isinstance(prompt, ChatPrompt):
            tokenizer = self.codec("messages").chat_tokenizer
            text, spans, cut = self._write(prompt)
            prompt = {"prompt": text, "cache_salt": prompt.cache_salt}
            add_special_tokens = bool(options.add_special_tokens) and not opens_with_bos(tokenizer)
        elif not isinstance(prompt, Mapping | PairPrompt):
            if not isinstance(prompt, list):
                prompt = validation.items(
                    "prompt", prompt, "a string, a list of token ids or a dict"
                )
            prompt = {"prompt_token_ids": prompt}
        keep_end, must_fit = options.side != "right", reserve is not None
        rules = _Rules(add_special_tokens, limit, keep_end, must_fit, spans)
        if isinstance(prompt, PairPrompt):
            texts = [self._text("query", prompt.query), self._text("document", prompt.document)]
            result = self._encode(texts, rules)
        else:
            result = self._read_dict(prompt, rules, cut)
        validation.check_in_vocabulary("prompt", result.token_ids, self._model.vocab_size)
        return result

    def encode(
        self, text: str, add_special_tokens: bool = True, literal_spans: Sequence[Span] = ()
    ) -> list[int]:
        rules = _Rules(add_special_tokens, None, True, False, literal_spans)
        token_ids = self._encode([self._text("prompt", text)], rules).token_ids
        validation.check_in_vocabulary("prompt", token_ids, self._model.vocab_size)
        return token_ids

    def read_continuation(self, pair: Any) -> tuple[list[int], list[int]]:
        """Returns the ids of a context and its continuation, split as lm-eval splits them."""
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise validation.refuse("each pair", "(context, continuation)", pair)
        context, continuation = pair
        if any(
            isinstance(each, Mapping) and images_in(each.get("multi_modal_data")) for each in pair
        ):
            raise RequestError("a pair takes no images; ask generate for prompt_logprobs", "pairs")
        if isinstance(context, str) and isinstance(continuation, str) and context:
            whole = self.read(context + continuation, Tokenization(), reserve=0).token_ids
            # A space belongs to the word after it, so it moves to the continuation.
            context = self.encode(context.rstrip())
            continuation = whole[len(context) :]
        else:
            is_empty = isinstance(context, str) and not context
            context = [] if is_empty else self.read(context, Tokenization(), reserve=0).token_ids
            continuation = self.read(continuation, Tokenization(False), reserve=0).token_ids
        if not context:
            context = [self._prefix_token_id()]
            if continuation[:1] == context:
                continuation = continuation[1:]
        if not continuation:
            raise RequestError("the continuation adds no token to its context", "continuation")
        return context, continuation

    def check_length(self, num_tokens: int) -> None:
        if num_tokens > self._model.max_model_len:
            raise self._too_long(num_tokens)

    def codec(self, field: str) -> Codec:
        if self._codec is None:
            message = f"{field} needs a tokenizer, and this engine has skip_tokenizer_init=True"
            raise RequestError(message, field)
        return self._codec

    def _prefix_token_id(self) -> int:
        codec = self.codec("an empty context")
        for token_id in (codec.bos_token_id, codec.eos_token_id):
            if token_id is not None and token_id < self._model.vocab_size:
                return token_id
        raise RequestError("an empty context needs a tokenizer with a BOS or an EOS", "context")

    def _write(self, chat: ChatPrompt) -> tuple[str, list[Span], CutImages | None]:
        """Returns a chat's text, its literal spans, and its images in the text's order."""
        messages = validation.items("messages", chat.messages, "a list of messages")
        chat, cut = replace(chat, messages=messages), None
        if images := images_of(messages):
            cut = self._images.begin([*images.values()], chat.mm_processor_kwargs, "messages")
        written = write_chat(self.codec("messages"), chat, cut.marker if cut else "")
        if cut:
            for mark in written.image_marks:
                cut.add(images[mark])
        return written.text, written.literal_spans, cut

    def _read_dict(
        self, prompt: Mapping[str, Any], rules: _Rules, cut: CutImages | None
    ) -> TokenizedPrompt:
        for key in prompt:
            if key not in (known := _PROMPT_KEYS + _MEDIA_KEYS):
                message = f"a prompt takes {', '.join(known)}, and {key!r} is not supported"
                raise RequestError(message, "prompt")
        text, ids, types, salt = map(prompt.get, _PROMPT_KEYS)
        if images := images_in(prompt.get("multi_modal_data")):
            cut = self._images.begin(images, prompt.get("mm_processor_kwargs"), "prompt")
            for image in images:
                cut.add(image)
        if ids is None:
            if types is not None:
                raise RequestError("token_type_ids need prompt_token_ids", "token_type_ids")
            text = self._text("prompt", text)
            if cut:
                text, spans = cut.write_into(text, rules.literal_spans)
                rules = rules._replace(literal_spans=spans)
            result = self._encode([text], rules)
        else:
            if not isinstance(ids, list):
                ids = validation.items("prompt", ids, "a list of token ids")
            if cut:
                encode = partial(self.encode, add_special_tokens=False)
                ids = cut.write_into_ids(validation.token_ids("prompt", ids), encode)
            result = self._read_ids(ids, types, rules)
            text = None if text is None else self._text("prompt", text)
            result.text = text if len(result.token_ids) == len(ids) else None
        # The prompts of one HTTP request share a salt, which can be long.
        if salt is not None and salt is not self._last_salt:
            self._last_salt = salt = self._text("cache_salt", salt)
        result.cache_salt = salt
        result.images = cut.placed_in(result.token_ids) if cut else None
        return result

    def _read_ids(self, ids: list[Any], types: Any, rules: _Rules) -> TokenizedPrompt:
        """Reads token ids. It measures and cuts the list before it checks each entry."""
        if rules.limit is None and rules.must_fit:
            self.check_length(len(ids))
        if types is not None:
            types = validation.items("token_type_ids", types, "a list of token ids")
            if len(types) != len(ids):
                message = f"token_type_ids has {len(types):,} entries for {len(ids):,} tokens"
                raise RequestError(message, "token_type_ids")
        count = len(ids) if rules.limit is None else min(rules.limit, len(ids))
        result = TokenizedPrompt(validation.token_ids("prompt", _kept(ids, count, rules.keep_end)))
        if types is not None:
            result.token_type_ids = self._checked_types(_kept(types, count, rules.keep_end))
        return result

    def _text(self, field: str, text: object) -> str:
        if isinstance(text, str) and len(text) > self._limits.max_prompt_chars:
            raise PromptTooLongError(
                f"{field} has {len(text):,} characters but max_prompt_chars is "
                f"{self._limits.max_prompt_chars:,}; shorten it or raise the limit",
                field,
            )
        return validation.text(field, text)

    def _checked_types(self, types: object) -> list[int]:
        ids = validation.token_ids("token_type_ids", types)
        for type_id in set(ids):
            validation.integer(
                "token_type_ids", type_id, 0, max(0, self._model.num_token_types - 1)
            )
        return ids

    def _bound(self, encoder: Codec | LiteralTokenizer, text: str, rules: _Rules) -> str:
        """Refuses or cuts a huge text beforehand, as tokenizing takes some 200 bytes a token."""
        most = self._model.max_model_len
        if not rules.must_fit:
            most = max(most, _MAX_TOKENS_TO_LIST, self._limits.max_prompt_chars // 2)
        part = enough_of(encoder, text, rules.limit or most, from_end=rules.keep_end)
        if part is None:
            return text
        if rules.limit is not None:
            return part
        if rules.must_fit:
            raise self._too_long()
        raise RequestError(
            f"prompt has over {most:,} tokens, which is the most to list at once; split it or "
            "raise max_prompt_chars",
            "prompt",
        )

    def _too_long(self, num_tokens: int = 0) -> PromptTooLongError:
        limit = self._model.max_model_len
        count = f"{num_tokens:,}" if num_tokens else f"over {limit:,}"
        return PromptTooLongError(
            f"prompt has {count} tokens but max_model_len is {limit:,}; "
            "shorten it, or ask for truncate_prompt_tokens",
            num_tokens=num_tokens,
            limit=limit,
        )

    def _encode(self, texts: list[str], rules: _Rules) -> TokenizedPrompt:
        codec, given = self.codec("prompt"), texts[0] if len(texts) == 1 else None
        limit, keep_end = rules.limit, rules.keep_end
        encoder: Codec | LiteralTokenizer = codec
        if rules.literal_spans:
            encoder, texts = (
                codec.literal,
                [codec.literal.with_aliases(texts[0], rules.literal_spans)],
            )
        texts = [self._bound(encoder, text, rules) for text in texts]
        encoding: Any = encoder.encode(*texts, add_special_tokens=rules.add_special_tokens)
        result = TokenizedPrompt(encoding.ids, given, literal_spans=list(rules.literal_spans))
        if len(texts) == 2 and codec.gives_token_types and self._model.num_token_types > 1:
            result.token_type_ids = self._checked_types(encoding.type_ids)
        # Text that a chat template wrote brings its own BOS.
        has_two_bos = (
            result.token_ids[:2] == [codec.bos_token_id] * 2
            and not self._model.is_encoder
            and encoding.special_tokens_mask[:2] == [1, 0]
        )
        first = 1 if has_two_bos else 0
        if limit is not None and len(encoding) - first > limit:
            _keep(result, _cut_texts(encoding.sequence_ids, first, limit, keep_end))
        elif has_two_bos:
            _keep(result, list(range(first, len(encoding))), is_cut=False)
        return result


def _cut_texts(sources: list[int | None], first: int, limit: int, keep_end: bool) -> list[int]:
    """Returns the positions to keep. `sources` names each token's text, or None if it was added.

    Added tokens all stay. Of two texts the longer is cut first, as in transformers.
    """
    positions: dict[int | None, list[int]] = {None: [], 0: [], 1: []}
    for position in range(first, len(sources)):
        positions[sources[position]].append(position)
    added = positions[None]
    room = validation.integer("truncate_prompt_tokens", limit, len(added)) - len(added)
    shorter, longer = sorted((positions[0], positions[1]), key=len)
    num_shorter = min(len(shorter), room // 2)
    kept = _kept(shorter, num_shorter, keep_end) + _kept(longer, room - num_shorter, keep_end)
    return sorted(added + kept)


def _kept(items: list[int], count: int, keep_end: bool) -> list[int]:
    return items[len(items) - count :] if keep_end else items[:count]


def _keep(prompt: TokenizedPrompt, positions: list[int], is_cut: bool = True) -> None:
    prompt.token_ids = [prompt.token_ids[position] for position in positions]
    if prompt.token_type_ids is not None:
        prompt.token_type_ids = [prompt.token_type_ids[position] for position in positions]
    if is_cut:
        prompt.text, prompt.literal_spans = None, []  # it no longer says what the model read
