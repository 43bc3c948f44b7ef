"""Describes what made a result, so that someone else can load the same."""

from dataclasses import asdict, fields, is_dataclass
from typing import Any

from msgspec import Struct

from samebit.engine_core.protocol import Ready
from samebit.frontend.api.engine_args import EngineArgs
from samebit.frontend.api.limits import Limits

# These say where and how fast an engine runs, or what it may reach, so they are each machine's own.
# Every other argument is described, and so is a new one until it is listed here.
LOCAL = frozenset(
    """allowed_local_media_path allowed_media_domains
    block_size data_parallel_size device disable_log_requests disable_log_stats
    distributed_executor_backend download_dir emulate enable_log_requests enable_prefix_caching
    enforce_eager gpu_memory_utilization hf_token kv_cache_memory_bytes max_loras
    max_num_batched_tokens max_num_seqs num_gpu_blocks_override num_threads speculative_config
    stall_timeout tensor_parallel_size""".split()  # noqa: SIM905
)


class Setup(Struct, frozen=True, omit_defaults=True):
    """A stored format. It leaves out what is at its default, so those defaults can never change."""

    engine: dict[str, Any] = {}  # the model, and the fields of EngineArgs and Limits
    replies: dict[str, Any] = {}  # the settings of a server or a batch
    adapter: str | None = None  # the folder or hub name of the one that this result used
    kv_pool: tuple[int, int] | None = None  # blocks and their size, if that cut the context short


def describe(args: EngineArgs, commit: str | None, block_size: int, ready: Ready) -> Setup:
    """`commit` is the model's on the hub, if it came from there."""
    flags = _changed(args) | _changed(args.limits)
    del flags["limits"]
    if args.tokenizer == args.model:
        del flags["tokenizer"]
    if commit:
        flags["revision"] = commit
    elif not args.model.startswith(("/", ".", "~")):
        flags["model"] = f"./{args.model}"  # or a reader who lacks the folder would ask the hub
    kv_pool = None
    if ready.num_blocks and ready.kv_capacity < ready.model.max_model_len:
        kv_pool = ready.num_blocks, block_size
    return Setup({name: flags[name] for name in flags if name not in LOCAL}, kv_pool=kv_pool)


def _changed(holder: EngineArgs | Limits) -> dict[str, Any]:
    values: dict[str, Any] = {
        each.name: value
        for each in fields(holder)
        if (value := getattr(holder, each.name)) != each.default
    }
    return {name: asdict(v) if is_dataclass(type(v)) else v for name, v in values.items()}
