"""Runs a tower on the tiles that the core names, keeps their rows, and puts those into steps."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from samebit.kernels.dtypes import NUMPY_TYPES, HostArray
from samebit.kernels.interface import Backend, Buffer
from samebit.workers.graph.buffers import assign_places, storage_divisors
from samebit.workers.graph.scope import IS_IMAGE, Scope
from samebit.workers.graph.sharding import Shard
from samebit.workers.graph.values import CausalAttention, GivenIds, Value, nodes_of, rewrite
from samebit.workers.loading.dummy_weights import dummy_tensors
from samebit.workers.loading.tensors import Tensor
from samebit.workers.loading.weights import Weights
from samebit.workers.models.model import Model
from samebit.workers.mrope import MRope
from samebit.workers.program import Call, TowerPass
from samebit.workers.protocol import Step, Tile, TowerInfo, TowerWork
from samebit.workers.step_inputs import StepLimits
from samebit.workers.stored_tower import StoredTower

_CACHED_TOKENS = 8192  # or one tile, if that has more
_AHEAD = GivenIds("ahead")


class ImageRunner:
    """It reads the tower's weights when it is first given a tile."""

    def __init__(
        self,
        stored: StoredTower,
        backend: Backend,
        shard: Shard,
        num_threads: int,
        limits: StepLimits,
    ) -> None:
        self.stored = stored
        self._backend, self._shard, self._num_threads = backend, shard, num_threads
        self._max_tokens = min(stored.tower.max_tokens(stored.resizing), limits.max_model_len)
        self._max_rows = limits.max_rows
        self._weights: Weights | None = None
        self._digest = ""
        self._rows: dict[bytes, Mapping[str, Buffer]] = {}  # by the tile's digest, then by name
        self._calls: list[Call] = []  # of the tile under way
        self._tiles: dict[int, list[Tile]] = {}  # by slot, for those that have any
        self._had_images = False  # whether a sequence of the last step had
        axes = stored.tower.pair_axes
        self._mrope = MRope(backend, axes, stored.tower.token_side) if axes else None

    @property
    def info(self) -> TowerInfo:
        return TowerInfo(
            arithmetic=self._backend.name,
            max_tile_tokens=self._max_tokens,
            max_step_tokens=self._max_rows,
            cached_tokens=max(_CACHED_TOKENS, self._max_tokens),
        )

    def text_graph(self, model: Model) -> Value:
        """Returns the model's final states, from a graph that takes what `run` gives it."""
        graph = model.states(Scope(image_widths=self.stored.widths))
        if layers := self.stored.tower.sees_ahead_in:
            graph = _seeing_ahead(graph, sliding_only=layers == "sliding")
        return self._mrope.with_given_angles(graph) if self._mrope else graph

    def bytes_to_come(self) -> int:
        """Estimates the memory that images have yet to take: weights, buffers and cached rows."""
        stored, nodes = self.stored, nodes_of(self.stored.graph)
        divisors = storage_divisors(nodes, assign_places(nodes))
        per_patch = sum(storage.width / divisor for storage, divisor in divisors.items())
        floats = per_patch * self._max_tokens * stored.tower.block_side**2
        floats += self.info.cached_tokens * sum(stored.widths.values())
        unread = 0 if self._weights else sum(math.prod(w.shape) for w in stored.declared.values())
        itemsize = NUMPY_TYPES[self._backend.dtype].itemsize
        return int(4 * floats) + unread * itemsize // self._shard.size

    def read_blank_tile(self) -> None:
        """Loads the tower and runs each of its ops, as a GPU must before it starts."""
        side = self.stored.tower.fixed_side or self.stored.tower.token_side
        for call in self._bind(np.zeros((side, side, 3), np.uint8))[0]:
            call()

    def update(self, tensors: Mapping[str, Tensor]) -> None:
        self.stored.updated |= tensors
        if tensors and self._weights:
            self._write(self._weights, tensors)

    def run(self, step: Step, given: Mapping[str, Buffer]) -> None:
        """Does the step's work on tiles, and fills the inputs that the forward pass is `given`."""
        for admit in step.admits:
            self._tiles.pop(admit.slot, None)
            if admit.tiles:
                self._tiles[admit.slot] = admit.tiles
        for digest in step.dropped_tiles:
            del self._rows[digest]
        for work in step.tower_work:
            self._work(work)
        has_images = not self._tiles.keys().isdisjoint(step.slots)
        if step.slots and (has_images or self._had_images):
            self._had_images = has_images
            self._place_rows(step, given)
            if self._mrope:
                self._mrope.fill(step, self._tiles, given)

    def _work(self, work: TowerWork) -> None:
        tile = work.tile
        if not work.start:
            pixels = np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3)
            self._calls, self._rows[tile.digest] = self._bind(pixels)
            if work.tower_digest != self._digest:
                raise OSError("the tower's files have changed since the engine first read them")
        first, last = (len(self._calls) * n // tile.num_patches for n in (work.start, work.stop))
        for call in self._calls[first:last]:
            call()
        if work.stop == tile.num_patches:
            self._calls = []  # which frees their buffers

    def _place_rows(self, step: Step, given: Mapping[str, Buffer]) -> None:
        (is_image, ahead), first_row = np.zeros((2, *given[IS_IMAGE.name].shape), np.int32), 0
        for slot, start, count in zip(step.slots, step.starts, step.counts, strict=True):
            for tile in self._tiles.get(slot, ()):
                for position, own, length in tile.runs_within(start, start + count):
                    here = slice(row := first_row + position - start, row + length)
                    is_image[here], ahead[here] = 1, np.arange(length)[::-1]
                    for name, rows in self._rows[tile.digest].items():
                        if name in given:  # DeepStack may have more than the model has layers
                            self._backend.copy_rows(given[name][here], rows[own : own + length])
            first_row += count
        self._backend.upload(given[IS_IMAGE.name], is_image)
        if _AHEAD.name in given:  # then no chunk ends inside a run
            self._backend.upload(given[_AHEAD.name], ahead)

    def _bind(self, pixels: HostArray) -> tuple[list[Call], Mapping[str, Buffer]]:
        return self._program(self.stored.tower.inputs(pixels))

    @cached_property
    def _program(self) -> Callable[..., tuple[list[Call], Mapping[str, Buffer]]]:
        tensors = self.stored.tensors()
        weights = Weights(
            self._backend,
            self._shard,
            tensors,
            load_format=None,
            vector_dtype="float32",
            keeps_float32=False,
            num_threads=self._num_threads,
        )
        program = TowerPass(self.stored.graph, weights)
        if self.stored.is_dummy:
            tensors = dummy_tensors(weights.parameters, self._backend.dtype) | tensors
        self._write(weights, tensors)
        self._weights = weights
        return program.bind

    def _write(self, weights: Weights, tensors: Mapping[str, Tensor]) -> None:
        weights.write(weights.check(tensors, complete=False), hashing=None)
        self._digest = self.stored.digest(self._backend.dtype)


def _seeing_ahead(output: Value, sliding_only: bool) -> Value:
    def changed(node: Value, _: Counter[Value]) -> Value:
        if isinstance(node, CausalAttention) and (node.heads.window or not sliding_only):
            return replace(node, ids=_AHEAD)
        return node

    return rewrite(output, changed)
