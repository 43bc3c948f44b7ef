"""Admission: checks every id, count and memory need of a request, and settles its defaults.

Every entry point comes through here, and nothing here starts any work.
"""

import copy
import secrets
import threading
from dataclasses import dataclass, replace
from hashlib import sha256
from importlib import import_module
from typing import Any

import msgspec

from samebit.engine_core.protocol import Ready
from samebit.frontend.api import validation
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.params import PoolingParams, SamplingParams
from samebit.frontend.api.prompts import Prompt
from samebit.frontend.inputs.grammar import Grammars
from samebit.frontend.inputs.tokenize import PromptTokenizer, Tokenization
from samebit.frontend.model.tokenizer import Codec
from samebit.frontend.results.request_state import GenerationState, LoglikelihoodState, PoolingState
from samebit.workers.protocol import Outputs, Pooling, PoolingTask, Sampling

_GREEDY_BELOW = 1e-5
_SEED_BITS = 53  # a larger one would not survive JavaScript or jq
_LOGPROB_BYTES = 128  # about what one entry takes as Python objects
# For a request that names no task: what the checkpoint was made for comes first.
_POOLING_TASKS: tuple[PoolingTask, ...] = ("classify", "token_classify", "embed", "token_embed")


@dataclass(frozen=True)
class CheckedSampling:
    """Sampling parameters that fit the model. Many prompts can share them."""

    params: SamplingParams
    sampling: Sampling
    outputs: Outputs
    grammar: str | None


class Processor:
    """Safe on any thread."""

    def __init__(
        self,
        args: EngineArgs,
        ready: Ready,
        reader: PromptTokenizer,
        codec: Codec | None,
        eos_token_ids: tuple[int, ...],
        id_prefix: str,  # of the requests that their callers do not name
    ) -> None:
        self.reader = reader
        self.id_prefix = id_prefix
        self.model = ready.model
        self.grammars = (
            Grammars(codec.backend, ready.model.vocab_size, eos_token_ids) if codec else None
        )
        self._args = args
        self._limits = args.limits
        self._kv_capacity = ready.kv_capacity
        self._codec = codec
        self._eos_token_ids = eos_token_ids
        self._num_requests = 0
        self._lock = threading.Lock()

    def take_numbers(self, count: int) -> range:
        """Numbers for the next requests. They give default ids, and seeds if the engine has one."""
        with self._lock:
            self._num_requests += count
            return range(self._num_requests - count, self._num_requests)

    def require(self, task: str) -> None:
        if task not in self.model.tasks:
            raise RequestError(
                f"this model ({self.model.architecture}) cannot {task}; its tasks are "
                + ", ".join(self.model.tasks),
                "task",
            )

    def check_sampling(self, given: SamplingParams) -> CheckedSampling:
        self.require("generate")
        params = given.clone()
        params.logprobs_mode = params.logprobs_mode or self._args.logprobs_mode
        if params.logprob_token_ids and params.logprobs is None:
            params.logprobs = 0
        self._check_limits(params)
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            validation.check_in_vocabulary(name, getattr(params, name), self.model.vocab_size)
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
        return CheckedSampling(params, self._sampling(params), outputs, self._grammar(params))

    def generation(
        self,
        number: int,
        request_id: str,
        prompt: Prompt,
        checked: CheckedSampling,
        options: Tokenization,
    ) -> GenerationState:
        params = copy.copy(checked.params)
        reserve = 1 if params.max_tokens is None else params.max_tokens
        tokens = self.reader.read(prompt, options, reserve=reserve)
        if any(tokens.token_type_ids or ()):
            raise RequestError("generation takes no token_type_ids", "token_type_ids")
        num_tokens = len(tokens.token_ids)
        self._check_length(num_tokens)
        params.max_tokens = self._settle_max_tokens(num_tokens, params)
        num_bytes = self._generation_bytes(
            num_tokens, params.n * params.max_tokens, checked.outputs
        )
        if params.seed is None:
            params.seed = self._new_seed(number)
        job = GenerationState(
            request_id,
            tokens,
            params,
            sampling=msgspec.structs.replace(checked.sampling, seed=params.seed % 2**64),
            outputs=checked.outputs,
            grammar=checked.grammar,
            model=self.model,
            codec=self._codec if params.detokenize else None,
            eos_token_ids=self._eos_token_ids,
        )
        job.max_bytes = num_bytes
        return job

    def check_pooling(self, given: PoolingParams, task: PoolingTask | None) -> PoolingParams:
        params = given.clone()
        if task is not None and params.task not in (None, task):
            raise validation.refuse("task", f"None or {task!r} in this call", params.task)
        offered = (task for task in _POOLING_TASKS if task in self.model.tasks)
        params.task = task or params.task or next(offered, "embed")
        self.require(params.task)
        params.use_activation = params.use_activation is not False
        if params.dimensions is not None:
            if params.task not in ("embed", "token_embed"):
                raise RequestError(f"dimensions does not apply to {params.task}", "dimensions")
            validation.integer("dimensions", params.dimensions, 1, self._width(params.task))
        return params

    def pooling(
        self, request_id: str, prompt: Prompt, params: PoolingParams, options: Tokenization
    ) -> PoolingState:
        """`params` come from `check_pooling`."""
        assert params.task is not None
        if params.truncate_prompt_tokens is not None:
            options = replace(options, max_tokens=params.truncate_prompt_tokens)
        tokens = self.reader.read(prompt, options, pooling=True)
        self._check_length(len(tokens.token_ids))
        types = tokens.token_type_ids
        pooling = Pooling(
            task=params.task,
            use_activation=bool(params.use_activation),
            dimensions=params.dimensions,
            token_type_ids=tuple(types) if types and any(types) else None,
        )
        job = PoolingState(request_id, tokens, params, pooling, self.model.labels)
        num_rows = len(tokens.token_ids) if params.task.startswith("token_") else 1
        job.max_bytes = self._checked_bytes(4 * num_rows * self._width(params.task), "task")
        return job

    def loglikelihood(self, request_id: str, pair: Any) -> LoglikelihoodState:
        """Text is split at the seam as lm-evaluation-harness splits it."""
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise validation.refuse("each pair", "(context, continuation)", pair)
        context, continuation = pair
        read, plain = self.reader.read, Tokenization(add_special_tokens=False)
        if isinstance(context, str) and isinstance(continuation, str) and context:
            whole = self.reader.encode(context + continuation)
            # A space belongs to the word after it, so it moves to the continuation.
            context = self.reader.encode(context.rstrip())
            continuation = whole[len(context) :]
        else:
            is_empty = isinstance(context, str) and not context
            context = [] if is_empty else read(context, Tokenization()).token_ids
            continuation = read(continuation, plain).token_ids
        if not context:
            context = [self._prefix_token_id()]
            if continuation[:1] == context:
                continuation = continuation[1:]
        if not continuation:
            raise RequestError("the continuation adds no token to its context", "continuation")
        self._check_length(len(context) + len(continuation))
        return LoglikelihoodState(request_id, context, continuation)

    def _prefix_token_id(self) -> int:
        codec = self.reader.codec("an empty context")
        for token_id in (codec.bos_token_id, codec.eos_token_id):
            if token_id is not None and token_id < self.model.vocab_size:
                return token_id
        raise RequestError("an empty context needs a tokenizer with a BOS or an EOS", "context")

    def _check_limits(self, params: SamplingParams) -> None:
        stops = params.stop or ()
        if stops:
            self.reader.codec("stop")
        for field, what, count, limit in (
            ("n", "n is", params.n, "max_n"),
            ("stop", "the number of stop strings is", len(stops), "max_stop_strings"),
            (
                "stop",
                "a stop string's length is",
                max(map(len, stops), default=0),
                "max_stop_chars",
            ),
        ):
            if count > (most := getattr(self._limits, limit)):
                raise RequestError(f"{what} {min(count, 2**64):,} but {limit} is {most:,}", field)

    def _count_best(self, name: str, count: int | None) -> int | None:
        if count is None:
            return None
        vocab_size, most = self.model.vocab_size, self._args.max_logprobs
        count = vocab_size if count == -1 else validation.integer(name, count, -1, vocab_size)
        if 0 <= most < count:
            raise RequestError(
                f"{name} asks for {count:,} but max_logprobs is {most:,}; "
                "ask for fewer or raise it",
                name,
            )
        return count

    def _sampling(self, params: SamplingParams) -> Sampling:
        stop_ids = {
            *(params.stop_token_ids or ()),
            *(() if params.ignore_eos else self._eos_token_ids),
        }
        allowed = params.allowed_token_ids and tuple(sorted(set(params.allowed_token_ids)))
        if params.min_tokens and stop_ids.issuperset(allowed or range(self.model.vocab_size)):
            message = "min_tokens bans the stop tokens, and allowed_token_ids leaves no others"
            raise RequestError(message, "min_tokens")
        sampling = Sampling(
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=params.repetition_penalty,
            logit_bias=params.logit_bias or {},
            allowed_token_ids=allowed or None,
            stop_token_ids=tuple(sorted(stop_ids)),
            min_tokens=params.min_tokens,
        )
        # Processed scores have to show what top_k=1 did, and its one survivor is the argmax too.
        shows_filters = params.logprobs_mode in ("processed_logprobs", "processed_logits")
        if params.temperature < _GREEDY_BELOW or (params.top_k == 1 and not shows_filters):
            return sampling
        return msgspec.structs.replace(
            sampling,
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self.model.vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
        )

    def _grammar(self, params: SamplingParams) -> str | None:
        if params.structured_outputs is None:
            return None
        self.reader.codec("structured_outputs")
        assert self.grammars is not None
        return self.grammars.compile(params.structured_outputs)

    def _check_length(self, num_tokens: int) -> None:
        if not num_tokens:
            raise RequestError("prompt is empty; it needs at least one token", "prompt")
        if num_tokens > self.model.max_model_len:
            raise RequestError(
                f"prompt has {num_tokens:,} tokens but max_model_len is "
                f"{self.model.max_model_len:,}; shorten it, or ask for truncate_prompt_tokens",
                "prompt",
            )
        if num_tokens > self._kv_capacity:
            raise RequestError(
                f"prompt has {num_tokens:,} tokens but the KV cache holds {self._kv_capacity:,}; "
                "shorten it or raise kv_cache_memory_bytes",
                "prompt",
            )

    def _settle_max_tokens(self, num_tokens: int, params: SamplingParams) -> int:
        """The context's end stops an output. The pool's size may not, unless the caller left it."""
        in_context = self.model.max_model_len - num_tokens
        in_pool = self._kv_capacity - num_tokens + 1  # the last token is never computed
        count = min(in_context, in_pool if params.max_tokens is None else params.max_tokens)
        if not in_context and params.max_tokens != 0:
            raise RequestError(
                f"prompt has {num_tokens:,} tokens and max_model_len is "
                f"{self.model.max_model_len:,}, which leaves no room for output; shorten it",
                "prompt",
            )
        if count > in_pool:
            raise RequestError(
                f"a prompt of {num_tokens:,} tokens and max_tokens of {count:,} do not fit the KV "
                f"cache, which holds {self._kv_capacity:,}; lower max_tokens to {in_pool:,} or "
                "raise kv_cache_memory_bytes",
                "max_tokens",
            )
        if params.min_tokens > count:
            wanted = f"at most {count:,}, the room after this prompt"
            raise validation.refuse("min_tokens", wanted, params.min_tokens)
        return count

    def _generation_bytes(self, num_prompt: int, num_output: int, outputs: Outputs) -> int:
        def logprob_bytes(best: int | None) -> int:
            return (
                0 if best is None else _LOGPROB_BYTES * (1 + best + len(outputs.logprob_token_ids))
            )

        logits, states = 4 * self.model.vocab_size, 4 * self.model.hidden_size
        needs = {
            "return_logits": outputs.logits * num_output * logits,
            "return_prompt_logits": outputs.prompt_logits * num_prompt * logits,
            "return_hidden_states": outputs.hidden_states * (num_prompt + num_output) * states,
            "logprobs": num_output * logprob_bytes(outputs.logprobs),
            "prompt_logprobs": num_prompt * logprob_bytes(outputs.prompt_logprobs),
        }
        return self._checked_bytes(sum(needs.values()), max(needs, key=needs.__getitem__))

    def _checked_bytes(self, num_bytes: int, field: str) -> int:
        if num_bytes > self._limits.max_array_bytes:
            raise RequestError(
                f"with {field}, the result could take {num_bytes:,} bytes but max_array_bytes is "
                f"{self._limits.max_array_bytes:,}; ask for fewer tokens or raise the limit",
                field,
            )
        return num_bytes

    def _width(self, task: PoolingTask) -> int:
        widths = {"embed": self.model.embedding_size, "token_embed": self.model.hidden_size}
        return widths.get(task, len(self.model.labels))

    def _new_seed(self, number: int) -> int:
        if self._args.seed is None:
            return secrets.randbits(_SEED_BITS)
        digest = sha256(f"{self._args.seed},{number}".encode()).digest()
        return int.from_bytes(digest, "little") % (1 << _SEED_BITS)
