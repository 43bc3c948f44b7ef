"""Runs a model's graph node by node under autograd. Fusion changes no bit, so it is left out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from samebit.kernels.rotary import PositionTable
from samebit.training import experts, ops
from samebit.training.attention import Attend, remember
from samebit.training.followed import check_followed
from samebit.training.kernels import Kernels
from samebit.training.parameters import Parameters
from samebit.training.sequences import Chunks, Sequences
from samebit.workers.graph import values as v
from samebit.workers.graph.scope import POSITIONS, Scope
from samebit.workers.graph.values import Value, Weight
from samebit.workers.models.description import Description

Values = dict[Value | v.Cache, Any]  # a node's tensor, or what a cache holds


class Stage(NamedTuple):
    """About one layer's nodes. Gradient checkpointing keeps only what passes between stages."""

    nodes: list[Value]
    weights: set[str]
    kept: set[Value | v.Cache]  # what later stages read


class Graph:
    def __init__(self, description: Description) -> None:
        self.description, model = description, description.model
        self.states = model.states(Scope())
        self.head_input = v.Input(width=self.states.width)
        self.logits = model.logits(self.head_input)
        body, head = v.nodes_of(self.states), v.nodes_of(self.logits)
        check_followed(model.model_type, body + head)
        self.weights = {w.name: w for node in body + head for w in _weights_of(node)}
        self.stages = _stages(body)
        self.head = Stage([node for node in head if node is not self.head_input], set(), {head[-1]})
        stores = [node for node in body if isinstance(node, v.StoreKV)]
        self.cache_layers = {node.cache: layer for layer, node in enumerate(stores)}


@dataclass
class Pass:
    """One forward pass of a batch through a graph."""

    graph: Graph
    parameters: Parameters
    kernels: Kernels
    sequences: Sequences
    cache: Cache | None
    token_ids: Tensor  # [rows]
    _tables: dict[PositionTable, Tensor] = field(default_factory=dict)

    def states(self) -> Tensor:
        values: Values = {}
        for stage in self.graph.stages:
            if torch.is_grad_enabled() and stage.weights & self.parameters.checkpointed:
                values = checkpoint(partial(self._run, stage, values), use_reentrant=False)
            else:
                values = self._run(stage, values)
        states: Tensor = values[self.graph.states]
        return states

    def logits(self, states: Tensor) -> Tensor:
        values = self._run(self.graph.head, {self.graph.head_input: states})
        logits: Tensor = values[self.graph.logits]
        return logits

    def _run(self, stage: Stage, given: Values) -> Values:
        values = dict(given)
        for node in stage.nodes:
            x = self._compute(node, values)
            values[node] = self._rounded(x) if node.rounded else x
        return {key: values[key] for key in stage.kept}

    def _compute(self, node: Value, values: Values) -> Any:
        k, sequences = self.kernels, self.sequences
        match node:
            case v.Embed(table=v.Part(weight=weight)):
                ids = k.tensor(sequences.positions) if node.ids == POSITIONS else self.token_ids
                padding_id = self.parameters.padding_ids.get(weight.name)
                rows = embedding(ids, self.parameters.tensors[weight.name], padding_id)
                return rows.to(k.dtype).float()
            case v.ByPosition():
                return self._table(node.table)[k.tensor(sequences.positions)]
            case v.Linear():
                return self._linears(values[node.x], node.parts)
            case v.Norm(weights=norm):
                ones = partial(torch.ones, norm.width, dtype=torch.float32, device=k.device)
                scale = self._vector(norm.weight) if norm.weight else ones()
                scale = scale + norm.offset if norm.offset else scale
                bias = norm.bias and self._vector(norm.bias)
                return ops.Norm.apply(values[node.x], scale, bias, norm, k)
            case v.Pointwise():
                return self._pointwise(node, values)
            case v.Rotate(rope=rope):
                table = self._table(rope.table)
                return ops.Rotate.apply(values[node.x], table, rope, sequences.new.batch, k)
            case v.Round():
                return values[node.x]
            case v.Columns():
                return values[node.x][:, node.start : node.start + node.width]
            case v.Concat():
                return torch.cat([values[part] for part in node.parts], dim=1)
            case v.StoreKV():
                width = (node.qkv.width - node.width) // 2
                q, *new = values[node.qkv].split([node.width, width, width], dim=1)
                values[node.cache] = self._seen(node, *new)
                return q
            case v.CausalAttention():
                return Attend.apply(values[node.q], *values[node.cache], node, sequences, k)
            case v.Route():
                bias, scales = (w and self._vector(w) for w in (node.bias, node.scales))
                return experts.Route.apply(values[node.logits], bias, scales, node.routing, k)
            case v.GroupedLinear(matrices=matrices):
                projections = [partial(self._linears, parts=parts) for parts in matrices]
                depth = matrices[0][0].weight.shape[1]
                return experts.project(values[node.x], values[node.ids], projections, depth)
            case v.Combine():
                return experts.Combine.apply(values[node.x], values[node.weights], k)
        raise AssertionError(f"{node} is not followed")

    def _linears(self, x: Tensor, parts: tuple[v.Part, ...]) -> Any:
        products = [self._linear(x, part) for part in parts]
        return products[0] if len(parts) == 1 else torch.cat(products, dim=1)

    def _linear(self, x: Tensor, part: v.Part) -> Any:
        def own(rows: Tensor) -> Tensor:
            return rows if part.rows == (0, len(rows)) else rows[slice(*part.rows)]

        k, weight = self.kernels, self.parameters.tensors[part.weight.name]
        weight = own(weight.T if part.weight.transposed else weight).to(k.dtype)
        y = ops.Linear.apply(x, weight, part.bias and own(self._vector(part.bias)), k)
        if adapter := self.parameters.adapters.get(part.weight.name):
            low = self._rounded(ops.Linear.apply(x, adapter.a.to(k.dtype), None, k))
            change = ops.Linear.apply(low, own(adapter.b).to(k.dtype), None, k)
            y = ops.Add.apply(ops.Multiply.apply(change, self._number(adapter.scale), k), y, k)
        return y

    def _pointwise(self, node: v.Pointwise, values: Values) -> Any:
        k, x = self.kernels, values[node.x]
        if node.activation != "identity":
            x = ops.Activate.apply(x, node.activation, k)
        match node.times:
            case Value():
                x = ops.Multiply.apply(x, values[node.times], k)
            case Weight():
                x = ops.Multiply.apply(x, self._vector(node.times), k)
            case float() | int():
                x = ops.Multiply.apply(x, self._number(node.times), k)
        return ops.Add.apply(x, values[node.plus], k) if node.plus else x

    def _seen(self, node: v.StoreKV, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Chunks]:
        if self.cache is None:
            return keys, values, self.sequences.new
        layer = self.graph.cache_layers[node.cache]
        return remember(self.cache, layer, keys, values, node.heads, self.sequences)

    def _rounded(self, x: Tensor) -> Any:
        return x if x.dtype == self.kernels.dtype else ops.Round.apply(x, self.kernels)

    def _vector(self, weight: Weight) -> Tensor:
        vector = self.parameters.tensors[weight.name]
        if self.graph.description.rounds_vectors:
            vector = vector.to(self.kernels.dtype)
        return vector.float()

    def _number(self, value: float) -> Tensor:
        return torch.full((1,), value, dtype=torch.float32, device=self.kernels.device)

    def _table(self, table: PositionTable) -> Tensor:
        if table not in self._tables:
            self._tables[table] = self.kernels.tensor(table.rows(0, self.sequences.longest))
        return self._tables[table]


def _weights_of(item: Any) -> Iterator[Weight]:
    """Finds the weights that a node reads itself, without those of its inputs."""
    parts = [getattr(item, f.name) for f in fields(item)] if isinstance(item, Value) else item
    for part in parts:
        if isinstance(part, Weight):
            yield part
        elif isinstance(part, tuple):
            yield from _weights_of(part)


def _stages(nodes: list[Value]) -> list[Stage]:
    """Cuts the nodes into stages. Each starts with the first weight of another layer."""
    stages, layer = [Stage([], set(), set())], None
    for node in nodes:
        names = {weight.name for weight in _weights_of(node)}
        if names and (own := re.findall(r"\.(\d+)\.", min(names))[:1]) != layer:
            stages.append(Stage([], set(), set()))
            layer = own
        stages[-1].nodes.append(node)
        stages[-1].weights.update(names)
    needed: set[Value | v.Cache] = {nodes[-1]}
    for stage in reversed(stages):
        stage.kept.update(needed)
        for node in reversed(stage.nodes):
            needed = needed - {node} | set(node.inputs)
            if isinstance(node, v.CausalAttention):
                needed.add(node.cache)
            elif isinstance(node, v.StoreKV):
                needed.remove(node.cache)
    return stages
