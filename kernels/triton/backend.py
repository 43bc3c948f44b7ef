"""The Triton backend: its table of ops, and the check that it makes at start-up."""

import gc
from collections.abc import Callable

import triton

from samebit.kernels.dtypes import FloatType
from samebit.kernels.interface import Communicator, arithmetic_for
from samebit.kernels.reference.backend import ReferenceBackend
from samebit.kernels.triton import attention as attention_ops
from samebit.kernels.triton import (
    experts,
    gather,
    grouped,
    kv_cache,
    logit_edits,
    matrices,
    merging,
    norms,
    pooling,
    recurrent,
    rowwise,
    sampling,
)
from samebit.kernels.triton import logprobs as logprobs_ops
from samebit.kernels.triton import low_rank as low_rank_ops
from samebit.kernels.triton.device import Device, family_of
from samebit.kernels.triton.gpu import Gpu
from samebit.kernels.triton.interpreter import Interpreter
from samebit.kernels.triton.launcher import Launcher
from samebit.kernels.triton.notes import Notes, noted
from samebit.kernels.triton.start_up import StartUpCheck
from samebit.kernels.triton.tiles import Tile, matmul_tiles


class TritonBackend(Launcher):
    """Each op is a function in one of the other modules, and takes the launcher first."""

    cpu_isa: str | None = None
    pipeline_depth = 2
    write_matrix_alone = None

    matrix = matrices.matrix
    write_matrix = matrices.write_matrix
    quantize = matrices.quantize
    embed = noted(matrices.embed)
    linear = noted(matrices.linear)
    matrix_group = grouped.matrix_group
    grouped_linear = noted(grouped.grouped_linear)
    low_rank = low_rank_ops.low_rank
    write_low_rank = low_rank_ops.write_low_rank
    add_low_rank = noted(low_rank_ops.add_low_rank)
    lookup = noted(rowwise.lookup)
    take_part = noted(rowwise.take_part)
    copy_rows = noted(rowwise.copy_rows)
    pointwise = noted(rowwise.pointwise)
    norm = noted(norms.norm)
    kv_block_bytes = kv_cache.kv_block_bytes
    kv_caches = kv_cache.kv_caches
    rotate = noted(kv_cache.rotate)
    store_kv = noted(kv_cache.store_kv)
    attention = noted(attention_ops.attention)
    encoder_attention = noted(attention_ops.encoder_attention)
    take_columns = noted(gather.take_columns)
    all_gather = gather.all_gather
    route = noted(experts.route)
    clamped_gate = noted(experts.clamped_gate)
    combine = noted(experts.combine)
    merge = merging.merge
    combine_and_norm = noted(merging.combine_and_norm)
    norm_and_route = noted(merging.norm_and_route)
    causal_conv = noted(recurrent.causal_conv)
    delta_rule = noted(recurrent.delta_rule)
    selective_scan = noted(recurrent.selective_scan)
    scatter = logit_edits.scatter
    penalize = logit_edits.penalize
    add_bias = logit_edits.add_bias
    mask = logit_edits.mask
    sample = sampling.sample
    logprobs = logprobs_ops.logprobs
    pool = pooling.pool
    activate_rows = pooling.activate_rows

    def __init__(
        self,
        dtype: FloatType,
        *,
        gpu_index: int | None,
        use_graphs: bool = True,
        communicator: Communicator | None = None,
        device: Device | None = None,
    ) -> None:
        """Runs on `device` if given, or else on that GPU, or with None in the interpreter."""
        device = device or (Interpreter() if gpu_index is None else Gpu(gpu_index))
        super().__init__(dtype, device, use_graphs, communicator)
        self.arithmetic = arithmetic_for(dtype, family_of(device.capability))
        identity = device.identity and (device.identity, triton.__version__, dtype)
        self._check = StartUpCheck(ReferenceBackend(dtype, arithmetic=self.arithmetic), identity)

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return matmul_tiles(self.device.capability, self.dtype)

    def close(self) -> None:
        gc.collect()  # a program's closures form a cycle, which holds its weights and pool
        self.device.close()

    def self_check(self) -> None:
        self._check.check_small_graph(self)

    def warm_up(self, program: Callable[[], None]) -> None:
        """Compiles, loads and, if it is recorded, captures `program` for steps of every size.

        Its batches are left empty, and nothing else changes. Then each op that it called is checked
        against the reference, which raises RuntimeError or may change `name`.
        """
        self.notes = notes = Notes()
        try:
            self.launch_every_bucket(program)
        finally:
            self.notes = None
        self._check.check_noted(self, notes)

    @property
    def inexact_ops(self) -> set[str]:
        """The ops whose results the start-up check found near the reference's, but not equal."""
        return self._check.inexact_ops

    @property
    def name(self) -> str:
        if not self.inexact_ops:
            return self.arithmetic
        family, capability = family_of(self.device.capability), self.device.capability
        return f"{family}-unverified-sm{capability}-triton{triton.__version__}"
