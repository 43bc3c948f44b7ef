"""Chooses what the user left open: the dtype, the limits of a step, and the KV pool's size."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from samebit.kernels.dtypes import FloatType
from samebit.kernels.interface import Backend
from samebit.workers.device import Device
from samebit.workers.kv_cache import KVLayout
from samebit.workers.loading.quantizing import few_in_float32
from samebit.workers.loading.tensors import Tensor
from samebit.workers.models.description import Description
from samebit.workers.protocol import CheckpointError, Placement, WorkerConfig
from samebit.workers.resources import available_memory
from samebit.workers.step_inputs import StepLimits

_DEFAULT_SEQUENCES = 256
_HOST_MEMORY_SHARE = 0.5  # of what is available once the weights are in; the host needs room too
_HALF_TYPES: Mapping[str | None, FloatType] = {
    "BF16": "bfloat16",
    "bfloat16": "bfloat16",
    "F16": "float16",
    "float16": "float16",
}


class _Defaults(NamedTuple):
    decoder_rows: int
    encoder_rows: int
    logit_rows: int


# On a CPU a larger step gains nothing, and keeps every stream waiting for longer.
_CPU = _Defaults(decoder_rows=512, encoder_rows=1024, logit_rows=128)
_GPU = _Defaults(decoder_rows=8192, encoder_rows=8192, logit_rows=256)


def choose_dtype(
    config: WorkerConfig, description: Description, tensors: Iterable[Tensor]
) -> FloatType:
    """Returns the dtype: by default one that holds every weight exactly, or a dummy's config's."""
    if config.dtype != "auto":
        return config.dtype
    if description.method == "gguf":  # whose config states it
        tensors = ()
    rounded = set(tensors)
    if not description.rounds_vectors:  # vectors then keep their own type, as a few matrices may
        rounded = {t for t in rounded if len(t.shape) == 2} - few_in_float32(rounded)
    stored = {tensor.stored_type for tensor in rounded if not tensor.format}
    if len(stored) > 1:
        return "float32"
    return _HALF_TYPES.get(stored.pop() if stored else description.declared_dtype, "float32")


def choose_limits(config: WorkerConfig, description: Description, device: Device) -> StepLimits:
    model = description.model
    length = config.max_model_len or description.default_length or model.max_positions
    if length > model.max_positions:
        raise CheckpointError(
            f"max_model_len is {length:,}, but the model takes at most "
            f"{model.max_positions:,} tokens; lower it"
        )
    defaults = _GPU if device == "cuda" else _CPU
    if model.is_encoder:
        rows = max(config.max_num_batched_tokens or defaults.encoder_rows, length)
    else:
        rows = config.max_num_batched_tokens or defaults.decoder_rows
    return StepLimits(length, config.max_num_seqs or _DEFAULT_SEQUENCES, rows, config.block_size)


def choose_logit_rows(limits: StepLimits, device: Device) -> int:
    return min((_GPU if device == "cuda" else _CPU).logit_rows, limits.max_rows)


def choose_num_blocks(
    config: WorkerConfig,
    placement: Placement,
    backend: Backend,
    limits: StepLimits,
    layout: KVLayout,
    set_aside: int = 0,
) -> int:
    """Returns the pool's size, which may hold less than `max_model_len` tokens.

    `set_aside` bytes are for images, but these take at most half of what is spare.
    """
    if config.num_blocks is not None:
        return config.num_blocks
    block_bytes = layout.num_bytes(1)
    if (given := config.kv_cache_memory_bytes) is not None:
        if given < block_bytes:
            raise CheckpointError(
                f"kv_cache_memory_bytes is {given:,}, but one block of {limits.block_size} tokens "
                f"{'with the fewest recurrent states ' * bool(layout.num_states(1))}"
                f"takes {block_bytes:,}; raise it"
            )
        return _most_blocks(layout, given, given)
    spare = backend.spare_device_bytes(config.gpu_memory_utilization)
    remedy = "raise gpu_memory_utilization or tensor_parallel_size, or lower max_num_batched_tokens"
    if spare is None:
        spare = int(available_memory() * _HOST_MEMORY_SHARE) // placement.local_size
        remedy = "free some memory, or use a smaller model"
    spare -= min(set_aside, spare // 2)
    if spare < block_bytes:
        raise CheckpointError(f"the model leaves no memory for the KV cache; {remedy}")
    # A small model could fill memory with far more blocks than requests will ever come back to.
    useful = max(limits.max_sequences, _DEFAULT_SEQUENCES) * limits.blocks_per_sequence
    return _most_blocks(layout, spare, useful)


def _most_blocks(layout: KVLayout, num_bytes: int, limit: int) -> int:
    return bisect_right(range(1, limit + 1), num_bytes, key=layout.num_bytes)
