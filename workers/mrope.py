"""M-RoPE, in which a token has three positions for the rotary: a time, a row and a column.

They are equal for text. An image's tokens count rows and columns from the place where it starts,
and the text behind it goes on after its longer side. So a sequence with images brings its own
angles, and all other rows copy theirs from the table.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Backend, Buffer
from samebit.kernels.rotary import RotaryTable
from samebit.workers.graph import values as v
from samebit.workers.graph.scope import by_position, concat
from samebit.workers.graph.values import Value
from samebit.workers.protocol import Step, Tile

_ANGLES, _HAS_ANGLES = "angles", v.GivenIds("has_angles")


class MRope:
    def __init__(self, backend: Backend, pair_axes: Sequence[int], token_side: int) -> None:
        self._backend, self._pair_axes, self._token_side = backend, list(pair_axes), token_side
        self._table: RotaryTable | None = None

    def with_given_angles(self, output: Value) -> Value:
        """Returns the text model's graph, changed to take the angles that `fill` gives it."""

        @cache
        def angles(table: RotaryTable) -> Value:
            assert self._table is None, "all layers have one rotary"
            self._table = table
            both = concat([by_position(table), v.Input(name=_ANGLES, width=table.width)])
            return v.TakePart(width=table.width, x=both, ids=_HAS_ANGLES, ids_per_part=1)

        def changed(node: Value, _: Counter[Value]) -> Value:
            if isinstance(node, v.Rotate):
                return replace(node, angles=angles(node.rope.table))
            return node

        return v.rewrite(output, changed)

    def fill(
        self, step: Step, tiles: Mapping[int, Sequence[Tile]], given: Mapping[str, Buffer]
    ) -> None:
        """Gives angles to the step's rows of the slots that have `tiles`, and to no others."""
        if self._table is None:  # no layer attends
            return
        has_angles = np.zeros(given[_HAS_ANGLES.name].shape, np.int32)
        own = np.repeat([slot in tiles for slot in step.slots], step.counts)
        has_angles[: len(own)] = own
        self._backend.upload(given[_HAS_ANGLES.name], has_angles)
        chunks = zip(step.slots, step.starts, step.counts, strict=True)
        if places := [self._places(tiles[s], a, a + n) for s, a, n in chunks if s in tiles]:
            angles = np.zeros((len(own), self._table.width), np.float32)
            angles[own] = self._table.at(np.concatenate(places)[:, self._pair_axes])
            self._backend.upload(given[_ANGLES][: len(own)], angles)

    def _places(self, tiles: Sequence[Tile], start: int, stop: int) -> HostArray:
        """Returns [stop - start, 3]: the time, row and column of the tokens at those positions."""
        places, saved = np.arange(start, stop)[:, None].repeat(3, axis=1), 0
        for tile in tiles:
            height, width = tile.height // self._token_side, tile.width // self._token_side
            for position, first, length in tile.runs_within(start, stop):
                rows, columns = np.divmod(np.arange(first, first + length), width)
                within = np.column_stack([np.zeros_like(rows), rows, columns])
                places[position - start :][:length] = tile.start - saved + within
            fewer = height * width - max(height, width)
            places[max(tile.stop - start, 0) :] -= fewer
            saved += fewer
        return places
