"""Turns float matrices into blocks as they load: quantized, or float32 in a 16-bit model."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import FloatType, HostArray
from samebit.kernels.interface import Backend
from samebit.workers.graph.values import Weight
from samebit.workers.loading.tensors import HashPart, Piece, Tensor, label
from samebit.workers.protocol import CheckpointError

FLOAT32_FORMAT = "F32_32"
_LOAD_FORMATS = {"q8_0": "Q8_0", "q4_0": "Q4_0"}  # by the value of `quantization`
# vLLM also names a method by its kernel or its format.
_VARIANT = re.compile(r"_marlin$|(?<=^modelopt)_(fp4|mxfp8|mixed)$")
# Position and segment tables, routers and heads: they are small, and suffer most.
_KEPT_IN_FLOATS = re.compile(
    r"(^|\.)(wpe|(position|token_type)_embeddings|relative_attention_bias)\."
    r"|\.(gate|router(\.proj)?|shared_expert_gate)\.weight"
    r"|^(score|(pre_)?classifier|pooler|head|\d+_\w+)\."
)


def choose_load_format(
    quantization: str | None, method: str | None, is_quantized: bool
) -> str | None:
    """Returns the block format to quantize to, if any. `method` is the checkpoint's own."""
    if quantization is None or _VARIANT.sub("", quantization) == method:
        return None
    if is_quantized:
        raise CheckpointError(
            f"quantization is {quantization!r}, but the checkpoint is already quantized "
            f"({method}); leave it unset"
        )
    if quantization.lower() not in _LOAD_FORMATS:
        raise CheckpointError(
            f"quantization is {quantization!r}, but the checkpoint is not quantized; "
            f"{' and '.join(map(repr, _LOAD_FORMATS))} quantize it while it loads"
        )
    return _LOAD_FORMATS[quantization.lower()]


def can_quantize(matrix: Weight, format: str) -> bool:
    return not (matrix.shape[1] % FORMATS[format].weights or _KEPT_IN_FLOATS.search(matrix.name))


def few_in_float32(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Returns the float32 matrices that keep their type, or none if they are most of the model."""
    sizes = {tensor: math.prod(tensor.shape) for tensor in tensors if len(tensor.shape) == 2}
    wide = [tensor for tensor in sizes if tensor.stored_type == "F32"]
    if 2 * sum(sizes[tensor] for tensor in wide) >= sum(sizes.values()):
        return set()
    return {tensor for tensor in wide if tensor.shape[1] % FORMATS[FLOAT32_FORMAT].weights == 0}


@dataclass(frozen=True, eq=False, kw_only=True)
class _InBlocks(Tensor):
    source: Tensor
    backend: Backend

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        return self._to_blocks(self.source.read(start, stop, "float32"))

    def scan(self, dtype: FloatType, hash_part: HashPart) -> Iterator[Piece]:
        """The floats stand for the blocks in the fingerprint."""
        hash_part(label(f"float32 to {self.stored_type}"))
        for start, values in self.source.scan("float32", hash_part):
            yield start, self._to_blocks(values)

    def _to_blocks(self, values: HostArray) -> HostArray:
        values = np.ascontiguousarray(values)
        if self.stored_type == FLOAT32_FORMAT:
            return values.view(np.uint8)
        try:
            return self.backend.quantize(values, self.stored_type)
        except ValueError:
            _require_finite(self.name, values)
            raise


def quantized(source: Tensor, format: str, backend: Backend) -> Tensor:
    same = {field.name: getattr(source, field.name) for field in fields(Tensor)}
    same["stored_type"] = format
    return _InBlocks(**same, source=source, backend=backend)


def check_values(tensors: Iterable[Tensor]) -> None:
    """Refuses now what would be refused halfway through writing these float tensors."""
    for tensor in tensors:
        if isinstance(tensor, _InBlocks) and tensor.format != FLOAT32_FORMAT:
            for _, values in tensor.source.read_pieces(0, tensor.shape[0], "float32"):
                _require_finite(tensor.name, values)


def _require_finite(name: str, values: HostArray) -> None:
    if not np.isfinite(values).all():
        raise CheckpointError(f"{name} holds NaN or infinity, so it cannot be quantized")
