"""Adapters' updates to a matmul's result."""

from dataclasses import dataclass

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.kernels.interface import Rows
from samebit.kernels.reference.arrays import Array, rounded, row_numbers, store, widen


@dataclass(frozen=True)
class _Update:
    a: HostArray  # [rank, in_features]
    b: HostArray  # [out_features, rank]
    scale: np.float32


ReferenceLowRank = dict[int, _Update]  # by slot; the empty ones are absent


class LowRankOps:
    dtype: FloatType

    def low_rank(
        self, num_slots: int, max_rank: int, out_features: int, in_features: int
    ) -> ReferenceLowRank:
        return {}

    def write_low_rank(
        self, low_rank: ReferenceLowRank, slot: int, a: HostArray, b: HostArray, scale: float
    ) -> None:
        low_rank.pop(slot, None)
        if len(a):
            low_rank[slot] = _Update(widen(a), widen(b), np.float32(scale))

    def add_low_rank(
        self,
        out: Array,
        x: Array,
        low_rank: ReferenceLowRank,
        slots: Array,
        rows: Rows | None = None,
    ) -> None:
        for row in row_numbers(out, rows):
            if update := low_rank.get(int(slots[row])):
                inner = convert(rounded(np.vecdot(update.a, widen(x[row]))), self.dtype)
                sums = rounded(np.vecdot(update.b, widen(inner)))
                store(out[row], rounded(sums * update.scale), accumulate=True)
