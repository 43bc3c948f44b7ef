"""Checks sampling parameters against the model and the limits, and fills in their defaults."""

import copy
import math
import secrets
from dataclasses import replace
from hashlib import sha256
from importlib import import_module

import msgspec

from samebit.engine_core.protocol import Grammar, Ready, ThinkingBudget
from samebit.frontend.api import validation
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import PromptTooLongError, RequestError
from samebit.frontend.api.params import SamplingParams
from samebit.frontend.chat.formats import format_of
from samebit.frontend.inputs.tokenize import PromptTokenizer
from samebit.frontend.results.checked import CheckedSampling
from samebit.frontend.structured_outputs import Grammars
from samebit.workers.protocol import Outputs, Sampling

GREEDY_BELOW = 1e-5
_SEED_BITS = 53  # a larger one would not survive JavaScript or jq
_OPENER_TOKENS = 64  # enough for the marker that opens a thought, and the white space after it
_ID_LISTS = (
    "logit_bias",
    "allowed_token_ids",
    "stop_token_ids",
    "extra_eos_token_ids",
    "logprob_token_ids",
)
_LOGPROB_BYTES = 128  # at most what an entry takes as Python objects, and so its position's dict


class SamplingChecker:
    """Safe on any thread."""

    def __init__(
        self,
        args: EngineArgs,
        ready: Ready,
        tokenizer: PromptTokenizer,
        grammars: Grammars | None,
        eos_token_ids: tuple[int, ...],
        own_ids: dict[str, list[int]],  # the model's, by the parameter that they are the default of
    ) -> None:
        self._args = args
        self._limits = args.limits
        self._model = ready.model
        self._kv_capacity = ready.kv_capacity
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._eos_token_ids = eos_token_ids
        self._own_ids = own_ids

    def check(self, given: SamplingParams) -> CheckedSampling:
        """Makes the checks that need no prompt, so that many prompts can share the result."""
        params = given.clone()
        params.logprobs_mode = params.logprobs_mode or self._args.logprobs_mode
        if params.logprob_token_ids and params.logprobs is None:
            params.logprobs = 0
        for name, ids in self._own_ids.items():
            if ids and getattr(params, name) is None:
                setattr(params, name, list(ids))
        self._check_limits(params)
        for name in _ID_LISTS:
            validation.check_in_vocabulary(name, getattr(params, name), self._model.vocab_size)
        outputs = Outputs(
            logprobs=self._count_best("logprobs", params.logprobs),
            prompt_logprobs=self._count_best("prompt_logprobs", params.prompt_logprobs),
            logprob_token_ids=tuple(dict.fromkeys(params.logprob_token_ids or ())),
            logprobs_mode=params.logprobs_mode,
            logits=params.return_logits,
            hidden_states=params.return_hidden_states,
            prompt_logits=params.return_prompt_logits,
            prompt_hidden_states=params.return_hidden_states,
        )
        if params.returns_tensors:
            import_module("torch")  # now, as it would stall an event loop or the other streams
        sampling, grammar = self._sampling(params), self._grammar(params)
        return CheckedSampling(params, sampling, outputs, grammar, self._bad_words(params))

    def check_for_scoring(self, given: SamplingParams) -> CheckedSampling:
        """Keeps only the parameters that shape the distribution, and asks for each logprob."""
        params = replace(
            given.clone(),  # which refuses what was assigned to it afterwards
            n=1,
            stop=None,
            logprobs=0,
            logprobs_mode="processed_logprobs",
            logprob_token_ids=None,
            prompt_logprobs=None,
            return_logits=False,
            return_prompt_logits=False,
            return_hidden_states=False,
        )
        return self.check(params)

    def for_prompt(
        self, checked: CheckedSampling, prompt: list[int], number: int, default_seed: int | None
    ) -> CheckedSampling:
        """Fixes `max_tokens`, the seed and the thought for the engine's `number`th prompt."""
        params, num_tokens = copy.copy(checked.params), len(prompt)
        params.max_tokens = self._max_tokens(num_tokens, params)
        max_bytes = self._count_bytes(num_tokens, params.n * params.max_tokens, checked.outputs)
        if params.seed is None:
            params.seed = self._new_seed(number) if default_seed is None else default_seed
        sampling = msgspec.structs.replace(checked.sampling, seed=params.seed % 2**64)
        if params.thinking_token_budget is not None and params.reasoning_end is None:
            params.reasoning_start, params.reasoning_end = self._default_markers(params, prompt)
        grammar = self._with_budget(checked.grammar, params)
        return replace(
            checked, params=params, sampling=sampling, grammar=grammar, max_bytes=max_bytes
        )

    def _default_markers(
        self, params: SamplingParams, prompt: list[int]
    ) -> tuple[str | None, str | None]:
        if constraint := params.structured_outputs:  # it allows no other thought
            return constraint.reasoning_start, constraint.reasoning_end
        codec = self._tokenizer.codec("thinking_token_budget")
        thought = format_of(codec).thought
        is_open = codec.decode(prompt[-_OPENER_TOKENS:]).rstrip().endswith(thought.opener)
        return None if is_open else thought.opener, thought.closer

    def _with_budget(self, grammar: Grammar | None, params: SamplingParams) -> Grammar | None:
        """A budget that the output is too short to spend costs no masks."""
        num_tokens, name = params.thinking_token_budget, "thinking_token_budget"
        if num_tokens is None or not params.reasoning_end or num_tokens >= (params.max_tokens or 0):
            return grammar
        self._tokenizer.codec(name)
        assert self._grammars is not None
        if self._grammars.obstacle:
            raise RequestError(f"{name} cannot be enforced: {self._grammars.obstacle}", name)
        budget = ThinkingBudget(num_tokens, params.reasoning_start, params.reasoning_end)
        return msgspec.structs.replace(grammar or Grammar(""), budget=budget)

    def _check_limits(self, params: SamplingParams) -> None:
        stops, words = params.stop or (), params.bad_words or ()
        if stops:
            self._tokenizer.codec("stop")
        for field, what, count, limit in (
            ("n", "n is", params.n, "max_n"),
            ("stop", "the number of stop strings is", len(stops), "max_stop_strings"),
            (
                "stop",
                "a stop string's length is",
                max(map(len, stops), default=0),
                "max_stop_chars",
            ),
            ("bad_words", "the length of bad_words is", sum(map(len, words)), "max_bad_word_chars"),
        ):
            if count > (most := getattr(self._limits, limit)):
                raise RequestError(f"{what} {min(count, 2**64):,} but {limit} is {most:,}", field)

    def _count_best(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        vocab_size, most = self._model.vocab_size, self._args.max_logprobs
        count = vocab_size if count == -1 else validation.integer(name, count, -1, vocab_size)
        if 0 <= most < count:
            raise RequestError(
                f"{name} asks for {count:,} but max_logprobs is {most:,}; "
                "ask for fewer or raise it",
                name,
            )
        return count

    def _sampling(self, params: SamplingParams) -> Sampling:
        stop_ids = set(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids.update(self._eos_token_ids, params.extra_eos_token_ids or ())
        vocab_size = self._model.vocab_size
        allowed = params.allowed_token_ids and tuple(sorted(set(params.allowed_token_ids)))
        if params.min_tokens and stop_ids.issuperset(allowed or range(vocab_size)):
            message = "min_tokens bans the stop tokens, and allowed_token_ids leaves no others"
            raise RequestError(message, "min_tokens")
        # Like transformers and llama.cpp, pass over ids that the model could never write.
        banned = {i: -math.inf for i in params.suppress_tokens or () if 0 <= i < vocab_size}
        if allowed and banned.keys() >= set(allowed):
            message = "suppress_tokens bans all of allowed_token_ids; pass suppress_tokens=[]"
            raise RequestError(message, "suppress_tokens")
        sampling = Sampling(
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=(params.logit_bias or {}) | banned,
            allowed_token_ids=allowed or None,
            stop_token_ids=tuple(sorted(stop_ids)),
            min_tokens=params.min_tokens,
        )
        # Processed scores have to show what top_k=1 did, and its one survivor is the argmax too.
        shows_filters = params.logprobs_mode in ("processed_logprobs", "processed_logits")
        if params.temperature < GREEDY_BELOW or (params.top_k == 1 and not shows_filters):
            return sampling
        return msgspec.structs.replace(
            sampling,
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
        )

    def _grammar(self, params: SamplingParams) -> Grammar | None:
        if params.structured_outputs is None:
            return None
        self._tokenizer.codec("structured_outputs")
        assert self._grammars is not None
        return self._grammars.compile(params.structured_outputs)

    def _bad_words(self, params: SamplingParams) -> list[list[int]]:
        """Returns each word's ids as at the start of a text, and as after a space."""
        found = set()
        for word in params.bad_words or ():
            codec = self._tokenizer.codec("bad_words")
            forms = (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,)
            each = {tuple(codec.encode(form, add_special_tokens=False).ids) for form in forms}
            if each == {()}:
                raise validation.refuse("bad_words", "words that have a token", word)
            found |= each - {()}
        # A token that the tokenizer has and the model lacks is never written anyway.
        return [list(ids) for ids in sorted(found) if ids[-1] < self._model.vocab_size]

    def _max_tokens(self, num_tokens: int, params: SamplingParams) -> int:
        """Cuts `max_tokens` to the context. One that the caller gave must also fit the KV pool."""
        in_context = self._model.max_model_len - num_tokens
        in_pool = self._kv_capacity - num_tokens + 1  # the last token is never computed
        count = min(in_context, in_pool if params.max_tokens is None else params.max_tokens)
        if not in_context and params.max_tokens != 0:
            raise PromptTooLongError(
                f"prompt has {num_tokens:,} tokens and max_model_len is "
                f"{self._model.max_model_len:,}, which leaves no room for output; shorten it",
                num_tokens=num_tokens,
                limit=num_tokens - 1,
            )
        if count > in_pool:
            raise PromptTooLongError(
                f"a prompt of {num_tokens:,} tokens and max_tokens of {count:,} do not fit the KV "
                f"cache, which holds {self._kv_capacity:,}; lower max_tokens to {in_pool:,} or "
                "raise kv_cache_memory_bytes",
                "max_tokens",
                num_tokens=num_tokens,
                max_tokens=count,
                limit=num_tokens + in_pool,
            )
        if params.min_tokens > count:
            wanted = f"at most {count:,}, the room after this prompt"
            raise validation.refuse("min_tokens", wanted, params.min_tokens)
        return count

    def _count_bytes(self, num_prompt: int, num_output: int, outputs: Outputs) -> int:
        def logprob_bytes(best: int | None) -> int:
            return (
                0 if best is None else _LOGPROB_BYTES * (2 + best + len(outputs.logprob_token_ids))
            )

        logits, states = 4 * self._model.vocab_size, 4 * self._model.hidden_size
        needs = {
            "return_logits": outputs.logits * num_output * logits,
            "return_prompt_logits": outputs.prompt_logits * num_prompt * logits,
            "return_hidden_states": outputs.hidden_states * (num_prompt + num_output) * states,
            "logprobs": num_output * logprob_bytes(outputs.logprobs),
            "prompt_logprobs": num_prompt * logprob_bytes(outputs.prompt_logprobs),
        }
        return self._limits.check_array_bytes(
            sum(needs.values()), max(needs, key=needs.__getitem__)
        )

    def _new_seed(self, number: int) -> int:
        if self._args.seed is None:
            return secrets.randbits(_SEED_BITS)
        digest = sha256(f"{self._args.seed},{number}".encode()).digest()
        return int.from_bytes(digest, "little") % (1 << _SEED_BITS)
