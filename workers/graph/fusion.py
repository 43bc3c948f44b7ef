"""Passes that fold a node into the op that feeds it. They save memory traffic and change no bit."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from samebit.workers.graph import values as v
from samebit.workers.graph.scope import concat
from samebit.workers.graph.values import Value

LayoutOf = Callable[[v.Weight], v.Layout]

# An op ends with these steps, in this order. It can take on one that is later than all it has.
_ACTIVATE, _GATE, _MULTIPLY, _ADD, _ROUND = range(1, 6)


def fuse(output: Value, layout_of: LayoutOf) -> Value:
    """Folds activations, gates, scales, residuals and rounding into the op before them.

    Rotary is folded into the store to the cache.
    """
    return v.rewrite(output, partial(_fused, layout_of=layout_of))


def stack_linears(output: Value, layout_of: LayoutOf) -> Value:
    """Makes one matmul of adjacent projections of one input, such as q, k and v."""

    def stacked(node: Value, uses: Counter[Value]) -> Value:
        if not isinstance(node, v.Concat):
            return node
        parts = [node.parts[0]]
        for right in node.parts[1:]:
            left = parts[-1]
            both = _side_by_side(left, right, layout_of)
            if both and all(uses[x] <= 1 and _is_plain(x) for x in (left, right)):
                parts[-1] = replace(both, width=left.width + right.width)
            else:
                parts.append(right)
        return parts[0] if len(parts) == 1 else concat(parts)

    return v.rewrite(output, stacked)


def stack_convs(output: Value) -> Value:
    """Makes one convolution of adjacent ones whose taps come from one weight."""

    def stacked(node: Value, uses: Counter[Value]) -> Value:
        if not isinstance(node, v.Concat):
            return node
        convs = [x for x in node.parts if isinstance(x, v.Conv) and uses[x] == 1]
        kinds = {(conv.parts[0].weight, conv.activation) for conv in convs}
        if len(convs) < len(node.parts) or len(kinds) > 1:
            return node
        x, parts = concat([conv.x for conv in convs]), tuple(conv.parts[0] for conv in convs)
        return replace(convs[0], width=node.width, x=x, parts=parts)

    return v.rewrite(output, stacked)


def drop_rounding(output: Value) -> Value:
    """Removes the rounding nodes, which a float32 model does not need."""
    return v.rewrite(
        output,
        lambda node, _: node.x if isinstance(node, v.Round) else replace(node, rounded=False),
    )


def _fused(node: Value, uses: Counter[Value], layout_of: LayoutOf) -> Value:
    match node:
        case v.StoreKV(qkv=v.Concat(parts=parts)) if not node.heads.rope_dim:
            return _into_cache_write(node, list(parts), uses)
        case v.Round(x=v.Linear() | v.Norm() | v.Pointwise() | v.Rotate() as x) if uses[x] == 1:
            # Only a float32 sum can be added to in place.
            if isinstance(x, v.Pointwise) or _last_step(x) < _ADD:
                return replace(x, rounded=True)
        case v.Round(x=v.GroupedLinear() | v.ClampedGate() as x) if uses[x] == 1:
            return replace(x, rounded=True)
        case v.Pointwise(x=x) if uses[x] == 1 and _last_step(x) < _last_step(node):
            return _into_epilogue(node, uses, layout_of) or node
    return node


def _into_epilogue(node: v.Pointwise, uses: Counter[Value], layout_of: LayoutOf) -> Value | None:
    """Fuses `node`, which has a single step, after its input's steps. Returns None if it cannot."""
    x = node.x
    if node.plus is not None:
        can_add = isinstance(x, v.Linear | v.Norm | v.Pointwise | v.Embed | v.Combine)
        return replace(x, plus=node.plus) if can_add else None  # type: ignore[call-arg]
    match x, node.times:
        case v.Pointwise(), times:
            return replace(x, times=times)
        case v.Linear() | v.GroupedLinear(), None:
            return replace(x, activation=node.activation)
        case v.Linear() | v.Combine(), float() | int() as scale:
            return replace(x, scale=scale)
        case v.Linear(gated=False), Value() as up if uses[up] == 1 and not _last_step(up):
            both = _side_by_side(x, up, layout_of)
            return replace(both, gated=True) if both and up.width == x.width else None
        case v.GroupedLinear(gated=False), v.GroupedLinear() as up if uses[up] == 1:
            return _gated_group(x, up, layout_of)
    return None


def _gated_group(gate: v.GroupedLinear, up: v.GroupedLinear, layout_of: LayoutOf) -> Value | None:
    if gate.x is not up.x or gate.ids is not up.ids or gate.width != up.width or _last_step(up):
        return None
    matrices = tuple(left + right for left, right in zip(gate.matrices, up.matrices, strict=True))
    fits = all(_fit_one_matrix(parts, layout_of) for parts in matrices)
    return replace(gate, matrices=matrices, gated=True) if fits else None


def _into_cache_write(node: v.StoreKV, parts: list[Value], uses: Counter[Value]) -> Value:
    match parts:
        case [v.Rotate() as q, v.Rotate() as k, _] if uses[q] == uses[k] == 1:
            if (q.rope, q.angles) == (k.rope, k.angles):
                node, parts[:2] = replace(node, rope=q.rope, angles=q.angles), (q.x, k.x)
    norms: list[v.NormWeights | None] = [None] * 3
    for i, x in enumerate(parts):
        match x:
            case v.Norm(plus=None) if x.weights.width == node.heads.head_dim and uses[x] == 1:
                norms[i], parts[i] = x.weights, x.x
    return replace(node, qkv=concat(parts), norms=tuple(norms))


def _side_by_side(left: Value, right: Value, layout_of: LayoutOf) -> v.Linear | None:
    """Returns `left` with the parts of both, if one matrix can hold them."""
    if not (isinstance(left, v.Linear) and isinstance(right, v.Linear) and left.x is right.x):
        return None
    parts = left.parts + right.parts
    return replace(left, parts=parts) if _fit_one_matrix(parts, layout_of) else None


def _fit_one_matrix(parts: tuple[v.Part, ...], layout_of: LayoutOf) -> bool:
    return len({(part.bias is None, layout_of(part.weight)) for part in parts}) == 1


def _is_plain(node: Value) -> bool:
    return not _last_step(replace(node, rounded=False))


def _last_step(node: Value) -> int:
    steps = {
        _ACTIVATE: getattr(node, "activation", "identity") != "identity",
        _GATE: getattr(node, "gated", False),
        _MULTIPLY: getattr(node, "scale", 1) != 1 or getattr(node, "times", None) is not None,
        _ADD: getattr(node, "plus", None) is not None,
        _ROUND: node.rounded,
    }
    return max((step for step, is_taken in steps.items() if is_taken), default=0)
