"""The KV caches that a model's graph declares, in one pool of blocks for each window."""

from collections import defaultdict
from dataclasses import replace

from samebit.kernels.interface import Attention, Backend, KVCache
from samebit.workers.graph.values import Cache, StoreKV, Value
from samebit.workers.protocol import KVPool
from samebit.workers.step_inputs import StepLimits


def pool_windows(nodes: list[Value], limits: StepLimits, has_draft: bool) -> list[int | None]:
    """The widest first. A draft model may start late, so all its layers keep every position."""
    windows = {limits.pool_window(n.heads.window) for n in nodes if isinstance(n, StoreKV)}
    windows |= {None} if has_draft else set()
    return sorted(windows, key=lambda window: -(window or limits.max_model_len))


class KVLayout:
    """All sizes follow from one number: the blocks in the pool with the widest window."""

    def __init__(
        self, backend: Backend, limits: StepLimits, nodes: list[Value], draft_nodes: list[Value]
    ) -> None:
        self._backend, self._limits = backend, limits
        self._windows = pool_windows(nodes, limits, has_draft=bool(draft_nodes))
        self._alike: dict[Attention, list[Cache]] = defaultdict(list)  # of one shape and pool
        for own, is_draft in ((nodes, False), (draft_nodes, True)):
            for node in own:
                if isinstance(node, StoreKV):
                    window = None if is_draft else limits.pool_window(node.heads.window)
                    heads = replace(node.heads, scale=1.0, soft_cap=None, window=window)
                    self._alike[heads].append(node.cache)

    def pools(self, num_blocks: int) -> tuple[KVPool, ...]:
        return tuple(KVPool(window, self._size(window, num_blocks)) for window in self._windows)

    def num_bytes(self, num_blocks: int) -> int:
        return sum(
            self._size(heads.window, num_blocks)
            * self._backend.kv_block_bytes(len(caches), self._limits.block_size, heads)
            for heads, caches in self._alike.items()
        )

    def allocate(self, num_blocks: int) -> dict[Cache, KVCache]:
        allocated: dict[Cache, KVCache] = {}
        for heads, caches in self._alike.items():
            size = self._size(heads.window, num_blocks)
            buffers = self._backend.kv_caches(len(caches), size, self._limits.block_size, heads)
            allocated.update(zip(caches, buffers, strict=True))
        return allocated

    def _size(self, window: int | None, num_blocks: int) -> int:
        """A narrower pool needs no more than a window for every request, and two steps' rows."""
        if window is None or window == self._windows[0]:
            return num_blocks
        limits = self._limits
        per_request = -(-window // limits.block_size) + 2
        in_flight = 2 * -(-limits.max_rows // limits.block_size)
        return min(num_blocks, limits.max_sequences * per_request + in_flight)
