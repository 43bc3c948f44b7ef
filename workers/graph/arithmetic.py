"""Whether a graph's bits depend on the device."""

from samebit.workers.graph import values as v
from samebit.workers.graph.fusion import LayoutOf
from samebit.workers.graph.values import Value


def takes_tensor_core_steps(outputs: list[Value], layout_of: LayoutOf) -> bool:
    """Returns whether a GPU multiplies 16-bit floats anywhere. If not, it gives the CPU's bits."""

    def is_float(part: v.Part) -> bool:
        return layout_of(part.weight).format in (None, "FP8_32")

    def takes_steps(node: Value) -> bool:
        match node:
            case v.Linear(parts=parts) | v.HeadLinear(matrices=parts):
                return any(map(is_float, parts))
            case v.GroupedLinear():
                return any(is_float(part) for parts in node.matrices for part in parts)
            case v.CausalAttention() | v.EncoderAttention():
                return not node.heads.int8
        return False

    return any(map(takes_steps, v.nodes_of(*outputs)))
