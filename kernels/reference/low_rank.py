"""Adapters' updates to a matmul's result."""

from dataclasses import dataclass

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray
from samebit.kernels.interface import Rows
from samebit.kernels.reference.arrays import Array, leading
from samebit.kernels.reference.float32 import add, mul, narrowed
from samebit.kernels.reference.products import dense_product
from samebit.kernels.reference.tensor_cores import TensorCores


@dataclass(frozen=True)
class _Update:
    a: HostArray  # [rank, in_features]
    b: HostArray  # [out_features, rank]
    scale: np.float32


ReferenceLowRank = dict[int, _Update]  # by slot; the empty ones are absent


class LowRankOps:
    dtype: FloatType
    cores: TensorCores | None

    def low_rank(
        self, num_slots: int, max_rank: int, out_features: int, in_features: int
    ) -> ReferenceLowRank:
        return {}

    def write_low_rank(
        self, low_rank: ReferenceLowRank, slot: int, a: HostArray, b: HostArray, scale: float
    ) -> None:
        low_rank.pop(slot, None)
        if len(a):
            low_rank[slot] = _Update(a.copy(), b.copy(), np.float32(scale))

    def add_low_rank(
        self,
        out: Array,
        x: Array,
        low_rank: ReferenceLowRank,
        slots: Array,
        rows: Rows | None = None,
    ) -> None:
        for slot, update in low_rank.items():
            chosen = np.flatnonzero(slots[: len(leading(out, rows))] == slot)
            inner = narrowed(dense_product(x[chosen], update.a, self.cores), self.dtype)
            sums = dense_product(inner, update.b, self.cores)
            out[chosen] = add(out[chosen], mul(sums, update.scale))
