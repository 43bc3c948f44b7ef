"""Binds lowered nodes to a backend's ops, weights and buffers."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from itertools import groupby

import numpy as np

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Batch, Buffer, KVCache, Norm, Rows
from samebit.workers.adapters import Adapters
from samebit.workers.graph import values as v
from samebit.workers.graph.buffers import (
    Storage,
    assign_places,
    joined_inputs,
    row_divisors,
    storage_divisors,
    updated_input,
)
from samebit.workers.graph.lowering import lower
from samebit.workers.graph.values import Value
from samebit.workers.loading.weights import Weights
from samebit.workers.step_inputs import StepInputs

Call = Callable[[], None]


class _Program:
    """A lowered graph with its buffers. It declares its weights, which may be filled in later."""

    _wanted_rows_only, _keeps_all_rows = True, False

    def __init__(
        self, output: Value, weights: Weights, max_rows: int, adapters: Adapters | None
    ) -> None:
        self._backend = backend = weights.backend
        self._weights, self.adapters = weights, adapters
        slots = (adapters.num_slots, adapters.max_rank) if adapters else None
        rows = self._wanted_rows_only, self._keeps_all_rows
        self.nodes = lower(output, backend.dtype, weights.shard, weights.layout_of, slots, *rows)
        self._places = assign_places(self.nodes)
        self._allocate(max_rows)

    def _allocate(self, num_rows: int) -> None:
        """Makes the buffers. `given` are those that the caller fills, by name."""
        backend = self._backend
        self._storages = {
            storage: backend.zeros(
                (num_rows // divisor, storage.width),
                backend.dtype if storage.rounded else "float32",
            )
            for storage, divisor in storage_divisors(self.nodes, self._places).items()
        }
        self.given = {
            n.name: self._buffer(n) for n in self.nodes if isinstance(n, v.Input) and n.name
        }
        for node in self.nodes:
            if isinstance(ids := getattr(node, "ids", None), v.GivenIds):
                self.given[ids.name] = backend.zeros((num_rows,), "int32")
        self.output = self._buffer(self.nodes[-1])

    @property
    def outputs(self) -> dict[str, Buffer]:
        """The results of a graph that ends in `Outputs`, by name."""
        last = self.nodes[-1]
        assert isinstance(last, v.Outputs)
        return dict(zip(last.names, map(self._buffer, last.values), strict=True))

    def _memory(self, storage: Storage) -> Buffer:
        return self._storages[storage]

    def _rows(self, node: Value) -> Rows | None:
        return None

    def _batch(self, node: Value) -> Batch:
        raise NotImplementedError

    def _angles(self, node: v.Rotate | v.StoreKV) -> Buffer:
        assert node.angles is not None
        return self._buffer(node.angles)

    def _ids(self, node: v.Embed | v.TakePart | v.EmbedFactors) -> Buffer:
        assert isinstance(node.ids, v.GivenIds)
        return self.given[node.ids.name]

    def _adapter_slots(self, node: Value) -> Buffer:
        """Returns the adapter slot of each row."""
        raise NotImplementedError

    def _buffer(self, node: Value, offset: int = 0, width: int | None = None) -> Buffer:
        storage, start = self._places[node]
        start += offset
        return self._memory(storage)[:, start : start + (node.width if width is None else width)]

    def _bind(self) -> list[Call]:
        return [call for node in self.nodes for call in (*self._copies(node), *self._ops(node))]

    def _copies(self, node: Value) -> Iterator[Call]:
        """Copies the inputs that could not be computed where the node needs them."""
        storage, start = self._places[node]
        updated = updated_input(node)
        for x, offset in [(updated, 0)] if updated else joined_inputs(node):
            if self._places[x] != (storage, start + offset):
                out = self._buffer(node, offset, x.width)
                yield partial(self._backend.copy_rows, out, self._buffer(x), self._rows(node))

    def _ops(self, node: Value) -> Iterator[Call]:
        backend, weights = self._backend, self._weights
        out, rows = self._buffer(node), self._rows(node)
        match node:
            case v.Embed():
                matrix = weights.matrix((node.table,))
                embed = partial(backend.embed, out, matrix, self._ids(node), rows)
                yield partial(embed, first_id=node.table.rows[0], accumulate=node.plus is not None)
            case v.TakePart():
                parts, ids = self._buffer(node.x), self._ids(node)
                yield partial(backend.take_part, out, parts, ids, node.ids_per_part, rows)
            case v.EncoderAttention():
                qkv, batch = self._buffer(node.qkv), self._batch(node)
                bias = node.position_bias and weights.position_bias(node.position_bias)
                yield partial(
                    backend.encoder_attention, out, qkv, batch, node.heads, position_bias=bias
                )
            case v.Rotate(rope=rope):
                x, angles = self._buffer(node.x), self._angles(node)
                rotate = partial(backend.rotate, out, x, angles, self._batch(node), rope.head_dim)
                yield partial(rotate, interleaved=rope.interleaved, by_row=node.angles is not None)
            case v.PickRows():
                index = self.given[node.ids.name]
                yield partial(backend.copy_rows, out, self._buffer(node.x), index=index)
            case v.MergeRows(count=count):
                x, width = self._buffer(node.x), node.x.width
                for nth in range(count):
                    columns = self._buffer(node, nth * width, width)
                    yield partial(backend.copy_rows, columns, x[nth::count])
            case v.Linear():
                yield partial(
                    backend.linear,
                    out,
                    self._buffer(node.x),
                    weights.matrix(node.parts, node.gated),
                    rows,
                    bias=weights.bias(node.parts),
                    activation=node.activation,
                    scale=node.scale,
                    accumulate=node.plus is not None,
                )
            case v.HeadLinear():
                for part in node.matrices:  # every rank checks them all
                    weights.matrix((part,))
                own = [(part,) for part in node.matrices if part.rows != (0, 0)]
                group = weights.matrix_group(own, gated=False)
                ids = weights.numbers(out.shape[0], len(own))
                yield partial(backend.grouped_linear, out, self._buffer(node.x), group, ids, rows)
            case v.AddLowRank():
                yield from self._add_low_ranks(node)
            case v.Norm():
                x, norm = self._buffer(node.x), self._norm(node.weights)
                yield partial(backend.norm, out, x, norm, rows, accumulate=node.plus is not None)
            case v.Pointwise() | v.Biased():
                yield partial(
                    backend.pointwise,
                    out,
                    self._buffer(node.x),
                    rows,
                    bias=weights.vector(node.bias) if isinstance(node, v.Biased) else None,
                    activation=node.activation,
                    times=self._factor(node.times),
                    plus=self._buffer(node.plus) if node.plus else None,
                )
            case v.Route(routing=routing):
                yield partial(
                    backend.route,
                    out[:, : routing.top_k],
                    out[:, routing.top_k :],
                    self._buffer(node.logits),
                    routing,
                    rows,
                    bias=node.bias and weights.vector(node.bias),
                    scales=node.scales and weights.vector(node.scales),
                )
            case v.GroupedLinear():
                yield partial(
                    backend.grouped_linear,
                    out,
                    self._buffer(node.x),
                    weights.matrix_group(node.matrices, node.gated),
                    self._buffer(node.ids),
                    rows,
                    bias=weights.bias([part for parts in node.matrices for part in parts]),
                    activation=node.activation,
                )
            case v.ClampedGate():
                gate, up = self._buffer(node.gate), self._buffer(node.up)
                yield partial(backend.clamped_gate, out, gate, up, rows, **node.clamp._asdict())
            case v.Combine():
                parts, shares = self._buffer(node.x), self._buffer(node.weights)
                combine = partial(backend.combine, out, parts, shares, rows, scale=node.scale)
                yield partial(combine, accumulate=node.plus is not None)
            case v.Round():
                yield partial(backend.copy_rows, out, self._buffer(node.x), rows)
            case v.UnitLength():
                yield partial(backend.activate_rows, out, "normalize")
            case v.TakeColumns():
                yield partial(backend.take_columns, out, self._buffer(node.x), node.ranges, rows)
            case v.Gather():
                yield partial(backend.all_gather, out, node.ranges, rows)
            case _:
                has_no_op = isinstance(node, v.Input | v.Outputs | v.Columns | v.Concat)
                assert has_no_op, f"{node} needs a step"

    def _add_low_ranks(self, node: v.AddLowRank) -> Iterator[Call]:
        assert self.adapters is not None
        x, slots, start = self._buffer(node.x), self._adapter_slots(node), 0
        for _, group in groupby(node.parts, lambda part: part.weight):  # they share Ax
            parts = tuple(group)
            width, low_rank = sum(part.height for part in parts), self.adapters.projection(parts)
            out = self._buffer(node, start, width)
            yield partial(self._backend.add_low_rank, out, x, low_rank, slots, self._rows(node))
            start += width

    def _norm(self, norm: v.NormWeights) -> Norm:
        weights = self._weights
        scale = (
            weights.vector(norm.weight, norm.offset) if norm.weight else weights.ones(norm.width)
        )
        return Norm(norm.kind, scale, norm.bias and weights.vector(norm.bias), norm.eps)

    def _factor(self, times: Value | v.Weight | float | None) -> Buffer | float | None:
        if isinstance(times, Value):
            return self._buffer(times)
        return self._weights.vector(times) if isinstance(times, v.Weight) else times


class RowFunction(_Program):
    """A function of final states, row by row: the logits, or a pooling head."""

    def __init__(
        self,
        function: Callable[[Value], Value],
        width: int,
        weights: Weights,
        max_rows: int,
        adapters: Adapters | None = None,
    ) -> None:
        self._given: dict[Storage, Buffer] = {}
        self._first_row, self._num_rows = 0, max_rows
        super().__init__(function(v.Input(width=width)), weights, max_rows, adapters)
        self._input = self._places[self.nodes[0]].storage
        self._bind()
        del self._storages[self._input]

    def __call__(self, x: Buffer, first_row: int = 0) -> Buffer:
        """Returns the first rows of `output`, or `x` itself if there is nothing to do.

        With adapters, `x` is the step's wanted rows from `first_row` on.
        """
        self._given, self._first_row, self._num_rows = {self._input: x}, first_row, x.shape[0]
        for call in self._bind():
            call()
        return self._buffer(self.nodes[-1])

    def _memory(self, storage: Storage) -> Buffer:
        if storage in self._given:
            return self._given[storage]
        return self._storages[storage][: self._num_rows]

    def _adapter_slots(self, node: Value) -> Buffer:
        assert self.adapters is not None
        return self.adapters.slots(wanted_rows_only=True)[self._first_row :]


class TowerPass(_Program):
    """A tower's pass over one tile. Tiles differ in size, so each gets buffers of its own."""

    _wanted_rows_only = False

    def __init__(self, outputs: v.Outputs, weights: Weights) -> None:
        self._num_rows = 0
        super().__init__(outputs, weights, 0, None)
        groupings = {None, *(n.within for n in self.nodes if isinstance(n, v.EncoderAttention))}
        self._batches = dict.fromkeys(groupings, weights.backend.batch(1, 1))
        self._bind()

    def bind(self, inputs: Mapping[str, HostArray]) -> tuple[list[Call], dict[str, Buffer]]:
        """Each input has a row for each patch. Returns calls, and the buffers that they fill."""
        backend = self._backend
        self._num_rows = num_rows = len(next(iter(inputs.values())))
        self._allocate(num_rows)
        for name, buffer in self.given.items():
            backend.upload(buffer, np.ascontiguousarray(inputs[name]).reshape(buffer.shape))
        for within in self._batches:
            ids = inputs[within.name] if within else np.zeros(num_rows)
            counts = np.unique(ids, return_counts=True)[1].astype(np.int32)
            self._batches[within] = batch = backend.batch(len(counts), num_rows)
            batch.set(np.zeros_like(counts), np.zeros_like(counts), counts)
        calls, results = self._bind(), {}
        for name, rows in self.outputs.items():  # a copy holds on to none of the other buffers
            results[name] = backend.zeros(tuple(rows.shape), "float32")
            calls.append(partial(backend.copy_rows, results[name], rows))
        self._allocate(0)
        return calls, results

    @cached_property
    def _divisors(self) -> dict[Value, int]:
        return row_divisors(self.nodes)

    def _buffer(self, node: Value, offset: int = 0, width: int | None = None) -> Buffer:
        return super()._buffer(node, offset, width)[: self._num_rows // self._divisors[node]]

    def _batch(self, node: Value) -> Batch:
        return self._batches[node.within if isinstance(node, v.EncoderAttention) else None]


class Forward(_Program):
    """The forward pass: it takes a step's tokens to the wanted rows' final states, `output`."""

    def __init__(
        self,
        output: Value,
        weights: Weights,
        inputs: StepInputs,
        adapters: Adapters | None = None,
        *,
        keeps_all_rows: bool = False,
    ) -> None:
        self._keeps_all_rows = keeps_all_rows
        super().__init__(output, weights, inputs.limits.max_wanted_rows, adapters)
        self.inputs = inputs
        self.caches: Mapping[v.Cache, KVCache] = {}  # set once all else has taken its memory
        self._looked_up = self._backend.zeros((inputs.limits.max_wanted_rows,), "int32")
        self._calls = self._backend.merge(self._bind())

    def __call__(self) -> None:
        """Calls the same ops on the same buffers every time, so that it can be recorded."""
        for call in self._calls:
            call()

    @property
    def all_states(self) -> Buffer:
        """The final state of every row of the batch, which only `keeps_all_rows` computes."""
        last = self.nodes[-1]
        assert self._keeps_all_rows and isinstance(last, v.TakeWanted)
        return self._buffer(last.x)

    def _batch(self, node: Value) -> Batch:
        return self.inputs.wanted if node.wanted_rows_only else self.inputs.batch

    def _rows(self, node: Value) -> Rows:
        return self._batch(node).rows

    def _angles(self, node: v.Rotate | v.StoreKV) -> Buffer:
        if node.rope and node.angles is None:
            return self.inputs.position_table(node.rope.table)
        return super()._angles(node)

    def _ids(self, node: v.Embed | v.TakePart | v.EmbedFactors) -> Buffer:
        if isinstance(node.ids, v.GivenIds):
            return super()._ids(node)
        if isinstance(node.ids, v.FixedId):
            return self.inputs.fixed_ids(node.ids.value)
        is_plain = self.inputs.id_table(node.ids) is None
        return self._batch(node).positions if is_plain else self._looked_up

    def _adapter_slots(self, node: Value) -> Buffer:
        assert self.adapters is not None
        return self.adapters.slots(node.wanted_rows_only)

    def _ops(self, node: Value) -> Iterator[Call]:
        backend, inputs = self._backend, self.inputs
        out, batch = self._buffer(node), self._batch(node)
        ids = getattr(node, "ids", None)
        if isinstance(ids, v.Ids) and (table := inputs.id_table(ids)) is not None:
            yield partial(backend.lookup, self._looked_up, table, batch)
        match node:
            case v.ByPosition():
                table = inputs.position_table(node.table)
                yield partial(backend.copy_rows, out, table, batch.rows, index=batch.positions)
            case v.TakeWanted():
                x = self._buffer(node.x)
                yield partial(backend.copy_rows, out, x, batch.rows, index=inputs.wanted_index)
            case v.EmbedFactors() if adapters := self.adapters:
                for slot, factor in enumerate(adapters.embedding(node.table).tables):
                    own = self._buffer(node, slot * adapters.max_rank, adapters.max_rank)
                    yield partial(backend.embed, own, factor, self._ids(node), batch.rows)
            case v.OwnFactors():
                x, slots = self._buffer(node.x), self._adapter_slots(node)
                yield partial(backend.take_part, out, x, slots, 1, batch.rows)
            case v.AddLowRankEmbedding() if adapters := self.adapters:
                x, low_rank = self._buffer(node.factors), adapters.embedding(node.table).low_rank
                slots = self._adapter_slots(node)
                yield partial(backend.add_low_rank, out, x, low_rank, slots, batch.rows)
            case v.StoreKV():
                yield self._store_kv(node, batch)
            case v.CausalAttention(cache=cache, heads=heads):
                q, blocks = self._buffer(node.q), inputs.block_table(heads.window)
                more = {"sinks": self._weights.entries(node.sinks)} if node.sinks else {}
                more |= {"ahead": self.given[node.ids.name]} if node.ids else {}
                attend = partial(backend.attention, out, q)
                yield lambda: attend(self.caches[cache], blocks, batch, heads, **more)
            case v.Recurrence(cache=cache):
                op, routes = self._recurrence(node, out), inputs.state_routes()
                yield lambda: op(self.caches[cache], routes, batch)
            case _:
                yield from super()._ops(node)

    def _recurrence(self, node: v.Recurrence, out: Buffer) -> Callable[..., None]:
        backend, weights = self._backend, self._weights
        if isinstance(node, v.Conv):
            conv = partial(backend.causal_conv, out, self._buffer(node.x), weights.taps(node.parts))
            return partial(conv, bias=weights.bias(node.parts), activation=node.activation)
        assert isinstance(node, v.HeadRecurrence)
        inputs = (self._buffer(node.qkv), self._buffer(node.gates))
        by_head = (weights.entries(node.log_rates), weights.entries(node.step_biases))
        if node.skips is None:
            return partial(backend.delta_rule, out, *inputs, *by_head, heads=node.heads)
        skips = weights.entries(node.skips)
        return partial(backend.selective_scan, out, *inputs, *by_head, skips, heads=node.heads)

    def _store_kv(self, node: v.StoreKV, batch: Batch) -> Call:
        qkv, rope = self._buffer(node, width=node.qkv.width), node.rope
        blocks = self.inputs.block_table(node.heads.window)
        q_norm, k_norm, v_norm = (norm and self._norm(norm) for norm in node.norms)
        store = partial(
            self._backend.store_kv,
            rotary=rope and self._angles(node),
            interleaved=rope is not None and rope.interleaved,
            by_row=node.angles is not None,
            q_norm=q_norm,
            k_norm=k_norm,
            v_norm=v_norm,
            key_shift=node.key_shift and self._weights.key_shift(node.key_shift),
        )
        return lambda: store(qkv, self.caches[node.cache], blocks, batch, node.heads)
