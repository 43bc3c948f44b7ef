"""The passes from a model's equations to the nodes that one rank runs."""

from dataclasses import replace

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
) -> list[Value]:
    """Runs the passes, and returns the nodes in the order of running. The last is the output.

    `adapter_slots` is their number, and the rank that each has room for.
    """
    if adapter_slots:
        output = adapt_embeddings(output, *adapter_slots)
    output = stack_linears(stack_convs(shard_graph(fuse(output, layout_of), shard)), layout_of)
    if adapter_slots:
        output = add_low_ranks(output)
    if dtype == "float32":
        output = drop_rounding(output)
    return v.nodes_of(drop_unwanted_rows(output))


def drop_unwanted_rows(output: Value) -> Value:
    """Every row goes as far as other rows depend on it. Only the wanted ones go on from there."""
    nodes = v.nodes_of(output)
    shared = [
        node for node in nodes if isinstance(node, v.StoreKV | v.EncoderAttention | v.Recurrence)
    ]
    if not shared:
        return output
    early = set(v.nodes_of(*shared))
    wanted: dict[Value, Value] = {}
    for node in nodes:
        if node in early:
            wanted[node] = v.TakeWanted(width=node.width, rounded=node.rounded, x=node)
        else:
            wanted[node] = replace(node.with_inputs(wanted.__getitem__), wanted_rows_only=True)
    return wanted[output]
