"""The pass that turns a model's graph into one rank's share of it.

A matrix is split by its outputs alone and the results are gathered, so no sum crosses ranks and
the number of ranks cannot change a bit. Any number works, as a range may be empty.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

from samebit.kernels.interface import Attention
from samebit.workers.graph import values as v
from samebit.workers.graph.scope import concat, is_of_tokens
from samebit.workers.graph.values import Part, Range, Value

_ALIGNMENT = 16  # columns: both backends are quickest from such an edge


@dataclass(frozen=True)
class Split:
    """A width, and each rank's range of it."""

    width: int
    ranges: tuple[Range, ...]
    own: Range
    repeats: int = 1  # a row has this many parts of that width, one for each chosen expert

    @property
    def own_width(self) -> int:
        return (self.own[1] - self.own[0]) * self.repeats

    def narrowed(self, span: int) -> "Split":
        """Returns the split of a value that has one column for each `span` of these."""
        own, *ranges = ((start // span, stop // span) for start, stop in (self.own, *self.ranges))
        return replace(self, width=self.width // span, ranges=tuple(ranges), own=own)


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def columns(self, width: int) -> Split:
        """Splits a width among the ranks, at the aligned edges nearest to an even division."""
        edges = [round(width * r / self.size / _ALIGNMENT) * _ALIGNMENT for r in range(self.size)]
        return self._from_starts(width, edges)

    def vocabulary(self, width: int) -> Split:
        """Splits the ids into ranges of one length, so that a division finds an id's rank."""
        length = -(-width // (_ALIGNMENT * self.size)) * _ALIGNMENT
        return self._from_starts(width, [length * r for r in range(self.size)])

    def heads(self, width: int, num_kv_heads: int) -> Split:
        """Splits by whole key-value heads. Where those are too few, ranks repeat a shard."""
        num_shards = math.gcd(self.size, num_kv_heads)
        length = width // num_shards
        shards = [rank * num_shards // self.size for rank in range(self.size)]
        ranges = tuple((shard * length, (shard + 1) * length) for shard in shards)
        return Split(width, ranges, ranges[self.rank])

    def _from_starts(self, width: int, starts: list[int]) -> Split:
        ranges = tuple(pairwise(min(edge, width) for edge in (*starts, width)))
        return Split(width, ranges, ranges[self.rank])


def shard_graph(output: Value, shard: Shard) -> Value:
    """Returns this rank's part of the graph. Its output has whole rows, the same on all ranks."""
    if shard.size == 1:
        return output
    sharder = _Sharder(shard)
    for node in v.nodes_of(output):
        sharder.add(node)
    return sharder.whole(output)


class _Sharder:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        # For each node of the model: what this rank computes, and which columns, if not all.
        self._local: dict[Value, tuple[Value, Split | None]] = {}
        self._gathered: dict[Value, Value] = {}

    def whole(self, node: Value) -> Value:
        if isinstance(node, v.Concat):
            return node.with_inputs(self.whole)
        local, split = self._local[node]
        if split is None or set(split.ranges) == {(0, split.width)}:
            return local
        return self._gathered.setdefault(node, _gather(local, split))

    def add(self, node: Value) -> None:
        split = self._split_of(node)
        if is_of_tokens(node):
            self._local[node] = self._embed_tokens(node), None
        elif split is None:
            # An op on heads takes a Concat's parts one by one, so none is gathered yet.
            local = node if isinstance(node, v.Concat) else node.with_inputs(self.whole)
            self._local[node] = local, None
        else:
            self._local[node] = (
                replace(self._own_columns(node, split), width=split.own_width),
                split,
            )

    def _split_of(self, node: Value) -> Split | None:
        match node:
            case v.Linear(parts=(v.Part(split_by=int(groups)), *_)):
                return self._shard.heads(node.width, groups)
            case v.Linear():
                return self._split_part(node.parts[0])
            case v.HeadRecurrence():
                return self._shard.heads(node.width, node.groups)
            case v.HeadLinear():
                return self._shard.heads(node.width, len(node.matrices))
            case v.StoreKV() | v.CausalAttention() if node.heads.rope_dim:
                return self._shard.heads(node.width, node.heads.num_heads)
            case v.StoreKV() | v.CausalAttention() | v.EncoderAttention():
                return self._shard.heads(node.width, node.heads.num_kv_heads)
            case v.GroupedLinear():
                return replace(self._split_part(node.matrices[0][0]), repeats=node.ids.width)
            case v.ClampedGate():
                return self._kept_split(node.gate, 1)
            case v.Combine() if split := self._local[node.x][1]:
                return replace(split, repeats=1)
            case v.Norm():
                return self._kept_split(node.x, node.weights.width)
            case v.Rotate():
                return self._kept_split(node.x, node.rope.head_dim)
            case v.Pointwise(times=v.Weight(shape=(count,))) if count > 1:
                return None
            case v.Pointwise(times=Value(width=count)) if count > 1:
                return self._kept_split(node.x, node.width // count)
            case v.Pointwise() | v.Round() | v.Conv():
                return self._kept_split(node.x, 1)
        return None

    def _kept_split(self, x: Value, group: int) -> Split | None:
        """Returns x's split if each rank has whole groups of columns, and needs no gather."""
        split = self._local[x][1]
        if split and all(start < stop and stop % group == 0 for start, stop in split.ranges):
            return split
        return None

    def _split_part(self, part: Part) -> Split:
        height = part.rows[1] - part.rows[0]
        return (self._shard.columns if part.split_by == "columns" else self._shard.vocabulary)(
            height
        )

    def _own_columns(self, node: Value, split: Split) -> Value:
        match node:
            case v.Linear():
                parts = tuple(_own_rows(part, split) for part in node.parts)
                if len(parts) > 1 and not node.gated:  # a part for each head
                    first, last = (edge * len(parts) // node.width for edge in split.own)
                    parts = node.parts[first:last]
                plus = node.plus and self._residual(node.plus, split)
                return replace(node, x=self.whole(node.x), parts=parts, plus=plus)
            case v.HeadLinear():
                return self._own_head_linear(node)
            case v.GroupedLinear():
                matrices = tuple(tuple(_own_rows(p, split) for p in each) for each in node.matrices)
                return replace(node, matrices=matrices).with_inputs(self.whole)
            case v.Combine():
                x, plus = self._local[node.x][0], node.plus and self._residual(node.plus, split)
                return replace(node, x=x, weights=self.whole(node.weights), plus=plus)
            case v.Conv():
                parts = (_own_rows(node.parts[0], split),)
                return replace(node, x=self._part(node.x, split), parts=parts)
            case v.Rotate(angles=Value() as by_row):
                return replace(node, x=self._part(node.x, split), angles=self.whole(by_row))
            case v.HeadRecurrence():
                return self._own_recurrence(node)
            case v.CausalAttention():
                q = self._local[node.q][0] if node.heads.rope_dim else self._part(node.q, split)
                by_head = self._shard.heads(node.heads.num_heads, node.heads.num_kv_heads)
                sinks = node.sinks and _own_rows(node.sinks, by_head)
                return replace(node, q=q, heads=_own(node.heads, split), sinks=sinks)
            case v.StoreKV() if node.heads.rope_dim:
                return replace(node, qkv=self._own_latent(node), heads=_own(node.heads, split))
            case v.StoreKV():
                keys = self._shard.heads(node.heads.kv_width // 2, node.heads.num_kv_heads)
                shift = node.key_shift
                shift = shift and shift._replace(bias=_own_rows(shift.bias, keys))
                heads, qkv = _own(node.heads, split), self._own_qkv(node)
                angles = node.angles and self.whole(node.angles)
                return replace(node, qkv=qkv, heads=heads, key_shift=shift, angles=angles)
            case v.EncoderAttention():
                first, last = (edge // node.heads.head_dim for edge in split.own)
                bias = node.position_bias and node.position_bias._replace(heads=(first, last))
                heads = _own(node.heads, split)
                return replace(node, qkv=self._own_qkv(node), heads=heads, position_bias=bias)

        def own_input(x: Value) -> Value:
            if x.width == 1 < node.width:  # a factor for the whole row, which every rank needs
                return self.whole(x)
            return self._part(x, split.narrowed(node.width // x.width))

        return node.with_inputs(own_input)

    def _own_qkv(self, node: v.StoreKV | v.EncoderAttention) -> Value:
        return self._own_groups(node.qkv, node.heads.num_kv_heads)

    def _own_groups(self, joined: Value, groups: int) -> Value:
        return concat([self._own_heads(x, groups) for x in joined.inputs])

    def _own_heads(self, x: Value, groups: int) -> Value:
        return self._part(x, self._shard.heads(x.width, groups))

    def _own_recurrence(self, node: v.HeadRecurrence) -> Value:
        heads, (q, k, x) = node.heads, node.qkv.inputs
        keys = self._shard.heads(heads.num_key_heads, heads.num_key_heads)
        values = self._shard.heads(heads.num_value_heads, node.groups)
        q, k = (self._own_heads(each, heads.num_key_heads) for each in (q, k))
        return replace(
            node,
            qkv=concat([q, k, self._own_heads(x, node.groups)]),
            gates=self._own_groups(node.gates, node.groups),
            log_rates=_own_rows(node.log_rates, values),
            step_biases=_own_rows(node.step_biases, values),
            skips=node.skips and _own_rows(node.skips, values),
            heads=replace(heads, num_key_heads=keys.own_width, num_value_heads=values.own_width),
        )

    def _own_head_linear(self, node: v.HeadLinear) -> Value:
        count = len(node.matrices)
        x = self._part(node.x, self._shard.heads(node.x.width, count))
        own = range(*self._shard.heads(count, count).own)
        parts = (p if i in own else p._replace(rows=(0, 0)) for i, p in enumerate(node.matrices))
        return replace(node, x=x, matrices=tuple(parts))

    def _own_latent(self, node: v.StoreKV) -> Value:
        """Returns this rank's queries and the whole latent key, which all heads need."""
        parts, count = node.qkv.inputs, node.heads.num_heads
        queries = [self._part(x, self._shard.heads(x.width, count)) for x in parts[:2]]
        return concat([*queries, *map(self.whole, parts[2:])])

    def _part(self, node: Value, split: Split) -> Value:
        local, its_split = self._local[node]
        return local if its_split == split else self.whole(node)[slice(*split.own)]

    def _residual(self, node: Value, split: Split) -> Value:
        """Returns this rank's part of a residual, inside the gathered row if there is one."""
        if node in self._gathered:
            return self._gathered[node][slice(*split.own)]
        return self._part(node, split)

    def _embed_tokens(self, node: v.Embed) -> Value:
        """Splits the vocabulary between the ranks, and takes each row from the rank that has it."""
        split, width, size = self._split_part(node.table), node.width, self._shard.size
        own = replace(node, table=_own_rows(node.table, split), plus=None)
        parts = _gather(own, self._shard.heads(size * width, size))
        found = v.TakePart(width=width, x=parts, ids=node.ids, ids_per_part=split.ranges[0][1])
        return found if node.plus is None else self.whole(node.plus) + found


def _gather(x: Value, split: Split) -> Value:
    n = split.repeats
    ranges = tuple((n * start, n * stop) for start, stop in split.ranges)
    by_rank = v.Gather(
        width=n * split.width, rounded=x.rounded, x=x, ranges=ranges, start=n * split.own[0]
    )
    if n == 1:
        return by_rank
    # One gather brings all the parts, rank by rank. A copy then puts them in order.
    shares = [(start, (stop - start) // n) for start, stop in ranges if start < stop]
    ranges = tuple((at + i * w, at + (i + 1) * w) for i in range(n) for at, w in shares)
    return v.TakeColumns(width=by_rank.width, rounded=x.rounded, x=by_rank, ranges=ranges)


def _own_rows(part: Part, split: Split) -> Part:
    return part._replace(rows=(part.rows[0] + split.own[0], part.rows[0] + split.own[1]))


def _own(heads: Attention, split: Split) -> Attention:
    shards = split.width // split.own_width
    num_kv_heads = 1 if heads.rope_dim else heads.num_kv_heads // shards
    return replace(heads, num_heads=heads.num_heads // shards, num_kv_heads=num_kv_heads)
