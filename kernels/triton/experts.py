"""Routing, the clamped gate and the combine: `cpu/compute/experts.h`, step for step.

Order: a softmax sums as a norm does. Experts are ranked by the keys of `ranking.py`. A row's chosen
scores are added best first, and its outputs are combined by one chain of FMAs in that order.
"""

import triton.language as tl

from samebit.kernels.interface import Routing
from samebit.kernels.triton.elementary import KEEP_NAN, exp, times_sigmoid
from samebit.kernels.triton.language import INFINITY, inline, kernel, live_rows, multiply, narrow
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div, power_of_two
from samebit.kernels.triton.norms import sum_in_lanes
from samebit.kernels.triton.ranking import NO_KEY, id_of, logit_of, to_keys

ROWS = tl.constexpr(4)
COLUMNS = tl.constexpr(256)


@inline
def _keep_best_groups(keys: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """`keys` is [groups, members], padded with NO_KEY."""
    best = tl.max(keys, 1)
    second = tl.max(tl.where(keys == best[:, None], NO_KEY, keys), 1)
    groups = tl.arange(0, keys.shape[0])
    merits = tl.where(groups < GROUPS, to_keys(logit_of(best) + logit_of(second), groups), NO_KEY)
    num_better = tl.sum((merits[None, :] > merits[:, None]).to(tl.int32), 1)
    return tl.where(num_better[:, None] < TOP_GROUPS, keys, NO_KEY)


@kernel()
def _route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    top_k: tl.tensor,
    scale: tl.tensor,
    ids_stride: tl.tensor,
    weights_stride: tl.tensor,
    logits_stride: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    PADDED_K: tl.constexpr,
    SOFTMAX: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    """A program is one warp, and routes one row."""
    row = tl.program_id(0).to(tl.int64)
    if row >= live_rows(count, limit):
        return
    logits += row * logits_stride
    lanes = tl.arange(0, PADDED_GROUPS * PADDED_MEMBERS)
    groups, members = lanes // PADDED_MEMBERS, lanes % PADDED_MEMBERS
    experts, real = groups * MEMBERS + members, (groups < GROUPS) & (members < MEMBERS)
    x = tl.load(logits + experts, mask=real, other=-INFINITY)
    if SOFTMAX:
        largest, start = tl.max(x), logits + tl.full((1, 1), 0, tl.int32)
        whole = sum_in_lanes(start, True, largest, GROUPS * MEMBERS, "exponentials")
        # As a scalar, the sum does not spread its layout, in which every thread has every score.
        scores = tl.div_rn(exp(x - largest), tl.sum(whole))
    else:
        scores = times_sigmoid(1.0, x)
    merits = scores if bias is None else scores + tl.load(bias + experts, mask=real, other=0.0)
    keys = tl.where(real, to_keys(merits, experts), NO_KEY)
    if TOP_GROUPS < GROUPS:
        by_group = tl.reshape(keys, (PADDED_GROUPS, PADDED_MEMBERS))
        keys = tl.reshape(_keep_best_groups(by_group, GROUPS, TOP_GROUPS), scores.shape)

    choices = tl.arange(0, PADDED_K)
    chosen, shares = tl.full((PADDED_K,), 0, tl.int32), tl.full((PADDED_K,), 0.0, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    for choice in range(top_k):
        best = tl.max(keys)
        score = tl.sum(tl.where(keys == best, scores, 0.0))  # has one term
        keys = tl.where(keys == best, NO_KEY, keys)
        chosen = tl.where(choices == choice, id_of(best), chosen)
        shares = tl.where(choices == choice, score, shares)
        total += score
    if NORMALIZE:
        shares = tl.div_rn(shares, total + 1e-20)
    shares *= scale
    if scales is not None:
        shares *= tl.load(scales + chosen)
    tl.store(ids + row * ids_stride + choices, chosen.to(tl.float32), mask=choices < top_k)
    tl.store(weights + row * weights_stride + choices, shares, mask=choices < top_k)


@kernel("out", "gate", "up", "width", "out_stride", "gate_stride", "up_stride")
def _clamped_gate(
    out: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    alpha: tl.tensor,
    bound: tl.tensor,
    out_stride: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask = (rows < live_rows(count, limit)) & (columns < width)
    gates = tl.load(gate + rows * gate_stride + columns, mask=mask)
    gates = tl.minimum(gates, bound, propagate_nan=KEEP_NAN)
    ups = tl.load(up + rows * up_stride + columns, mask=mask)
    ups = tl.maximum(tl.minimum(ups, bound, propagate_nan=KEEP_NAN), -bound, propagate_nan=KEEP_NAN)
    values = times_sigmoid(gates, multiply(gates, alpha)) * (ups + 1.0)
    tl.store(out + rows * out_stride + columns, narrow(values, out.dtype.element_ty), mask=mask)


@kernel("out", "parts", "width", "out_stride", "parts_stride")
def _combine(
    out: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    out_stride: tl.tensor,
    parts_stride: tl.tensor,
    weights_stride: tl.tensor,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    live = rows < live_rows(count, limit)
    mask = live & (columns < width)
    sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=4):
        part = tl.load(parts + rows * parts_stride + choice * width + columns, mask=mask)
        sums = tl.fma(tl.load(weights + rows * weights_stride + choice, mask=live), part, sums)
    sums, places = multiply(sums, scale), out + rows * out_stride + columns
    if ACCUMULATE:
        sums += tl.load(places, mask=mask)
    tl.store(places, sums, mask=mask)


def route(
    launcher: Launcher,
    ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    routing: Routing,
    rows: AnyRows = None,
    *,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> None:
    extent, members = launcher.extent(rows, ids), logits.shape[1] // routing.groups
    launcher.launch(
        _route,
        (extent.limit,),
        *(ids, weights, logits, bias, scales, *extent, routing.top_k, float(routing.scale)),
        *(ids.stride(0), weights.stride(0), logits.stride(0)),
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        MEMBERS=members,
        PADDED_GROUPS=power_of_two(routing.groups),
        PADDED_MEMBERS=power_of_two(members),
        PADDED_K=power_of_two(routing.top_k),
        SOFTMAX=routing.scoring == "softmax",
        NORMALIZE=routing.normalize,
        num_warps=1,
    )


def clamped_gate(
    launcher: Launcher,
    out: Tensor,
    gate: Tensor,
    up: Tensor,
    rows: AnyRows = None,
    *,
    alpha: float,
    limit: float,
) -> None:
    extent, width, held = launcher.extent(rows, out), out.shape[1], launcher.scratch_holds
    launcher.launch(
        _clamped_gate,
        (ceil_div(extent.limit, ROWS.value), ceil_div(width, COLUMNS.value)),
        *(out, gate, up, *extent, width, float(alpha), float(limit)),
        *(out.stride(0), gate.stride(0), up.stride(0)),
    )
    launcher.scratch_holds = held  # the sorted choices, which the next matmul needs too


def combine(
    launcher: Launcher,
    out: Tensor,
    parts: Tensor,
    weights: Tensor,
    rows: AnyRows = None,
    *,
    scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    extent, width = launcher.extent(rows, out), out.shape[1]
    launcher.launch(
        _combine,
        (ceil_div(extent.limit, ROWS.value), ceil_div(width, COLUMNS.value)),
        *(out, parts, weights, *extent, width, float(scale)),
        *(out.stride(0), parts.stride(0), weights.stride(0)),
        TOP_K=weights.shape[1],
        ACCUMULATE=accumulate,
    )
