"""Routing, the clamped gate and the combine: `cpu/compute/experts.h`, step for step.

Order: a softmax sums as a norm does. Experts are ranked by the keys of `ranking.py`. A row's chosen
scores are added best first, and its outputs are combined by one chain of FMAs in that order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from samebit.kernels.interface import Routing
from samebit.kernels.triton.elementary import KEEP_NAN, exp, times_sigmoid
from samebit.kernels.triton.language import INFINITY, inline, kernel, live_rows, multiply, narrow
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div
from samebit.kernels.triton.norms import sum_in_lanes
from samebit.kernels.triton.ranking import NO_KEY, id_of, logit_of, to_keys

ROWS = tl.constexpr(4)
COLUMNS = tl.constexpr(256)


class Router(NamedTuple):
    """All that a kernel knows of a `Routing` when it is compiled."""

    groups: int
    top_groups: int
    members: int  # of a group
    top_k: int
    softmax: bool
    normalize: bool
    epsilon: float


def router_of(routing: Routing, num_experts: int) -> Router:
    sizes = (routing.groups, routing.top_groups, num_experts // routing.groups, routing.top_k)
    return Router(*sizes, routing.scoring == "softmax", routing.normalize, routing.epsilon)


@inline
def _keep_best_groups(keys: tl.tensor, ROUTER: tl.constexpr) -> tl.tensor:
    """`keys` is [rows, groups, members], padded with NO_KEY."""
    best = tl.max(keys, 2)
    second = tl.max(tl.where(keys == best[:, :, None], NO_KEY, keys), 2)
    groups = tl.arange(0, keys.shape[1])[None, :]
    merits = to_keys(logit_of(best) + logit_of(second), groups)
    merits = tl.where(groups < ROUTER.groups, merits, NO_KEY)
    num_better = tl.sum((merits[:, None, :] > merits[:, :, None]).to(tl.int32), 2)
    return tl.where(num_better[:, :, None] < ROUTER.top_groups, keys, NO_KEY)


@inline
def route_rows(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    live: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    scale: tl.tensor,
    ROUTER: tl.constexpr,
) -> None:
    """`ids`, `weights` and `logits` are [height, 1], and point to rows."""
    HEIGHT: tl.constexpr = logits.shape[0]
    GROUPS: tl.constexpr = triton.next_power_of_2(ROUTER.groups)
    MEMBERS: tl.constexpr = triton.next_power_of_2(ROUTER.members)
    lanes = tl.arange(0, GROUPS * MEMBERS)[None, :]
    groups, members = lanes // MEMBERS, lanes % MEMBERS
    experts = groups * ROUTER.members + members
    real = (groups < ROUTER.groups) & (members < ROUTER.members)
    x = tl.load(logits + experts, mask=live & real, other=-INFINITY)
    if ROUTER.softmax:
        largest = tl.max(x, 1, keep_dims=True)
        whole = sum_in_lanes(logits, live, largest, ROUTER.groups * ROUTER.members, "exponentials")
        scores = tl.div_rn(exp(x - largest), whole)
    else:
        scores = times_sigmoid(1.0, x)
    merits = scores if bias is None else scores + tl.load(bias + experts, mask=real, other=0.0)
    keys = tl.where(real, to_keys(merits, experts), NO_KEY)
    if ROUTER.top_groups < ROUTER.groups:
        by_group = tl.reshape(keys, (HEIGHT, GROUPS, MEMBERS))
        keys = tl.reshape(_keep_best_groups(by_group, ROUTER), scores.shape)

    choices = tl.arange(0, triton.next_power_of_2(ROUTER.top_k))[None, :]
    chosen = tl.full((HEIGHT, choices.shape[1]), 0, tl.int32)
    shares, total = tl.full(chosen.shape, 0.0, tl.float32), tl.full((HEIGHT, 1), 0.0, tl.float32)
    for choice in range(ROUTER.top_k):
        best = tl.max(keys, 1, keep_dims=True)
        score = tl.sum(tl.where(keys == best, scores, 0.0), 1, keep_dims=True)  # has one term
        keys = tl.where(keys == best, NO_KEY, keys)
        chosen = tl.where(choices == choice, id_of(best), chosen)
        shares = tl.where(choices == choice, score, shares)
        total += score
    if ROUTER.normalize:
        shares = tl.div_rn(shares, total + ROUTER.epsilon)
    shares *= scale
    if scales is not None:
        shares *= tl.load(scales + chosen)
    tl.store(ids + choices, chosen.to(tl.float32), mask=live & (choices < ROUTER.top_k))
    tl.store(weights + choices, shares, mask=live & (choices < ROUTER.top_k))


@kernel()
def _route(
    ids: tl.tensor,
    weights: tl.tensor,
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    scale: tl.tensor,
    ids_stride: tl.tensor,
    weights_stride: tl.tensor,
    logits_stride: tl.tensor,
    ROUTER: tl.constexpr,
) -> None:
    """A program is one warp, and routes one row."""
    row = tl.program_id(0).to(tl.int64) + tl.full((1, 1), 0, tl.int64)
    ids, weights = ids + row * ids_stride, weights + row * weights_stride
    live = row < live_rows(count, limit)
    route_rows(ids, weights, logits + row * logits_stride, live, bias, scales, scale, ROUTER)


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


@inline
def combine_rows(
    out: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    live: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    TOP_K: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """`out`, `parts` and `weights` are [height, 1], and point to rows. `columns` is [1, n]."""
    mask = live & (columns < width)
    sums = tl.full(mask.shape, 0.0, tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=4):
        part = tl.load(parts + choice * width + columns, mask=mask)
        sums = tl.fma(tl.load(weights + choice, mask=live), part, sums)
    sums = multiply(sums, scale)
    if ACCUMULATE:
        sums += tl.load(out + columns, mask=mask)
    tl.store(out + columns, sums, mask=mask)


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
    out, parts = out + rows * out_stride, parts + rows * parts_stride
    weights, live = weights + rows * weights_stride, rows < live_rows(count, limit)
    combine_rows(out, parts, weights, live, columns, width, scale, TOP_K, ACCUMULATE)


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
    extent = launcher.extent(rows, ids)
    launcher.launch(
        _route,
        (extent.limit,),
        *(ids, weights, logits, bias, scales, *extent, float(routing.scale)),
        *(ids.stride(0), weights.stride(0), logits.stride(0)),
        ROUTER=router_of(routing, logits.shape[1]),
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
