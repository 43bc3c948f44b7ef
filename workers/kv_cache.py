"""The caches that a model's graph declares: a pool of KV blocks for each window, and states."""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from samebit.kernels.interface import Attention, Backend, Buffer, KVCache
from samebit.workers.graph.values import Cache, Recurrence, StoreKV, Value
from samebit.workers.protocol import KVPool
from samebit.workers.step_inputs import StepLimits

_FEWEST_STATES, _MOST_STATES = 8, 1024  # unless max_num_seqs calls for fewer, or for more


def pool_windows(nodes: list[Value], limits: StepLimits, has_draft: bool) -> list[int | None]:
    """Returns the pools' windows, widest first. A draft may start late, so it needs no window."""
    windows = {limits.pool_window(n.heads.window) for n in nodes if isinstance(n, StoreKV)}
    if has_draft or (not windows and any(isinstance(n, Recurrence) for n in nodes)):
        windows.add(None)  # snapshots of states are found by the hashes of blocks
    return sorted(windows, key=lambda window: -(window or limits.max_model_len))


class _StateLayout:
    """A state is one row, with a range of columns for each recurrence."""

    def __init__(self, nodes: list[Value]) -> None:
        self._nodes = [node for node in nodes if isinstance(node, Recurrence)]
        padded = (-(-node.state_size // 16) * 16 for node in self._nodes)  # to cache lines
        *self._starts, self._size = accumulate(padded, initial=0)
        self.num_bytes = 4 * self._size

    def __bool__(self) -> bool:
        return bool(self._nodes)

    def allocate(self, backend: Backend, count: int) -> dict[Cache, Buffer]:
        memory = backend.zeros((count, self._size), "float32")
        return {
            node.cache: memory[:, start : start + node.state_size]
            for node, start in zip(self._nodes, self._starts, strict=True)
        }


class KVLayout:
    """Sizes and allocates the caches, all from the number of blocks in the widest window's pool."""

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
        self._states, self._draft_states = _StateLayout(nodes), _StateLayout(draft_nodes)

    def pools(self, num_blocks: int) -> tuple[KVPool, ...]:
        return tuple(KVPool(window, self._size(window, num_blocks)) for window in self._windows)

    def num_states(self, num_blocks: int) -> int:
        """Returns how many recurrent states to keep.

        As many bytes as the blocks take, and two for each longest sequence that those hold.
        """
        if not self._states:
            return 0
        limits = self._limits
        count = max(
            self._block_bytes(num_blocks) // max(self._states.num_bytes, 1),
            2 * num_blocks // limits.blocks_per_sequence,
            min(_FEWEST_STATES, 4 * limits.max_sequences),
        )
        return min(count, max(_MOST_STATES, 4 * limits.max_sequences))

    def num_bytes(self, num_blocks: int) -> int:
        state_bytes = sum(layout.num_bytes * n for layout, n in self._state_counts(num_blocks))
        return self._block_bytes(num_blocks) + state_bytes

    def _state_counts(self, num_blocks: int) -> list[tuple[_StateLayout, int]]:
        """Returns each layout with its number of states. A draft has two for each usable slot."""
        count, slots = self.num_states(num_blocks), self._limits.max_sequences
        both = (self._states, count), (self._draft_states, 2 * min(slots, count or slots))
        return [pair for pair in both if pair[0]]

    def _block_bytes(self, num_blocks: int) -> int:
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
        for layout, count in self._state_counts(num_blocks):
            allocated |= layout.allocate(self._backend, count)
        return allocated

    def _size(self, window: int | None, num_blocks: int) -> int:
        """Returns a pool's size. A narrow one holds each request's window, and two steps' rows."""
        if window is None or window == self._windows[0]:
            return num_blocks
        limits = self._limits
        per_request = -(-window // limits.block_size) + 2
        in_flight = 2 * -(-limits.max_rows // limits.block_size)
        return min(num_blocks, limits.max_sequences * per_request + in_flight)
