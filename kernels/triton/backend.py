"""The Triton backend: the groups of ops on one device, and the check that it makes at start-up."""

import numpy as np

from samebit.kernels.dtypes import FloatType, HostArray, convert
from samebit.kernels.interface import Attention, Communicator
from samebit.kernels.triton.attention import SEGMENT, AttentionOps
from samebit.kernels.triton.device import Device, Interpreter
from samebit.kernels.triton.gpu import Gpu
from samebit.kernels.triton.kv_cache import CacheOps
from samebit.kernels.triton.logit_edits import LogitEditOps
from samebit.kernels.triton.logprobs import LogprobOps
from samebit.kernels.triton.matmul import MatmulOps
from samebit.kernels.triton.ops import Tensor
from samebit.kernels.triton.pooling import PoolingOps
from samebit.kernels.triton.rowwise import RowOps
from samebit.kernels.triton.sampling import SamplingOps
from samebit.kernels.triton.tiles import MIN_SEGMENT_DEPTH, Plan


class TritonBackend(
    RowOps, MatmulOps, CacheOps, AttentionOps, LogitEditOps, SamplingOps, LogprobOps, PoolingOps
):
    cpu_isa: str | None = None
    pipeline_depth = 2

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
        self.name = device.name

    def close(self) -> None:
        self.device.close()

    def self_check(self) -> None:
        """Compare the variants that a batch can choose between, where the hardware has a say."""
        for op, results in (("matmul", self._products()), ("attention", self._attentions())):
            (first_name, first), *others = results.items()
            for name, result in others:
                if result.tobytes() != first.tobytes():
                    raise RuntimeError(
                        f"on {self.name}, {op} gives a row other bits {name} than {first_name}, so "
                        "results would depend on the batch; run scripts/gpu_check.py for details"
                    )

    def _products(self) -> dict[str, HostArray]:
        segmented = self.tiles.max_segments > 1
        depth = 3 * MIN_SEGMENT_DEPTH if segmented else 8 * self.tiles.depth
        matrix = self.matrix(32, depth)
        self.write_matrix(matrix, 0, _noise((32, depth), self.dtype, seed=0))
        x, out = self._random((48, depth), self.dtype, seed=1), self.zeros((48, 32), "float32")
        self.linear(out[:1], x[-1:], matrix)
        results = {"alone": self.download(out[0])()}
        for tile in self.tiles.tiles:
            out = self.zeros((48, 32), "float32")
            self.linear(out, x, matrix, plan=Plan(tile, split=False))
            results[f"in a tile of {tile.rows} by {tile.columns}"] = self.download(out[-1])()
        return results

    def _attentions(self) -> dict[str, HostArray]:
        heads = Attention(num_heads=4, num_kv_heads=1, head_dim=128, scale=128**-0.5, window=96)
        # The rows around this one make prefill walk a tile at each end that this one cannot see.
        position, num_blocks = SEGMENT.value + 63, SEGMENT.value // 16 + 8
        cache = self._random((num_blocks, 1, 2, 16, 128), self.dtype, seed=2)
        table = self._table(np.arange(num_blocks)[None])
        q, batch = self._random((4, 512), "float32", seed=3), self.batch(1, 4)
        results = {}
        for name, before, count in (("in decode", 0, 1), ("in prefill", 2, 4)):
            batch.set(*np.array([[0], [position - before], [count]], np.int32))
            out = self.zeros((4, 512), self.dtype)
            self.attention(out, q[2 - before :], cache, table, batch, heads, split=count == 1)
            results[name] = self.download(out[before])()
        return results

    def _random(self, shape: tuple[int, ...], dtype: FloatType, seed: int) -> Tensor:
        x = self.zeros(shape, dtype)
        self.upload(x, _noise(shape, dtype, seed))
        return x


def _noise(shape: tuple[int, ...], dtype: FloatType, seed: int) -> HostArray:
    return convert(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)
