"""The parameters that a model has declared, and the one way that tensors get into them."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, FloatType, HostArray, convert
from samebit.kernels.interface import Backend, Buffer, Matrix
from samebit.workers.checkpoint import FLOAT_TYPES, StoredTensor, Tensor, find_tensors, pieces
from samebit.workers.protocol import CheckpointError
from samebit.workers.settings import ModelSettings
from samebit.workers.sharding import Range, Shard

_Write = Callable[[int, HostArray], None]  # (first row, values)
_MAX_HASH_THREADS = 8


class Part(NamedTuple):
    """A rank's range of the `num_rows` rows of a stored tensor. Rows are output features."""

    name: str
    num_rows: int
    own: Range


@dataclass
class Parameter:
    shape: tuple[int, ...]  # as stored
    transposed: bool = False
    is_scale: bool = False
    # (its rows, the row where they go, how they get there)
    targets: list[tuple[Range, int, _Write]] = field(default_factory=list)


def read_tensors(
    folder: Path, settings: ModelSettings, subfolders: Iterable[str] = ()
) -> dict[str, StoredTensor]:
    """The tensors that matter, by canonical name: the same however a checkpoint spells it."""
    stored = find_tensors(folder)
    for subfolder in subfolders:
        stored |= {f"{subfolder}.{n}": t for n, t in find_tensors(folder / subfolder).items()}
    names = settings.names
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        name = name.removeprefix(f"{names.base}.")
        name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name))
        is_unused_output = name == f"{names.output}.weight" and "generate" not in settings.tasks
        if is_unused_output or re.fullmatch(names.unused, name):
            continue
        if tensor.stored_type not in FLOAT_TYPES:
            raise CheckpointError(
                f"{tensor.name} is stored as {tensor.stored_type}; quantized weights are not "
                "supported, only bfloat16, float16 and float32"
            )
        if name in tensors:
            raise CheckpointError(f"{tensors[name].name} and {tensor.name} name the same weight")
        tensors[name] = tensor
    return tensors


class Weights:
    """Layers declare their weights here and get device memory, which `write` fills."""

    def __init__(self, backend: Backend, settings: ModelSettings, num_threads: int) -> None:
        self.backend = backend
        self.parameters: dict[str, Parameter] = {}
        self.num_bytes = 0
        self._settings = settings
        self._num_hash_threads = min(num_threads, _MAX_HASH_THREADS)

    def matrix(
        self, parts: Sequence[Part], width: int, *, gated: bool = False, transposed: bool = False
    ) -> Matrix:
        """The parts, one below another."""
        height = _height(parts)
        matrix = self.backend.matrix(height // 2 if gated else height, width, gated)
        self.num_bytes += height * width * NUMPY_TYPES[self.backend.dtype].itemsize
        for part in parts:
            shape = (width, part.num_rows) if transposed else (part.num_rows, width)
            self.parameters.setdefault(part.name, Parameter(shape, transposed))
        self._route(parts, partial(self.backend.write_matrix, matrix))
        return matrix

    def vector(self, parts: Sequence[Part], *, is_scale: bool = False) -> Buffer:
        """Held as float32, but rounded to the model dtype first like every other weight."""
        vector = self.backend.zeros((_height(parts),), "float32")
        self.num_bytes += _height(parts) * 4

        def write(first: int, values: HostArray) -> None:
            self.backend.upload(vector[first : first + len(values)], convert(values, "float32"))

        for part in parts:
            self.parameters.setdefault(part.name, Parameter((part.num_rows,), is_scale=is_scale))
        self._route(parts, write)
        return vector

    def check(self, stored: Mapping[str, StoredTensor], *, complete: bool) -> dict[str, Tensor]:
        """Return one tensor a parameter, or raise CheckpointError. Nothing is written."""
        tensors = self._merge_tied(dict(stored))
        if complete and (missing := [name for name in self.parameters if name not in tensors]):
            raise CheckpointError(f"the checkpoint lacks {_listed(missing)}")
        if extra := [t.name for name, t in tensors.items() if name not in self.parameters]:
            raise CheckpointError(f"the model has no place for {_listed(extra)}")
        for name, tensor in tensors.items():
            if tensor.shape != self.parameters[name].shape:
                raise CheckpointError(
                    f"{tensor.name} has shape {list(tensor.shape)}, but the model's config "
                    f"needs {list(self.parameters[name].shape)}"
                )
        return dict(tensors)

    def write(self, tensors: Mapping[str, Tensor], hashing: Shard) -> dict[str, str]:
        """Write this rank's rows in place, while other threads hash its share of the tensors."""
        by_size = sorted(tensors, key=lambda name: (-math.prod(tensors[name].shape), name))
        pool = ThreadPoolExecutor(self._num_hash_threads, "samebit-hash")
        try:
            digests = {
                name: pool.submit(tensors[name].digest, self.backend.dtype)
                for name in by_size[hashing.rank :: hashing.size]
            }
            for name, tensor in tensors.items():
                self._write_tensor(self.parameters[name], tensor)
            return {name: digest.result() for name, digest in digests.items()}
        finally:
            pool.shutdown(cancel_futures=True)

    def _route(self, parts: Sequence[Part], write: _Write) -> None:
        for index, part in enumerate(parts):
            self.parameters[part.name].targets.append((part.own, _height(parts[:index]), write))

    def _write_tensor(self, parameter: Parameter, tensor: Tensor) -> None:
        dtype = self.backend.dtype
        # Our rows are a transposed tensor's columns, which lie all over it.
        whole = tensor.read(0, tensor.shape[0], dtype).T if parameter.transposed else None
        width = math.prod((tensor if whole is None else whole).shape[1:])
        for (first, last), target_row, write in parameter.targets:
            for start, stop in pieces(first, last, width):
                values = tensor.read(start, stop, dtype) if whole is None else whole[start:stop]
                write(target_row + start - first, np.ascontiguousarray(values))

    def _merge_tied(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """A tied matrix may come under either name, or under both if they agree."""
        names, dtype = self._settings.names, self.backend.dtype
        if self._settings.tied_output and (output := tensors.pop(f"{names.output}.weight", None)):
            table = tensors.setdefault(f"{names.token_embedding}.weight", output)
            if table is not output and not _equal(table, output, dtype):
                raise CheckpointError(
                    f"{output.name} differs from {table.name}, but the model ties them; if they "
                    "are meant to differ, set tie_word_embeddings to false in config.json"
                )
        return tensors


def _equal(a: Tensor, b: Tensor, dtype: FloatType) -> bool:
    return (len(a.shape) == 2 and a.shape == b.shape and 0 not in a.shape) and all(
        a.read(start, stop, dtype).tobytes() == b.read(start, stop, dtype).tobytes()
        for start, stop in pieces(0, *a.shape)
    )


def _height(parts: Sequence[Part]) -> int:
    return sum(stop - start for _, _, (start, stop) in parts)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
