"""Tests the promise on a user's own model and machine.

One set of requests runs alone, and then under each condition that must not change a bit. A row
counts only with evidence that its condition really arose.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, get_args

from samebit.frontend.api.engine_args import CPU_ISAS, EngineArgs, multiprocessing_is_on
from samebit.frontend.api.errors import EngineDeadError, RequestFailedError
from samebit.frontend.api.outputs import EngineStats, RequestOutput
from samebit.frontend.api.params import PoolingParams, SamplingParams
from samebit.workers.protocol import GpuFamily

if TYPE_CHECKING:
    from samebit.frontend.llm import LLM

_STORY = (
    "The lighthouse keeper wrote down every ship that passed, the hour, the wind and the state of "
    "the sea, because he believed that a thing which happened once should read the same way twice. "
)
# Mixed lengths, a shared opening for the prefix cache, and repetition for the drafts.
PROMPTS = (
    "Rain",
    _STORY + "One night",
    "The three longest rivers of Europe are",
    "red green blue red green blue red green blue red green",
    _STORY + "Years later, his daughter opened the book and found that",
    "def fibonacci(n):\n    ",
    "Une recette simple pour le dîner : ",
    "Question: why is the sky blue?\nAnswer:",
)
_NEW_TOKENS = 24
_SMALL_STEP = 13
_SMALL_BLOCK = 8


@dataclass(frozen=True)
class Row:
    condition: str
    evidence: str  # what shows that the condition arose, or else why it was not tested
    compared: int = 0
    differing: int = 0
    failed: bool = False


@dataclass(frozen=True)
class _Trial:
    """The results of one run of the requests, and the engine's counters around it."""

    outputs: list[Any]
    before: EngineStats
    after: EngineStats

    def count(self, counter: str) -> int:
        return int(getattr(self.after, counter) - getattr(self.before, counter))


@dataclass(frozen=True)
class _Variant:
    """Another engine, and a function that gives the evidence from its trial, or "" for none."""

    condition: str
    evidence: Callable[[_Trial], str]
    arguments: dict[str, Any]
    environment: dict[str, str]


class _Requests:
    def __init__(self, llm: "LLM") -> None:
        self.generates = "generate" in llm.model_info.tasks
        room = llm.model_info.max_model_len - _NEW_TOKENS * self.generates
        if room < 1:
            raise ValueError(f"the check needs a max_model_len above {_NEW_TOKENS}")
        self.prompts = [llm.tokenizer.encode(prompt)[:room] for prompt in PROMPTS]
        self.params = [
            _sampling_params(index, prompt) if self.generates else PoolingParams()
            for index, prompt in enumerate(self.prompts)
        ]

    def run(self, llm: "LLM", calls: Sequence[Sequence[int]] = (), *, cold: bool = True) -> _Trial:
        """Runs the requests. Each of `calls` lists those sent together; by default all are."""
        run: Any = llm.generate if self.generates else llm.encode
        before = llm.stats()
        outputs: dict[int, Any] = {}
        for call in calls or [range(len(self.prompts))]:
            if cold:
                llm.reset_prefix_cache()
            prompts = [{"prompt_token_ids": self.prompts[index]} for index in call]
            results = run(prompts, [self.params[index] for index in call], use_tqdm=False)
            outputs.update(zip(call, results, strict=True))
        return _Trial([outputs[index] for index in sorted(outputs)], before, llm.stats())


def _sampling_params(index: int, prompt: list[int]) -> SamplingParams:
    styles: tuple[dict[str, Any], ...] = (
        {"temperature": 1.0},
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.9, "prompt_logprobs": 1},
        # One token, repeated, gives drafts something to get right on any model.
        {"temperature": 0, "allowed_token_ids": prompt[-1:]},
        {"temperature": 0.7, "top_k": 40, "repetition_penalty": 1.2},
        {"temperature": 0},
    )
    style = styles[index % len(styles)]
    return SamplingParams(**style, seed=index, max_tokens=_NEW_TOKENS, ignore_eos=True, logprobs=2)


def check_model(args: EngineArgs) -> Iterator[Row]:
    """Yields each row as it is done. One engine runs at a time, so memory for one is enough."""
    from samebit.frontend.llm import LLM

    drafts, args = args.speculative_config, replace(args, speculative_config=False)
    with LLM.from_engine_args(args) as llm:
        requests = _Requests(llm)
        alone = requests.run(llm, [[index] for index in range(len(PROMPTS))])
        together = requests.run(llm)
        yield _compare("in one batch", alone, together, _batching_evidence(alone, together))
        yield from _rows_of_one_engine(llm, requests, alone)
        arithmetic = llm.model_info.arithmetic
        variants = list(_scheduling_variants(requests, llm.model_info.is_encoder, together, drafts))
    for variant in [*variants, *_machine_variants(args, alone.after, arithmetic)]:
        try:
            with _environment(variant.environment):
                llm = LLM.from_engine_args(replace(args, **variant.arguments))
            with llm:
                trial = requests.run(llm)
        except ValueError as error:  # this machine lacks a second GPU, say
            yield Row(variant.condition, f"not tested: {error}")
        except (EngineDeadError, RequestFailedError) as error:
            yield Row(variant.condition, f"FAILED: {error}", failed=True)
        else:
            yield _compare(variant.condition, alone, trial, variant.evidence(trial))


def _rows_of_one_engine(llm: "LLM", requests: _Requests, alone: _Trial) -> Iterator[Row]:
    backwards = range(len(PROMPTS))[::-1]
    trial = requests.run(llm, [backwards[:3], backwards[3:]])
    yield _compare("other order and company", alone, trial, _batching_evidence(alone, trial))
    if not requests.generates:
        return
    requests.run(llm)
    trial = requests.run(llm, cold=False)
    evidence = _counted("prefix_hit_tokens", "tokens came from the cache")(trial)
    yield _compare("prefix cache hits", alone, trial, evidence)
    llm.reset_prefix_cache()
    before, verdicts = llm.stats(), llm.verify(alone.outputs, use_tqdm=False)
    trial = _Trial(verdicts, before, llm.stats())
    differing = sum(not verdict.ok for verdict in verdicts)
    if differing or trial.count("steps") < _NEW_TOKENS:
        evidence = _batching_evidence(alone, trial)
        yield Row("prefilled, not decoded", evidence, len(verdicts), differing)
    else:
        yield Row("prefilled, not decoded", "not tested: the steps are too small")


def _scheduling_variants(
    requests: _Requests, is_encoder: bool, together: _Trial, drafts: object
) -> Iterator[_Variant]:
    def more_steps(trial: _Trial) -> str:
        steps, usual = trial.count("steps"), together.count("steps")
        return f"steps: {steps} against {usual}" if steps > usual else ""

    if is_encoder:  # it takes each prompt whole, and has no KV cache
        yield _Variant("two prompts a step", more_steps, {"max_num_seqs": 2}, {})
        return
    small_steps = {"max_num_batched_tokens": _SMALL_STEP, "block_size": _SMALL_BLOCK}
    yield _Variant("chunked prefill, other block size", more_steps, small_steps, {})
    if not requests.generates:
        return
    blocks = (max(map(len, requests.prompts)) + _NEW_TOKENS) // _SMALL_BLOCK + 2
    small_pool = {"num_gpu_blocks_override": blocks, "block_size": _SMALL_BLOCK}
    yield _Variant("preemption", _counted("preemptions", "preemptions"), small_pool, {})
    accepted = _counted("draft_tokens_accepted", "drafts accepted")
    drafting = {"speculative_config": drafts or {"method": "ngram"}}
    yield _Variant("speculation", accepted, drafting, {})


def _machine_variants(args: EngineArgs, stats: EngineStats, arithmetic: str) -> Iterator[_Variant]:
    def ranks(trial: _Trial) -> str:
        sizes = trial.after.weight_bytes
        shares = " + ".join(f"{size / 2**20:,.1f}" for size in sizes)
        return f"{shares} MiB of weights" if len(sizes) != len(stats.weight_bytes) else ""

    mode = "0" if multiprocessing_is_on() else "1"
    if args.distributed_executor_backend != "ray":
        setting = _always(f"ENGINE_MULTIPROCESSING={mode}")
        yield _Variant("the other process mode", setting, {}, {"ENGINE_MULTIPROCESSING": mode})
    size = 2 if args.tensor_parallel_size == 1 else args.tensor_parallel_size - 1
    yield _Variant(f"tensor-parallel size {size}", ranks, {"tensor_parallel_size": size}, {})
    if stats.cpu_isa is None:
        eager = not args.enforce_eager
        setting = _always(f"enforce_eager={eager}")
        yield _Variant("CUDA graphs on against off", setting, {"enforce_eager": eager}, {})
        if arithmetic in ("cpu", *get_args(GpuFamily)):
            emulate = None if arithmetic == "cpu" else arithmetic
            on_cpu = {"device": "cpu", "emulate": emulate, "tensor_parallel_size": 1}
            yield _Variant("the CPU against the GPU", _always(f"emulate={emulate!r}"), on_cpu, {})
        return
    # Both are run, as one of them may be what the engine chose for itself.
    for threads in (1, 3):
        setting = _always(f"num_threads={threads}")
        yield _Variant(f"thread count {threads}", setting, {"num_threads": threads}, {})
    for isa in CPU_ISAS[stats.cpu_isa]:
        yield _Variant(f"instruction set {isa}", _ran_on(isa, stats), {}, {"SAMEBIT_CPU_ISA": isa})


def _always(evidence: str) -> Callable[[_Trial], str]:
    return lambda trial: evidence


def _counted(counter: str, what: str) -> Callable[[_Trial], str]:
    return lambda trial: f"{trial.count(counter)} {what}" if trial.count(counter) else ""


def _ran_on(isa: str, usual: EngineStats) -> Callable[[_Trial], str]:
    return lambda trial: f"ran on {isa}, not {usual.cpu_isa}" if trial.after.cpu_isa == isa else ""


def _batching_evidence(alone: _Trial, trial: _Trial) -> str:
    steps, apart = trial.count("steps"), alone.count("steps")
    return f"steps: {steps} against {apart}" if steps < apart else ""


def _compare(condition: str, alone: _Trial, trial: _Trial, evidence: str) -> Row:
    pairs = zip(alone.outputs, trial.outputs, strict=True)
    differing = sum(_bits(first) != _bits(second) for first, second in pairs)
    if trial.outputs[0].fingerprint != alone.outputs[0].fingerprint:
        evidence = "the fingerprint changed; did the model's files?"
    if not evidence and not differing:
        return Row(condition, "not tested: the condition did not arise")
    return Row(condition, evidence, len(trial.outputs), differing)


def _bits(output: Any) -> object:
    if isinstance(output, RequestOutput):
        return output.fingerprint, output.outputs, output.prompt_logprobs
    return output.fingerprint, output.outputs


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets the variables that have no argument. An engine reads them once, as it is built."""
    saved = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
