"""Which image tiles' rows the workers hold, and what their tower does in each step.

The tower has a budget of patches for a step, as the text model has one of tokens. A larger tile
takes several steps, so that streams go on meanwhile.
"""

from collections import OrderedDict

from msgspec.structs import replace

from samebit.engine_core.sequence import Sequence
from samebit.workers.protocol import Tile, TowerWork


class TileCache:
    def __init__(self, num_tokens: int, patches_per_step: int) -> None:
        self._room = num_tokens
        self._patches_per_step = self._budget = patches_per_step
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self._unfinished: bytes | None = None  # the tile under way, which has its room already
        self._num_done = 0  # of its patches
        self._held: dict[int, set[bytes]] = {}  # by sequence: what its latest chunk reads or awaits
        self._dropped: list[bytes] = []
        self.work: list[TowerWork] = []
        self.num_computed = 0

    def end_step(self) -> tuple[list[bytes], list[TowerWork]]:
        """Returns the tiles that the workers drop first, and what the tower then does."""
        orders = self._dropped, self.work
        self._dropped, self.work, self._budget = [], [], self._patches_per_step
        return orders

    def reach(self, sequence: Sequence, start: int, stop: int) -> int:
        """Works on the tiles between these positions, and returns how far their rows are there."""
        held = self._held[sequence.id] = set()
        for tile in sequence.tiles:
            if tile.start < stop and start < tile.stop:
                held.add(tile.digest)
                if not self._compute(tile, sequence.request.tower_digest):
                    return max(start, tile.start)
        return stop

    def would_wait(self, sequence: Sequence, start: int) -> bool:
        """Returns whether it needs the tower from that position on, and the tower is busy."""
        ahead = (tile for tile in sequence.tiles if start < tile.stop)
        return not self._budget and not all(map(self._is_ready, ahead))

    def release(self, sequence_id: int) -> None:
        self._held.pop(sequence_id, None)

    def forget_idle(self) -> None:
        for digest in self._idle():
            self._drop(digest)

    def _is_ready(self, tile: Tile) -> bool:
        return tile.digest in self._sizes and tile.digest != self._unfinished

    def _compute(self, tile: Tile, tower_digest: str) -> bool:
        """Gives a tile what is left of the budget, if it needs it. Returns whether it is ready."""
        if self._is_ready(tile):
            self._sizes.move_to_end(tile.digest)
            return True
        if not self._budget or not (tile.digest == self._unfinished or self._begin(tile)):
            return False
        start = self._num_done
        self._num_done = min(start + self._budget, tile.num_patches)
        self._budget -= self._num_done - start
        sent = replace(tile, pixels=b"") if start else tile
        self.work.append(TowerWork(sent, tower_digest, start, self._num_done))
        if self._num_done == tile.num_patches:
            self._unfinished = None
            self.num_computed += 1
        return self._unfinished is None

    def _begin(self, tile: Tile) -> bool:
        idle = self._idle()
        if self._unfinished is not None:
            if self._unfinished not in idle:
                return False
            idle.remove(self._unfinished)
            self._drop(self._unfinished)
        if self._room + sum(self._sizes[digest] for digest in idle) < tile.num_tokens:
            return False
        while self._room < tile.num_tokens:
            self._drop(idle.pop(0))
        self._sizes[tile.digest] = tile.num_tokens
        self._room -= tile.num_tokens
        self._unfinished, self._num_done = tile.digest, 0
        return True

    def _idle(self) -> list[bytes]:
        held = set[bytes]().union(*self._held.values())
        return [digest for digest in self._sizes if digest not in held]

    def _drop(self, digest: bytes) -> None:
        self._room += self._sizes.pop(digest)
        self._dropped.append(digest)
        if digest == self._unfinished:
            self._unfinished = None
