"""Adapters' updates, as two grouped matmuls in which each row chooses its slot.

Every slot is padded with zeros to the largest rank, which changes no sum.
"""

from dataclasses import dataclass

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.triton.choices import sort_choices
from samebit.kernels.triton.grouped import Group, matrix_group, multiply_chosen
from samebit.kernels.triton.launcher import TORCH_TYPES, AnyRows, Launcher, Tensor, ceil_div
from samebit.kernels.triton.matmul import matrix, write_matrix


@dataclass(frozen=True)
class LowRank:
    a: Group
    b: Group
    scales: Tensor  # float32 [slots]
    filled: Tensor  # int32 [slots]

    @property
    def rank(self) -> int:
        return len(self.a.matrices[0].weights)


def low_rank(
    launcher: Launcher, num_slots: int, max_rank: int, out_features: int, in_features: int
) -> LowRank:
    rank = 16 * ceil_div(max_rank, 16)
    a, b = (
        matrix_group(launcher, [matrix(launcher, *shape) for _ in range(num_slots)])
        for shape in ((rank, in_features), (out_features, rank))
    )
    return LowRank(
        a, b, launcher.zeros((num_slots,), "float32"), launcher.zeros((num_slots,), "int32")
    )


def write_low_rank(
    launcher: Launcher, low_rank: LowRank, slot: int, a: HostArray, b: HostArray, scale: float
) -> None:
    if len(a):
        spare = (0, low_rank.rank - len(a))
        write_matrix(launcher, low_rank.a.matrices[slot], 0, np.pad(a, [spare, (0, 0)]))
        write_matrix(launcher, low_rank.b.matrices[slot], 0, np.pad(b, [(0, 0), spare]))
        launcher.upload(low_rank.scales[slot : slot + 1], np.array([scale], np.float32))
    launcher.upload(low_rank.filled[slot : slot + 1], np.array([len(a) > 0], np.int32))


def add_low_rank(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    low_rank: LowRank,
    slots: Tensor,
    rows: AnyRows = None,
) -> None:
    extent, rank, dtype = launcher.extent(rows, out), low_rank.rank, TORCH_TYPES[launcher.dtype]
    if out.shape[1] == 0:
        return
    ids, filled = slots[:, None], low_rank.filled
    for choices in sort_choices(launcher, ids, extent, len(filled), rank * dtype.itemsize, filled):
        slab = slice(choices.slab.start, None)
        inner = launcher.borrow(
            (len(choices.slab), rank), dtype, launcher.device.scratch_bytes // 2
        )
        multiply_chosen(launcher, inner, x[slab], low_rank.a, choices)
        multiply_chosen(launcher, out[slab], inner, low_rank.b, choices, scales=low_rank.scales)
