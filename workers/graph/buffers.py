"""The pass that gives each value its place in memory. A buffer is reused once nothing reads it."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from samebit.workers.graph import values as v
from samebit.workers.graph.values import Value


@dataclass(eq=False)
class Storage:
    """One buffer, [rows, width]."""

    width: int
    rounded: bool


class Place(NamedTuple):
    storage: Storage
    start: int  # column


def updated_input(node: Value) -> Value | None:
    """Returns the input that the op changes in place. It is copied first if it lies elsewhere."""
    match node:
        case v.Linear() | v.Norm() | v.Embed() | v.Combine():
            return node.plus
        case v.StoreKV():
            return node.qkv
        case v.AddLowRank() | v.AddLowRankEmbedding():
            return node.base
        case v.UnitLength():
            return node.x
    return None


def joined_inputs(node: Value) -> list[tuple[Value, int]]:
    """Returns the inputs that are written into ranges of the node, with their first columns."""
    match node:
        case v.Gather():
            return [(node.x, node.start)]
        case v.Concat():
            starts = accumulate((x.width for x in node.parts), initial=0)
            return list(zip(node.parts, starts, strict=False))
    return []


def assign_places(nodes: list[Value]) -> dict[Value, Place]:
    return _Planner(nodes).places


def row_divisors(nodes: list[Value]) -> dict[Value, int]:
    """Returns how many rows of the graph's input make one of each node."""
    divisors: dict[Value, int] = {}
    for node in nodes:
        own = node.count if isinstance(node, v.MergeRows) else 1
        divisors[node] = own * max((divisors[x] for x in node.inputs), default=1)
    return divisors


def storage_divisors(nodes: list[Value], places: dict[Value, Place]) -> dict[Storage, int]:
    """Returns the least divisor of the nodes that share each buffer."""
    by_node = row_divisors(nodes)
    return {places[n].storage: by_node[n] for n in sorted(nodes, key=lambda n: -by_node[n])}


class _Planner:
    def __init__(self, nodes: list[Value]) -> None:
        self.places: dict[Value, Place] = {}
        self._uses = v.count_uses(nodes)
        self._joins = {
            x: (node, start)
            for node in nodes
            for x, start in joined_inputs(node)
            if self._uses[x] == 1
        }
        self._reads_left: Counter[Storage] = Counter()
        self._free: dict[tuple[int, bool], list[Storage]] = defaultdict(list)
        for node in nodes:
            self._add(node)

    def _add(self, node: Value) -> None:
        # These read a row before they write it, so they may write over their input.
        turns_by_table = isinstance(node, v.Rotate) and node.angles is None
        may_overwrite = turns_by_table or isinstance(node, v.Norm | v.Pointwise)
        may_overwrite = may_overwrite and updated_input(node) is None and node not in self._joins
        if may_overwrite:
            self._release_inputs(node)
        if node not in self.places:
            self._hold(node, self._existing_place(node) or self._new_place(node))
        if not may_overwrite:
            self._release_inputs(node)

    def _existing_place(self, node: Value) -> Place | None:
        if isinstance(node, v.Input):
            storage = Storage(node.width, node.rounded)
            self._reads_left[storage] += 1  # it is the caller's, so it is never changed or reused
            return Place(storage, 0)
        if isinstance(node, v.Columns):
            storage, start = self.places[node.x]
            return Place(storage, start + node.start)
        if isinstance(node, v.Gather):
            storage, start = self.places[node.x]
            fits = (storage.width, start) == (node.width, node.start)
            return Place(storage, 0) if fits and self._reads_left[storage] == 1 else None
        if (x := updated_input(node)) and self._reads_left[self.places[x].storage] == 1:
            return self.places[x]
        if node in self._joins:
            joined, start = self._joins[node]
            if joined not in self.places:
                self._hold(joined, self._new_place(joined))
            return Place(self.places[joined].storage, start)
        return None

    def _new_place(self, node: Value) -> Place:
        key = (node.qkv if isinstance(node, v.StoreKV) else node).width, node.rounded
        return Place(self._free[key].pop() if self._free[key] else Storage(*key), 0)

    def _hold(self, node: Value, place: Place) -> None:
        self.places[node] = place
        self._reads_left[place.storage] += self._uses[node] or 1  # the caller reads the output

    def _release_inputs(self, node: Value) -> None:
        for x in node.inputs:
            storage = self.places[x].storage
            self._reads_left[storage] -= 1
            if not self._reads_left[storage]:
                self._free[storage.width, storage.rounded].append(storage)
