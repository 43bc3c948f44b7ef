"""Weighs a model's matrices: to refuse one that cannot fit before it loads, and to price drafts."""

import math
from collections.abc import Iterator
from dataclasses import fields

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import NUMPY_TYPES
from samebit.kernels.interface import Backend
from samebit.workers.graph.scope import Scope
from samebit.workers.graph.values import Embed, GroupedLinear, Part, Value, Weight, nodes_of
from samebit.workers.loading.weights import Weights
from samebit.workers.protocol import CheckpointError, Placement, WorkerConfig
from samebit.workers.resources import available_memory
from samebit.workers.stored_model import StoredModel


def matrix_bytes(stored: StoredModel, weights: Weights) -> int:
    """Returns the least bytes of a rank's matrices, on average. Other weights are small."""
    total = 0
    for matrix in {matrix for _, matrix in _uses(stored) if matrix.name not in stored.shared_names}:
        tensor, size = stored.tensors.get(matrix.name), math.prod(matrix.shape)
        # Where the config and the files disagree, loading names the tensor.
        if not stored.tensors or (tensor and math.prod(tensor.shape) == size):
            total += _bytes_of(matrix, weights)
    return total // weights.shard.size


def bytes_for_a_token(stored: StoredModel, weights: Weights) -> float:
    """Returns the bytes that one row reads: no embedding table, and only the chosen experts."""
    shares = {
        matrix: node.ids.width / len(node.matrices) if isinstance(node, GroupedLinear) else 1
        for node, matrix in _uses(stored)
        if not isinstance(node, Embed)
    }
    return sum(share * _bytes_of(matrix, weights) for matrix, share in shares.items())


def require_room(needed: int, config: WorkerConfig, placement: Placement, backend: Backend) -> None:
    """Refuses a model whose weights do not fit. `needed` is one rank's bytes."""
    spare = backend.spare_device_bytes(config.gpu_memory_utilization)
    where = "a GPU's memory"
    remedy = "raise gpu_memory_utilization or tensor_parallel_size"
    if spare is None:
        # A restart is told its pool's size, and finds the other replicas in memory already.
        needed *= placement.local_size if config.num_blocks is None else 1
        spare, where, remedy = available_memory(), "this machine's memory", "free some"
    if needed > spare:
        raise CheckpointError(
            f"the model's weights need {_in_units(needed)} of {where}, but {_in_units(spare)} is "
            f"available; {remedy}, or use a smaller or quantized model"
        )


def _uses(stored: StoredModel) -> Iterator[tuple[Value, Weight]]:
    """Yields each node of the model with each matrix that it reads."""
    output = stored.states(Scope())
    if "generate" in stored.description.head.tasks:
        output = stored.description.model.logits(output)
    for node in nodes_of(output):
        for matrix in _matrices(tuple(getattr(node, each.name) for each in fields(node))):
            yield node, matrix


def _bytes_of(matrix: Weight, weights: Weights) -> int:
    if format := weights.layout_of(matrix).format:
        return FORMATS[format].row_bytes(math.prod(matrix.shape))
    return math.prod(matrix.shape) * NUMPY_TYPES[weights.backend.dtype].itemsize


def _matrices(setting: object) -> Iterator[Weight]:
    if isinstance(setting, Part) and len(setting.weight.shape) == 2:
        yield setting.weight
    elif type(setting) is tuple:
        for item in setting:
            yield from _matrices(item)


def _in_units(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.2f} GiB" if num_bytes >= 2**30 else f"{num_bytes / 2**20:.2f} MiB"
