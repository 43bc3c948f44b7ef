"""The Triton backend: its table of ops, and the check that it makes at start-up."""

import gc
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.kernels.interface import Communicator
from samebit.kernels.triton import attention as attention_ops
from samebit.kernels.triton import (
    experts,
    gather,
    grouped,
    kv_cache,
    logit_edits,
    matmul,
    matrices,
    norms,
    pooling,
    recurrent,
    rowwise,
    sampling,
)
from samebit.kernels.triton import logprobs as logprobs_ops
from samebit.kernels.triton import low_rank as low_rank_ops
from samebit.kernels.triton.device import Device
from samebit.kernels.triton.gpu import Gpu
from samebit.kernels.triton.interpreter import Interpreter
from samebit.kernels.triton.launcher import AttentionShape, Launcher, Tensor, ceil_div
from samebit.kernels.triton.softmax import SEGMENT
from samebit.kernels.triton.tiles import Tile, grouped_tiles

# Part of the backend's name, and so of the fingerprint. Raise it with any change to a GPU's bits.
REVISION = 2


class TritonBackend(Launcher):
    """Each op is a function of its own module, whose first argument is the launcher."""

    cpu_isa: str | None = None
    pipeline_depth = 2

    matrix = matrices.matrix
    write_matrix = matrices.write_matrix
    embed = matrices.embed
    linear = matrices.linear
    matrix_group = grouped.matrix_group
    grouped_linear = grouped.grouped_linear
    low_rank = low_rank_ops.low_rank
    write_low_rank = low_rank_ops.write_low_rank
    add_low_rank = low_rank_ops.add_low_rank
    lookup = rowwise.lookup
    take_part = rowwise.take_part
    copy_rows = rowwise.copy_rows
    pointwise = rowwise.pointwise
    norm = norms.norm
    kv_block_bytes = kv_cache.kv_block_bytes
    kv_caches = kv_cache.kv_caches
    rotate = kv_cache.rotate
    store_kv = kv_cache.store_kv
    attention = attention_ops.attention
    encoder_attention = attention_ops.encoder_attention
    all_gather = gather.all_gather
    route = experts.route
    clamped_gate = experts.clamped_gate
    combine = experts.combine
    causal_conv = recurrent.causal_conv
    delta_rule = recurrent.delta_rule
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
        """With no `gpu_index` the kernels are interpreted, unless a check brings a `device`."""
        device = device or (Interpreter() if gpu_index is None else Gpu(gpu_index))
        super().__init__(dtype, device, use_graphs, communicator)
        self.name = f"{device.name} revision {REVISION}"

    @property
    def tiles(self) -> tuple[Tile, ...]:
        return matmul.dense_tiles(self)

    def close(self) -> None:
        gc.collect()  # a program's closures form a cycle, which holds its weights and pool
        self.device.close()

    def self_check(self) -> None:
        """Compare the tiles that a batch can choose between, where the hardware has a say."""
        self._require_equal("matmul", self._products())

    def warm_up(self, program: Callable[[], None]) -> None:
        """Compile, load and, if it is recorded, capture `program` for steps of every size.

        Its batches are left empty, and nothing else changes. Attention is then checked on each of
        the program's own head shapes, as `self_check` checks the matmul. So is a grouped matmul.
        """
        self.launch_every_bucket(program)
        if self.has_grouped_floats:
            self._require_equal("matmul", self._products(grouped=True))
        # The window is no part of a binary. This one is short, and crosses into a new segment.
        for shape in {(replace(s[0], window=96), *s[1:]) for s in self.attention_shapes}:
            self._require_equal("attention", self._attentions(shape))

    def _require_equal(self, op: str, results: dict[str, HostArray]) -> None:
        (first_name, first), *others = results.items()
        for name, result in others:
            if result.tobytes() != first.tobytes():
                raise RuntimeError(
                    f"on {self.name}, {op} gives a row other bits {name} than {first_name}, so "
                    "results would depend on the batch; run scripts/gpu_check.py for details"
                )

    def _products(self, grouped: bool = False) -> dict[str, HostArray]:
        depth = 2 * max(tile.depth for tile in self.tiles) + 16
        matrix = self.matrix(32, depth)
        self.write_matrix(matrix, 0, _noise((32, depth), self.dtype, seed=0))
        x, results = self._random((48, depth), self.dtype, seed=1), {}
        for tile in self.tiles[-1:] if grouped else self.tiles:
            out = self.zeros((48, 32), "float32")
            self.linear(out, x, matrix, tile=tile)
            results[f"in a tile of {tile.rows} by {tile.columns}"] = self.download(out)()
        for tile in grouped_tiles(self.tiles) if grouped else ():
            out, ids = self.zeros((48, 32), "float32"), self.zeros((48, 1), "float32")
            self.grouped_linear(out, x, self.matrix_group([matrix]), ids, tile=tile)
            results[f"in a grouped tile of {tile.rows} by {tile.columns}"] = self.download(out)()
        return results

    def _attentions(self, shape: AttentionShape) -> dict[str, HostArray]:
        """In float32, as rounding to 16 bits would nearly always hide a wrong last bit."""
        heads, block_size, out_dtype, has_sinks = shape
        # Prefill walks a tile at each end that some of these rows cannot see.
        count, start = 4, SEGMENT.value + 61
        (cache,) = self.kv_caches(1, ceil_div(start + count, block_size), block_size, heads)
        self.upload(cache, _noise(tuple(cache.shape), self.dtype, seed=2))
        table = self.table(np.arange(len(cache))[None])
        q = self._random((count, heads.query_width), "float32", seed=3)
        sinks = self._random((heads.num_heads,), "float32", seed=4) if has_sinks else None
        out = self.empty((count, heads.num_heads * heads.head_dim), out_dtype)
        batch = self.batch(count, count)
        ways = {
            "in prefill": ([(0, start, count)], 1),
            "in decode": ([(0, start + row, 1) for row in range(count)], 2),
        }
        results = {}
        for name, (chunks, num_pieces) in ways.items():
            batch.set(*np.array(chunks, np.int32).T)
            wide = self.zeros(out.shape, "float32")
            args = (out, q, cache, table, batch, heads)
            self.attention(*args, sinks=sinks, num_pieces=num_pieces, unrounded=wide)
            results[name] = self.download(wide)()
        return results

    def _random(self, shape: tuple[int, ...], dtype: FloatType, seed: int) -> Tensor:
        x = self.zeros(shape, dtype)
        self.upload(x, _noise(shape, dtype, seed))
        return x


def _noise(shape: tuple[int, ...], dtype: FloatType, seed: int) -> HostArray:
    return convert(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)
