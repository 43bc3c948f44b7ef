"""Tensors that are read from another one, in another order or shape."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray
from samebit.workers.loading.tensors import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class View(Tensor):
    source: Tensor

    @classmethod
    def of(cls, source: Tensor, **changes: Any) -> Tensor:
        same = {field.name: getattr(source, field.name) for field in fields(Tensor)}
        return cls(source=source, **same | changes)

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        return self.source.read(start, stop, dtype)


@dataclass(frozen=True, eq=False, kw_only=True)
class _PickedRows(View):
    rows: HostArray

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        rows = self.rows[start:stop]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return np.concatenate([self.source.read(int(r[0]), int(r[-1]) + 1, dtype) for r in runs])


@dataclass(frozen=True, eq=False, kw_only=True)
class _PickedColumns(View):
    columns: HostArray

    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        return self.source.read(start, stop, dtype).take(self.columns, axis=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Unsqueezed(View):
    def read(self, start: int, stop: int, dtype: FloatType) -> HostArray:
        if len(self.source.shape) == 1:
            return self.source.read(0, self.source.shape[0], dtype)[None]
        return self.source.read(start, stop, dtype)[..., None, :]


def picked_rows(source: Tensor, rows: HostArray) -> Tensor:
    """`source[rows]`"""
    return _PickedRows.of(source, shape=(len(rows), *source.shape[1:]), rows=rows)


def reordered_columns(source: Tensor, columns: HostArray) -> Tensor:
    """`source[:, columns]`. Blocks stay as they are, and the matmul reorders its input."""
    if source.format:
        return View.of(source, column_order=np.argsort(columns).astype(np.int32))
    return _PickedColumns.of(source, columns=columns)


def unsqueezed(source: Tensor) -> Tensor:
    """With a dimension of 1 before the last, which converters drop."""
    if source.format:  # and so refused under its own shape
        return source
    return _Unsqueezed.of(source, shape=(*source.shape[:-1], 1, source.shape[-1]))
