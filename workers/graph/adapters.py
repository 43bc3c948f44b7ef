"""The passes that add adapters after token embeddings, and between each projection and the steps
fused into it.

Those steps have the same bits as ops of their own, so a row without an adapter keeps its result.
"""

from collections import Counter
from dataclasses import fields, replace

from samebit.workers.graph import values as v
from samebit.workers.graph.scope import is_of_tokens
from samebit.workers.graph.values import Value


def adaptable_weights(output: Value) -> set[v.Weight]:
    """Returns the matrices that only plain projections read. No other op applies an adapter."""
    projected, others = set(), set()
    for node in v.nodes_of(output):
        if isinstance(node, v.Linear):
            projected |= {part.weight for part in node.parts}
        else:
            others |= {w.name for f in fields(node) for w in v.weights_in(getattr(node, f.name))}
    return {weight for weight in projected if weight.name not in others}


def token_tables(output: Value) -> set[v.Weight]:
    return {node.table.weight for node in v.nodes_of(output) if is_of_tokens(node)}


def adapt_embeddings(output: Value, num_slots: int, max_rank: int) -> Value:
    """Adds adapters to embeddings. It runs before sharding, so each rank adds to whole rows."""

    def adapted(node: Value, _: Counter[Value]) -> Value:
        if not is_of_tokens(node):
            return node
        table = node.table.weight
        factors = v.EmbedFactors(width=num_slots * max_rank, table=table, ids=node.ids)
        rounded = v.Round(width=max_rank, x=v.OwnFactors(width=max_rank, x=factors))
        return v.AddLowRankEmbedding(width=node.width, base=node, factors=rounded, table=table)

    return v.rewrite(output, adapted)


def add_low_ranks(output: Value) -> Value:
    return v.rewrite(output, _adapted)


def _adapted(node: Value, _: Counter[Value]) -> Value:
    if not isinstance(node, v.Linear) or not node.width:
        return node
    width = sum(part.height for part in node.parts)
    sums = v.Linear(width=width, x=node.x, parts=node.parts)
    x = node.x if node.x.rounded else v.Round(width=node.x.width, x=node.x)
    return _epilogue(node, v.AddLowRank(width=width, x=x, parts=node.parts, base=sums))


def _epilogue(node: v.Linear, sums: Value) -> Value:
    width = node.width
    y = v.Pointwise(width=width, x=sums, activation=node.activation)
    if node.gated:
        y = replace(y, x=sums[:width], times=sums[width:])
    if node.scale != 1:
        y = replace(v.Pointwise(width=width, x=y) if node.gated else y, times=node.scale)
    if y.activation == "identity" and y.times is None and node.plus is None:
        return v.Round(width=width, x=sums) if node.rounded else sums
    return replace(y, plus=node.plus, rounded=node.rounded)
