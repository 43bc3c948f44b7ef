"""Writes a text to pool as its folder asks: behind a named prompt, or through a chat template."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt, PairPrompt
from samebit.frontend.chat.template import render_chat
from samebit.frontend.inputs.tokenize import PromptTokenizer, Tokenization
from samebit.frontend.results.checked import TokenizedPrompt
from samebit.workers.protocol import ModelInfo


class PoolingPrompts:
    def __init__(self, model: ModelInfo, tokenizer: PromptTokenizer) -> None:
        self._rules = model.prompt_rules
        self._tokenizer = tokenizer

    def text_of(self, name: str | None) -> str:
        """The prompt of that name, or the default one."""
        prompts = self._rules.prompts
        if name is None:
            return prompts.get(self._rules.default_name or "", "")
        if not prompts:
            raise RequestError(
                "this model has no prompt that prompt_name could name", "prompt_name"
            )
        return prompts[validation.one_of("prompt_name", name, tuple(prompts))]

    def read(
        self, given: Any, name: str | None, options: Tokenization
    ) -> tuple[TokenizedPrompt, int]:
        """Returns the tokenized prompt, and how many leading tokens pooling leaves out."""
        prefix = self.text_of(name)
        if isinstance(given, PairPrompt) and (given.chat_template or self._pairs_are_chats):
            return self._read_chat(given, prefix, options), 0
        prefixed = _prefixed(given, prefix) if prefix else given
        if prefixed is None and name is not None:
            message = "prompt_name applies to text, and not to token ids or messages"
            raise RequestError(message, "prompt_name")
        prompt = self._tokenizer.read(given if prefixed is None else prefixed, options, reserve=0)
        if not prefix or prefixed is None or self._rules.pools_prompt:
            return prompt, 0
        return prompt, min(self._prefix_length(prefix, options), len(prompt.token_ids) - 1)

    def _prefix_length(self, prefix: str, options: Tokenization) -> int:
        """Counts the special tokens before the prompt too, as sentence-transformers does."""
        codec = self._tokenizer.codec("prompt")
        encoding = codec.encode(prefix, add_special_tokens=options.add_special_tokens is not False)
        return len(encoding) - sum(encoding.special_tokens_mask[-1:])

    @cached_property
    def _pairs_are_chats(self) -> bool:
        if self._rules.pair_template != "if_it_fits":
            return self._rules.pair_template == "always"
        try:
            tokenizer = self._tokenizer.codec("prompt").chat_tokenizer
            text = render_chat(tokenizer, self._chat(PairPrompt("<1st>", "<2nd>"), ""))
        except RequestError:
            return False
        return "<1st>" in text and "<2nd>" in text

    def _chat(self, pair: PairPrompt, instruction: str) -> ChatPrompt:
        turns = {"system": instruction} if instruction else {}
        texts = {"query": pair.query, "document": pair.document}
        turns |= {name: validation.text(name, text) for name, text in texts.items()}
        variables = dict(self._rules.template_variables)
        return ChatPrompt(
            [{"role": role, "content": text} for role, text in turns.items()],
            add_generation_prompt=bool(variables.pop("add_generation_prompt", False)),
            chat_template=pair.chat_template,
            chat_template_kwargs=variables,
        )

    def _read_chat(
        self, pair: PairPrompt, instruction: str, options: Tokenization
    ) -> TokenizedPrompt:
        """Tokenizes a pair as a chat. A cut spares the template's end, where the score is read."""
        read = self._tokenizer.read
        prompt = read(self._chat(pair, instruction), replace(options, side="right"), reserve=0)
        if prompt.text is not None:  # it was not cut
            return prompt
        probes = [replace(pair, query=text, document=text) for text in ("a", "7")]
        ends = [read(self._chat(p, instruction), Tokenization()).token_ids[::-1] for p in probes]
        common = takewhile(lambda ids: ids[0] == ids[1], zip(*ends, strict=False))
        ending = [token for token, _ in common][: len(prompt.token_ids)][::-1]
        prompt.token_ids[len(prompt.token_ids) - len(ending) :] = ending
        return prompt


def _prefixed(given: Any, prefix: str) -> Any:
    """Returns the prompt with `prefix` before its text, or None for token ids and chats."""
    if isinstance(given, str):
        return prefix + given
    if isinstance(given, PairPrompt) and isinstance(given.query, str):
        return replace(given, query=prefix + given.query)
    is_dict = isinstance(given, Mapping) and given.get("prompt_token_ids") is None
    if is_dict and isinstance(given.get("prompt"), str):
        return {**given, "prompt": prefix + given["prompt"]}
    return None
