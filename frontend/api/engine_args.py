"""An engine's arguments: as keywords, as flags, and as the core's configuration."""

# ruff: noqa: RUF009 (`_argument` returns a dataclass field)

import argparse
import functools
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self, TypeVar, cast, get_args

from samebit.engine_core.protocol import CoreConfig
from samebit.executor.interface import ExecutorKind
from samebit.frontend.api import flags, validation, vllm_options
from samebit.frontend.api.limits import Limits
from samebit.frontend.api.pooler_config import PoolerConfig
from samebit.frontend.api.speculation import draft_model_of, method_of, parse_speculation
from samebit.workers.protocol import GpuFamily, LogprobsMode, WorkerConfig

logger = logging.getLogger("samebit")

T = TypeVar("T")

_DTYPES = ("auto", "bfloat16", "float16", "float32", "half", "float")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_TASKS = ("auto", "generate", "embed", "embedding", "classify", "score")
# Each instruction set, and the others that a CPU which has it can also run.
CPU_ISAS = {
    "portable": (),
    "dotprod": ("portable",),
    "avx2": ("portable",),
    "avx_vnni": ("avx2", "portable"),
    "avx512": ("avx2", "portable"),
    "avx512_vnni": ("avx512", "avx2", "portable"),
    "avx512_bf16": ("avx512", "avx2", "portable"),
}
_LIMIT_NAMES = tuple(limit.name for limit in fields(Limits))
# Short forms of speculative_config's keys.
_DRAFT_KEYS = dict(spec_method="method", spec_model="model", spec_tokens="num_speculative_tokens")
_OVERRIDES = (
    "hf_overrides",
    "override_generation_config",
    "limit_mm_per_prompt",
    "mm_processor_kwargs",
)
_MAX_IMAGES = 999  # as in vLLM
_SIZES = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "block_size",
    "kv_cache_memory_bytes",
    "num_gpu_blocks_override",
    "num_threads",
)


def _argument(default: Any, purpose: str, secret: bool = False, **flag: Any) -> Any:
    """Declares an argument. `flag` holds what argparse needs besides the default and the help."""
    return field(default=default, repr=not secret, metadata={"help": purpose, **flag})


def _with_more_keywords(cls: type[T]) -> type[T]:
    """Lets the class take each limit as a keyword, and vLLM's other options too."""
    construct = vllm_options.accepting(vllm_options.ENGINE_KEYWORDS)(cls.__init__)

    @functools.wraps(construct)
    def init(self: Any, *args: Any, override_pooler_config: Any = None, **keywords: Any) -> None:
        limits = {name: keywords.pop(name) for name in _LIMIT_NAMES if name in keywords}
        if override_pooler_config is not None:
            keywords["pooler_config"] = override_pooler_config
        if keywords.get("convert") == "embed" and keywords.get("runner", "auto") == "auto":
            keywords["runner"] = "pooling"  # as in vLLM
        construct(self, *args, **keywords)
        self.limits = replace(self.limits, **limits)

    cast(Any, cls).__init__ = init
    return cls


@_with_more_keywords
@dataclass
class EngineArgs:
    """None leaves a choice to the engine, which knows the model and the machine."""

    model: str
    tokenizer: str | None = _argument(None, "a hub name, folder or GGUF file, if not the model's")
    revision: str | None = _argument(None, "the model's branch, tag or commit on the hub")
    download_dir: str | None = _argument(None, "where hub files are cached")
    skip_tokenizer_init: bool = _argument(False, "take and return token ids only")
    trust_remote_code: bool = _argument(False, "let a tokenizer run its repository's code")
    load_format: str = _argument(
        "auto", "dummy: seeded random weights", choices=("auto", "safetensors", "gguf", "dummy")
    )
    dtype: str = _argument("auto", "of weights, and by default of the KV cache", choices=_DTYPES)
    device: str = _argument(
        "auto",
        "interpreter: the GPU kernels, run slowly on the CPU",
        choices=("auto", "cpu", "cuda", "interpreter"),
    )
    seed: int | None = _argument(None, "derive the seeds of unseeded requests from this", type=int)
    tensor_parallel_size: int = _argument(1, "ranks that share the model", type=int)
    distributed_executor_backend: str | None = _argument(
        None, "where ranks run", choices=("mp", "ray", "uni", "external_launcher")
    )
    num_threads: int | None = _argument(None, "CPU threads for each rank", type=int)
    max_model_len: int | None = _argument(None, "tokens in a prompt and its output", type=int)
    max_num_seqs: int | None = _argument(None, "sequences in one step", type=int)
    max_num_batched_tokens: int | None = _argument(None, "tokens in one step", type=int)
    enable_prefix_caching: bool = _argument(True, "reuse the KV blocks of shared prefixes")
    block_size: int | None = _argument(None, "tokens in a KV block", type=int)
    kv_cache_memory_bytes: int | None = _argument(None, "the KV pool's size", type=int)
    num_gpu_blocks_override: int | None = _argument(None, "KV blocks, on any device", type=int)
    gpu_memory_utilization: float = _argument(0.9, "the share of a GPU to use", type=float)
    enforce_eager: bool = _argument(False, "use no CUDA graphs")
    speculative_config: dict[str, Any] | Literal[False] | None = _argument(
        None, 'JSON, such as {"model": "a draft model"}; false: no drafts', type=flags.from_json
    )
    spec_method: str | None = _argument(None, "speculative_config's method, such as mtp")
    spec_model: str | None = _argument(None, "speculative_config's model")
    spec_tokens: int | None = _argument(None, "the most drafts in a step", type=int)
    generation_config: str = _argument(
        "auto", "sampling defaults: auto (the model's), vllm (neutral ones) or a folder"
    )
    logprobs_mode: LogprobsMode = _argument(
        "raw_logprobs", "for requests that name none", choices=get_args(LogprobsMode)
    )
    max_logprobs: int = _argument(20, "best tokens for each position; -1: any number", type=int)
    stall_timeout: float = _argument(30.0, "seconds until a silent process is lost", type=float)
    runner: str = _argument(
        "auto",
        "pooling also lets a generative model score",
        choices=("auto", "generate", "pooling"),
    )
    task: str | None = _argument(None, "refuse a model that cannot do this", choices=_TASKS)
    disable_log_requests: bool = _argument(True, "False means enable_log_requests")
    disable_log_stats: bool = _argument(False, "keep the server from logging its throughput")
    limits: Limits = field(default_factory=Limits)
    data_parallel_size: int = _argument(1, "replicas of the model, behind one frontend", type=int)
    hf_overrides: dict[str, Any] | None = _argument(
        None, "JSON that is laid over the model's config.json", type=flags.from_json
    )
    quantization: str | None = _argument(
        None, "q8_0 or q4_0: quantize a float checkpoint while it loads"
    )
    enable_lora: bool = _argument(False, "let requests name LoRA adapters")
    max_loras: int = _argument(1, "different adapters in one step", type=int)
    max_lora_rank: int = _argument(16, "the highest rank that an adapter may have", type=int)
    tokenizer_revision: str | None = _argument(None, "the tokenizer's, if not the model's")
    hf_token: bool | str | None = _argument(
        None, "for the hub (default: its saved one)", secret=True, nargs="?", const=True
    )
    override_generation_config: dict[str, Any] | None = _argument(
        None, "JSON that is laid over the sampling defaults", type=flags.from_json
    )
    pooler_config: PoolerConfig | None = _argument(
        None, 'JSON, such as {"pooling_type": "MEAN"}', type=flags.from_json
    )
    emulate: GpuFamily | None = _argument(
        None, "compute that family of GPUs' bits on the CPU", choices=get_args(GpuFamily)
    )
    kv_cache_dtype: str = _argument("auto", "int8: the 8-bit cache; auto: that of dtype")
    scheduling_policy: str = _argument(
        "fcfs", "priority: serve a request with a lower number sooner", choices=("fcfs", "priority")
    )
    enable_log_requests: bool = _argument(False, "log each request's id and sizes, never its text")
    language_model_only: bool = _argument(False, "refuse images, and set no memory aside for them")
    limit_mm_per_prompt: dict[str, Any] | None = _argument(
        None, 'JSON, such as {"image": 4}: the most images in a prompt', type=flags.from_json
    )
    mm_processor_kwargs: dict[str, Any] | None = _argument(
        None, "JSON that is laid over the settings for resizing images", type=flags.from_json
    )
    allowed_media_domains: list[str] | None = _argument(
        None, "hosts that images may be fetched from (default: none)", nargs="+", metavar="HOST"
    )
    allowed_local_media_path: str | None = _argument(
        None, "a folder that images' file: URLs may name (default: none)", metavar="FOLDER"
    )

    def __post_init__(self) -> None:
        for argument in fields(self):
            if getattr(self, argument.name) is None and argument.metadata:
                setattr(self, argument.name, argument.default)
        if self.max_model_len in (-1, "auto"):
            self.max_model_len = None
        for name in (
            "model",
            "tokenizer",
            "download_dir",
            "generation_config",
            "allowed_local_media_path",
        ):
            if isinstance(path := getattr(self, name), os.PathLike):
                setattr(self, name, os.fspath(path))
        validation.text("model", self.model)
        self.dtype = str(self.dtype).removeprefix("torch.")
        if isinstance(self.limits, Mapping):
            self.limits = Limits(**self.limits)
        for argument in fields(self):
            value = getattr(self, argument.name)
            if isinstance(argument.default, bool):
                validation.flag(argument.name, value)
            elif "choices" in argument.metadata and value is not argument.default:
                validation.one_of(argument.name, value, argument.metadata["choices"])
        self.kv_cache_dtype = _kv_cache_dtype(self.kv_cache_dtype)
        for name in ("quantization", "tokenizer_revision", "allowed_local_media_path"):
            if getattr(self, name) is not None:
                validation.text(name, getattr(self, name))
        if (hosts := self.allowed_media_domains) is not None:
            if not isinstance(hosts, list | tuple) or not all(isinstance(h, str) for h in hosts):
                raise validation.refuse("allowed_media_domains", "a list of hosts", hosts)
            self.allowed_media_domains = list(hosts)
        if not isinstance(self.hf_token, bool | str | None):
            raise ValueError("hf_token must be a string, True or False")
        if isinstance(self.pooler_config, Mapping):
            self.pooler_config = PoolerConfig(**self.pooler_config)
        if not isinstance(self.pooler_config, PoolerConfig | None):
            raise validation.refuse("pooler_config", "a PoolerConfig or a dict", self.pooler_config)
        if self.emulate and self.device not in ("auto", "cpu"):
            raise ValueError(
                f"emulate runs on the CPU, but device is {self.device!r}; leave one out"
            )
        self._check_numbers()
        self._fold_draft_keys()
        parse_speculation(self.speculative_config)
        for name in _OVERRIDES:
            setattr(self, name, _plain_overrides(name, getattr(self, name)))
        validation.integer("limit_mm_per_prompt's image", self.max_images, 0)
        if self._is_launched and self.tensor_parallel_size > 1 and self.seed is None:
            self.seed = 0  # the processes of a group must draw alike

    def _fold_draft_keys(self) -> None:
        for name, key in _DRAFT_KEYS.items():
            if (value := getattr(self, name)) is not None:
                config = {} if self.speculative_config is None else self.speculative_config
                if not isinstance(config, Mapping) or key in config:
                    raise ValueError(f"{name} contradicts speculative_config; leave one out")
                self.speculative_config = {**config, key: value}
                setattr(self, name, None)

    @property
    def _is_launched(self) -> bool:
        """Whether the program runs once for each rank, as under torchrun."""
        return self.distributed_executor_backend == "external_launcher"

    def _check_numbers(self) -> None:
        for name in _SIZES:
            if getattr(self, name) is not None:
                setattr(self, name, validation.integer(name, getattr(self, name), 1, 2**62))
        if self.seed is not None:
            self.seed = validation.integer("seed", self.seed, -(2**63), 2**64 - 1)
        for name in ("tensor_parallel_size", "data_parallel_size", "max_loras", "max_lora_rank"):
            setattr(self, name, validation.integer(name, getattr(self, name), 1, 1024))
        self.max_logprobs = validation.integer("max_logprobs", self.max_logprobs, -1)
        self.gpu_memory_utilization = validation.number(
            "gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True
        )
        self.stall_timeout = validation.number(
            "stall_timeout", self.stall_timeout, 0, 1e6, above=True
        )

    @property
    def draft_model(self) -> str | None:
        return draft_model_of(self.speculative_config or {})

    @property
    def uses_draft_layer(self) -> bool:
        return method_of(self.speculative_config or {}) == "mtp"

    @property
    def max_images(self) -> Any:
        given = (self.limit_mm_per_prompt or {}).get("image", _MAX_IMAGES)
        return given.get("count", _MAX_IMAGES) if isinstance(given, dict) else given

    @property
    def pools(self) -> bool:
        """Whether the caller asked for a pooling model."""
        is_task = self.task in ("embed", "embedding", "score")
        return self.runner == "pooling" or is_task or self.pooler_config is not None

    @property
    def hub_access(self) -> dict[str, Any]:
        return {"cache": self.download_dir, "token": self.hf_token}

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add a flag for every argument, but for those that the program has, or adds later."""
        flags.let_later_flags_win(parser)
        engine, limits = parser.add_argument_group("engine"), parser.add_argument_group("limits")
        if not any(action.dest == "model" for action in parser._actions):
            purpose = "a hub name, a folder or a GGUF file"
            default = parser.get_default("model") or argparse.SUPPRESS
            flags.add_flag(parser, engine, "model", default=default, help=purpose)
        for group, holder in ((engine, EngineArgs), (limits, Limits)):
            for argument in fields(holder):
                if not argument.metadata:
                    continue
                flag: dict[str, Any] = dict(argument.metadata, default=argument.default)
                if isinstance(argument.default, bool):
                    flag["action"] = argparse.BooleanOptionalAction
                elif argument.default is not None:
                    flag["help"] += " (default: %(default)s)"
                if holder is Limits or flag.get("type") is int:
                    flag |= {
                        "type": flags.count if argument.name in _SIZES else int,
                        "metavar": "N",
                    }
                flags.add_flag(parser, group, argument.name, **flag)
        older = dict(type=flags.from_json, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        flags.add_flag(parser, engine, "override_pooler_config", **older)
        flags.add_hidden_flags(parser, vllm_options.ENGINE)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        if getattr(args, "model", None) is None:
            raise ValueError("name the model, with --model")
        names = {*_NAMES, *_LIMIT_NAMES, *vllm_options.ENGINE, "override_pooler_config"}
        return cls(**flags.given(args, names))

    @property
    def has_other_tokenizer(self) -> bool:
        return self.tokenizer not in (None, self.model) or self.tokenizer_revision is not None

    def core_config(
        self,
        folder: str,
        commit: str | None,
        *,
        repository: str,
        multiprocess: bool,
        draft_folder: str | None = None,
    ) -> CoreConfig:
        """`folder` holds the model, which is that `commit` of the hub's `repository`, if any."""
        checked: dict[str, Any] = {
            "load_format": "dummy" if self.load_format == "dummy" else "auto",
            "dtype": _DTYPE_ALIASES.get(self.dtype, self.dtype),
            "kv_cache_dtype": self.kv_cache_dtype,
            "device": "cpu" if self.emulate else self.device,
        }
        checked |= {} if self.block_size is None else {"block_size": self.block_size}
        if self._is_launched and self.tensor_parallel_size > 1:
            logger.warning(
                "under external_launcher each process holds the whole model, and gives the bits "
                "that tensor_parallel_size=%d would",
                self.tensor_parallel_size,
            )
        speculation = parse_speculation(self.speculative_config)
        if speculation and self.uses_draft_layer:
            checked["draft_layer_tokens"] = speculation.max_draft_tokens
        worker = WorkerConfig(
            model=folder,
            hub_name=repository if commit else None,
            revision=commit,
            hf_overrides=self.hf_overrides or {},
            pooling=(self.pooler_config or PoolerConfig()).for_workers(),
            quantization=self.quantization,
            emulate=self.emulate,
            draft_model=draft_folder,
            draft_quantization=(self.speculative_config or {}).get("quantization"),
            tensor_parallel_size=1 if self._is_launched else self.tensor_parallel_size,
            max_model_len=self.max_model_len,
            max_num_seqs=self.max_num_seqs,
            max_num_batched_tokens=self.max_num_batched_tokens,
            kv_cache_memory_bytes=self.kv_cache_memory_bytes,
            num_blocks=self.num_gpu_blocks_override,
            gpu_memory_utilization=self.gpu_memory_utilization,
            enforce_eager=self.enforce_eager,
            num_threads=self.num_threads,
            max_loras=self.max_loras if self.enable_lora else 0,
            max_lora_rank=self.max_lora_rank,
            language_model_only=self.language_model_only or not self.max_images,
            mm_processor_kwargs=self.mm_processor_kwargs or {},
            cpu_isa=_read_environment("SAMEBIT_CPU_ISA", tuple(CPU_ISAS)),
            **checked,
        )
        local: ExecutorKind = "mp" if multiprocess else "threads"
        return CoreConfig(
            worker=worker,
            executor="ray" if self.distributed_executor_backend == "ray" else local,
            enable_prefix_caching=self.enable_prefix_caching,
            speculation=speculation,
            stall_timeout=self.stall_timeout,
            num_replicas=self.data_parallel_size,
            host_place=_launcher_place() if self._is_launched else (0, 1),
        )


_NAMES = tuple(argument.name for argument in fields(EngineArgs))


class AsyncEngineArgs(EngineArgs):
    """The same arguments, under the name that vLLM gives them for `AsyncLLM`."""


def multiprocessing_is_on() -> bool:
    return _read_environment("ENGINE_MULTIPROCESSING", ("0", "1")) != "0"


def _launcher_place() -> tuple[int, int]:
    """This process's number on its machine, and how many the launcher has started there."""
    number = int(os.environ.get("LOCAL_RANK", 0))
    return max(number, 0), max(number + 1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def _read_environment(name: str, options: tuple[str, ...]) -> str | None:
    value = os.environ.get(name)
    return validation.one_of(name, value, options) if value else None


def _kv_cache_dtype(name: object) -> str:
    if name in ("int8", "int8_per_token_head"):  # the second is vLLM's name for it
        return "int8"
    if name != "auto":
        raise ValueError(
            f"kv_cache_dtype is not supported as {name!r:.80}; use 'int8' for the 8-bit cache, or "
            "'auto' for one in the model's dtype"
        )
    return "auto"


def _plain_overrides(name: str, overrides: object) -> dict[str, Any] | None:
    """Returns a copy of the overrides, as config.json would hold them."""
    if overrides is None:
        return None
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(overrides, Mapping):
            return dict(json.loads(json.dumps(dict(overrides))))
    raise validation.refuse(name, "a dict that JSON can hold", overrides)
