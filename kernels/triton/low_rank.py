"""Adapters' updates, as two grouped matmuls in which each row chooses its slot.

Every slot is padded with zeros to the largest rank, which changes no sum.
"""

from dataclasses import dataclass

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.triton.grouped import Group, GroupedOps
from samebit.kernels.triton.ops import TORCH_TYPES, AnyRows, Tensor, ceil_div


@dataclass(frozen=True)
class LowRank:
    a: Group
    b: Group
    scales: Tensor  # float32 [slots]
    filled: Tensor  # int32 [slots]

    @property
    def rank(self) -> int:
        return len(self.a.matrices[0].weights)


class LowRankOps(GroupedOps):
    def low_rank(
        self, num_slots: int, max_rank: int, out_features: int, in_features: int
    ) -> LowRank:
        rank = 16 * ceil_div(max_rank, 16)
        a, b = (
            self.matrix_group([self.matrix(*shape) for _ in range(num_slots)])
            for shape in ((rank, in_features), (out_features, rank))
        )
        return LowRank(a, b, self.zeros((num_slots,), "float32"), self.zeros((num_slots,), "int32"))

    def write_low_rank(
        self, low_rank: LowRank, slot: int, a: HostArray, b: HostArray, scale: float
    ) -> None:
        if len(a):
            spare = (0, low_rank.rank - len(a))
            self.write_matrix(low_rank.a.matrices[slot], 0, np.pad(a, [spare, (0, 0)]))
            self.write_matrix(low_rank.b.matrices[slot], 0, np.pad(b, [(0, 0), spare]))
            self.upload(low_rank.scales[slot : slot + 1], np.array([scale], np.float32))
        self.upload(low_rank.filled[slot : slot + 1], np.array([len(a) > 0], np.int32))

    def add_low_rank(
        self, out: Tensor, x: Tensor, low_rank: LowRank, slots: Tensor, rows: AnyRows = None
    ) -> None:
        extent, rank, dtype = self._extent(rows, out), low_rank.rank, TORCH_TYPES[self.dtype]
        if out.shape[1] == 0:
            return
        ids, filled = slots[:, None], low_rank.filled
        for choices in self._sorted(ids, extent, len(filled), rank * dtype.itemsize, filled):
            slab = slice(choices.first_row, None)
            inner = self._borrow((choices.height, rank), dtype, self.device.scratch_bytes // 2)
            self._dense_products(inner, x[slab], low_rank.a, choices)
            self._dense_products(out[slab], inner, low_rank.b, choices, scales=low_rank.scales)
