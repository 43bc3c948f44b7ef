"""The passes from a model's equations to the nodes that one rank runs."""

from collections import Counter
from dataclasses import replace

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.dtypes import FloatType
from samebit.workers.graph import values as v
from samebit.workers.graph.adapters import adapt_embeddings, add_low_ranks
from samebit.workers.graph.fusion import LayoutOf, drop_rounding, fuse, stack_convs, stack_linears
from samebit.workers.graph.sharding import Shard, shard_graph
from samebit.workers.graph.values import Value


def lower(
    output: Value,
    dtype: FloatType,
    shard: Shard,
    layout_of: LayoutOf,
    adapter_slots: tuple[int, int] | None = None,
    wanted_rows_only: bool = True,
    keeps_all_rows: bool = False,
) -> list[Value]:
    """Runs the passes, and returns the nodes in the order of running. The last is the output.

    `adapter_slots` is their number, and the rank that each has room for.
    """
    if adapter_slots:
        output = adapt_embeddings(output, *adapter_slots)
    if dtype == "float16":
        output = avoid_overflow(output, layout_of)
    output = stack_linears(stack_convs(shard_graph(fuse(output, layout_of), shard)), layout_of)
    if adapter_slots:
        output = add_low_ranks(output)
    if dtype == "float32":
        output = drop_rounding(output)
    return v.nodes_of(drop_unwanted_rows(output, keeps_all_rows) if wanted_rows_only else output)


def avoid_overflow(output: Value, layout_of: LayoutOf) -> Value:
    """Leaves it to a product with integer weights to round its input, where that is unbounded.

    A gated MLP's product can pass 65,504. The op rounds what fits, and keeps float32 for the rest.
    """

    def unrounded(node: Value, _: Counter[Value]) -> Value:
        if not (isinstance(node, v.Linear | v.GroupedLinear) and isinstance(node.x, v.Round)):
            return node
        parts = node.parts if isinstance(node, v.Linear) else node.matrices[0]
        format = layout_of(parts[0].weight).format
        is_unbounded = isinstance(node.x.x, v.Pointwise)
        is_integer = format is not None and FORMATS[format].is_integer
        return replace(node, x=node.x.x) if is_unbounded and is_integer else node

    return v.rewrite(output, unrounded)


def drop_unwanted_rows(output: Value, keeps_all_rows: bool = False) -> Value:
    """Computes all rows only as far as other rows depend on them, and then just the wanted.

    With `keeps_all_rows`, the last node picks those from the whole output.
    """
    nodes = v.nodes_of(output)
    shared: list[Value] = [
        node for node in nodes if isinstance(node, v.StoreKV | v.EncoderAttention | v.Recurrence)
    ]
    shared += [output] * keeps_all_rows
    if not shared:
        return output
    # The caller supplies its ids and inputs for all rows.
    given = [n for n in nodes if isinstance(getattr(n, "ids", None), v.GivenIds)]
    early = set(v.nodes_of(*shared, *given, *(n for n in nodes if isinstance(n, v.Input))))
    wanted: dict[Value, Value] = {}
    for node in nodes:
        if node in early:
            wanted[node] = v.TakeWanted(width=node.width, rounded=node.rounded, x=node)
        else:
            wanted[node] = replace(node.with_inputs(wanted.__getitem__), wanted_rows_only=True)
    return wanted[output]
