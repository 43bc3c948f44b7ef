"""Runs a mixture's small ops in fewer launches, since in a decode step a launch outlasts its work.

A program owns a few rows and takes them through each op in turn, with a barrier between the ops.
Every op still writes its own buffer with its own code, so no bit changes.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import triton
import triton.language as tl

from samebit.kernels.interface import Norm, Routing
from samebit.kernels.triton.experts import combine_rows, route_rows, router_of
from samebit.kernels.triton.grouped import dense_sums
from samebit.kernels.triton.language import kernel, live_rows
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div, power_of_two
from samebit.kernels.triton.matmul import DenseMatrix, epilogue
from samebit.kernels.triton.norms import norm_rows, warps_for

Call = Callable[[], None]

MOST_ROWS = 512  # a larger step fills the GPU with each op by itself
ROUTED_ROWS = tl.constexpr(4)  # in a program
TILE_ROWS = tl.constexpr(16)  # the fewest that the tensor cores take
# One processor reads the whole router, and holds its rows in registers.
MOST_ROUTER_BYTES, MOST_EXPERTS, MOST_ROUTED_WIDTH = 512 << 10, 128, 4096
_MERGED_OPS = ("combine", "norm", "linear", "route")


@kernel("out", "normed", "parts", "weight", "bias", "out_stride", "normed_stride", "parts_stride")
def _combine_and_norm(
    out: tl.tensor,
    normed: tl.tensor,
    parts: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    out_stride: tl.tensor,
    normed_stride: tl.tensor,
    parts_stride: tl.tensor,
    shares_stride: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    CENTER: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) + tl.full((1, 1), 0, tl.int64)
    live, columns = row < live_rows(count, limit), tl.arange(0, triton.next_power_of_2(WIDTH))
    out, parts = out + row * out_stride, parts + row * parts_stride
    shares += row * shares_stride
    combine_rows(out, parts, shares, live, columns[None, :], WIDTH, scale, TOP_K, ACCUMULATE)
    tl.debug_barrier()
    norm_rows(normed + row * normed_stride, out, live, (weight, bias, eps), WIDTH, CENTER, False)


@kernel(
    *("logits", "normed", "x", "weight", "norm_bias", "matrix"),
    *("logits_stride", "normed_stride", "x_stride", "matrix_stride"),
)
def _norm_and_route(
    ids: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    normed: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    norm_bias: tl.tensor,
    matrix: tl.tensor,
    logit_bias: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    ids_stride: tl.tensor,
    shares_stride: tl.tensor,
    logits_stride: tl.tensor,
    normed_stride: tl.tensor,
    x_stride: tl.tensor,
    matrix_stride: tl.tensor,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROUTER: tl.constexpr,
) -> None:
    EXPERTS: tl.constexpr = ROUTER.groups * ROUTER.members
    first_row = tl.program_id(0).to(tl.int64) * ROUTED_ROWS
    end = tl.minimum(first_row + ROUTED_ROWS, live_rows(count, limit))
    if first_row >= end:
        return
    rows = first_row + tl.arange(0, ROUTED_ROWS)[:, None]
    norm, live = (weight, norm_bias, eps), rows < end
    norm_rows(normed + rows * normed_stride, x + rows * x_stride, live, norm, WIDTH, CENTER, False)
    tl.debug_barrier()

    tile = first_row + tl.arange(0, TILE_ROWS)
    inputs = normed + tl.minimum(tile, end - 1) * normed_stride
    sums = dense_sums(inputs, matrix, (0, EXPERTS, WIDTH, matrix_stride), COLUMNS, 64, 6, False)
    epilogue(
        sums,
        tile[:, None],
        tile[:, None] < end,
        tl.full((), 0, tl.int32),
        logits,
        logits_stride,
        None,
        logit_bias,
        EXPERTS,
        1.0,
        "identity",
        False,
        False,
    )
    tl.debug_barrier()

    ids, shares = ids + rows * ids_stride, shares + rows * shares_stride
    route_rows(ids, shares, logits + rows * logits_stride, live, bias, scales, scale, ROUTER)


def combine_and_norm(
    launcher: Launcher,
    out: Tensor,
    normed: Tensor,
    parts: Tensor,
    weights: Tensor,
    norm: Norm,
    rows: AnyRows,
    scale: float,
    accumulate: bool,
) -> None:
    """Runs `combine` into `out`, and then `norm` from there into `normed`."""
    extent, width = launcher.extent(rows, out), out.shape[1]
    launcher.launch(
        _combine_and_norm,
        (extent.limit,),
        *(out, normed, parts, weights, norm.weight, norm.bias, *extent),
        *(float(scale), float(norm.eps), *(x.stride(0) for x in (out, normed, parts, weights))),
        WIDTH=width,
        TOP_K=weights.shape[1],
        CENTER=norm.kind == "layer",
        ACCUMULATE=accumulate,
        num_warps=warps_for(4 * width),  # four parts are loaded at once
    )


def norm_and_route(
    launcher: Launcher,
    ids: Tensor,
    weights: Tensor,
    logits: Tensor,
    normed: Tensor,
    x: Tensor,
    norm: Norm,
    matrix: DenseMatrix,
    logit_bias: Tensor | None,
    routing: Routing,
    bias: Tensor | None,
    scales: Tensor | None,
    rows: AnyRows,
) -> None:
    """Runs `norm` into `normed`, `linear` from there into `logits`, and then `route`."""
    extent, buffers = launcher.extent(rows, ids), (ids, weights, logits, normed, x)
    launcher.launch(
        _norm_and_route,
        (ceil_div(extent.limit, ROUTED_ROWS.value),),
        *(*buffers, norm.weight, norm.bias, matrix.weights, logit_bias, bias, scales, *extent),
        *(float(norm.eps), float(routing.scale)),
        *(buffer.stride(0) for buffer in (*buffers, matrix.weights)),
        WIDTH=x.shape[1],
        CENTER=norm.kind == "layer",
        COLUMNS=max(power_of_two(matrix.num_sums), 16),
        ROUTER=router_of(routing, matrix.num_sums),
        num_warps=8,
        maxnreg=255,
    )


def merge(backend: Any, calls: Sequence[Call]) -> Sequence[Call]:
    ops, merged, start = [_read(call) for call in calls], [], 0
    while start < len(calls):
        match ops[start : start + 3]:
            case [("combine", combine), ("norm", norm), *_] if _can_norm(combine, norm):
                rows, count = norm.rows, 2
                together = partial(
                    backend.combine_and_norm,
                    *(combine.out, norm.out, combine.parts, combine.weights, norm.norm, rows),
                    *(combine.scale, combine.accumulate),
                )
            case [("norm", norm), ("linear", router), ("route", route)] if _can_route(
                norm, router, route
            ):
                rows, count = norm.rows, 3
                together = partial(
                    backend.norm_and_route,
                    *(route.ids, route.weights, route.logits, norm.out, norm.x, norm.norm),
                    *(router.matrix, router.bias, route.routing, route.bias, route.scales, rows),
                )
            case _:
                merged.append(calls[start])
                start += 1
                continue
        merged.append(partial(_run, rows, together, calls[start : start + count]))
        start += count
    return merged


def _run(rows: AnyRows, together: Call, separately: Sequence[Call]) -> None:
    for call in [together] if rows.bucket <= MOST_ROWS else separately:
        call()


def _read(call: Call) -> tuple[str, Any]:
    """Returns the name of the op that a call makes, and all its arguments by name."""
    if not isinstance(call, partial) or call.func.__name__ not in _MERGED_OPS:
        return "", None
    given = inspect.signature(call.func).bind(*call.args, **call.keywords)
    given.apply_defaults()
    return call.func.__name__, SimpleNamespace(**given.arguments)


def _can_norm(combine: Any, norm: Any) -> bool:
    return _is_plain(norm) and combine.rows is norm.rows and _is_same(combine.out, norm.x)


def _can_route(norm: Any, router: Any, route: Any) -> bool:
    matrix = router.matrix
    return (
        _is_plain(norm)
        and norm.rows is router.rows is route.rows
        and _is_same(norm.out, router.x)
        and _is_same(router.out, route.logits)
        and (router.activation, router.scale, router.accumulate) == ("identity", 1, False)
        and isinstance(matrix, DenseMatrix)
        and not matrix.gated
        and matrix.weights.element_size() == 2
        and matrix.weights.nbytes <= MOST_ROUTER_BYTES
        and matrix.num_sums <= MOST_EXPERTS
        and matrix.in_features <= MOST_ROUTED_WIDTH
    )


def _is_plain(norm: Any) -> bool:
    """Returns whether the call norms whole rows of a step, and adds the result to nothing."""
    return (
        norm.rows is not None and len(norm.norm.weight) == norm.x.shape[1] and not norm.accumulate
    )


def _is_same(a: Tensor, b: Tensor) -> bool:
    return bool((a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride()))
