"""Norms, with the CPU's order of sums, which no layout of a tensor can change.

Order: element i is added to lane i % 16 from left to right. Lane i then meets lane i + 8, i + 4,
i + 2 and i + 1. A layer norm takes the mean first, then the squares of the differences. A norm is
((x - mean) * (1 / sqrt(variance + eps))) * weight + bias, and rounds once more to fit `out`.
"""

import triton
import triton.language as tl

from samebit.kernels.interface import Norm
from samebit.kernels.triton.elementary import exp
from samebit.kernels.triton.language import inline, kernel, live_rows, multiply, narrow
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor, ceil_div, power_of_two

LANES = tl.constexpr(16)


@inline
def sum_lanes(sums: tl.tensor) -> tl.tensor:
    """Sums [height, 16] to [height, 1], in the order of the CPU's tree."""
    # Reshaping would be shorter, but its layout spreads, and each thread then holds a whole row.
    lanes = tl.broadcast_to(tl.arange(0, LANES)[None, :], sums.shape)
    for level in tl.static_range(1, 5):
        sums += tl.gather(sums, lanes ^ (LANES >> level), 1)
    return tl.max(sums, 1, keep_dims=True)


@inline
def sum_in_lanes(
    starts: tl.tensor, live: tl.tensor, shift: tl.tensor, width: tl.tensor, TERMS: tl.constexpr
) -> tl.tensor:
    """Sum the "values", "squares" or "exponentials" of x - shift. Rows are [height, 1] here."""
    HEIGHT: tl.constexpr = starts.shape[0]
    lanes = tl.arange(0, LANES)[None, :]
    sums = tl.full((HEIGHT, LANES), 0.0, tl.float32)
    # Unrolled, so that the loads run ahead of the chain of additions. That many exponentials would
    # take minutes to compile.
    UNROLL: tl.constexpr = 1 if TERMS == "exponentials" else 32
    for first in tl.range(0, width, LANES, loop_unroll_factor=UNROLL):
        inside = first + lanes < width
        x = tl.load(starts + first + lanes, mask=inside & live, other=0.0) - shift
        x = tl.where(inside, exp(x) if TERMS == "exponentials" else x, 0.0)
        sums = tl.fma(x, x, sums) if TERMS == "squares" else sums + x
    return sum_lanes(sums)


@inline
def mean_and_scale(
    starts: tl.tensor, live: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, CENTER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row's mean, and the factor that norms the row."""
    mean = tl.full(starts.shape, 0.0, tl.float32)
    if CENTER:
        mean = tl.div_rn(sum_in_lanes(starts, live, mean, WIDTH, "values"), WIDTH + 0.0)
    variance = tl.div_rn(sum_in_lanes(starts, live, mean, WIDTH, "squares"), WIDTH + 0.0)
    return mean, tl.div_rn(1.0, tl.sqrt_rn(variance + eps))


@inline
def rescale(
    x: tl.tensor,
    mean: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    x = multiply((x - mean) * scale, tl.load(weight + columns, mask=inside, other=0.0))
    if bias is not None:
        x += tl.load(bias + columns, mask=inside, other=0.0)
    return x


@inline
def norm_rows(
    out: tl.tensor,
    x: tl.tensor,
    live: tl.tensor,
    norm: tl.tuple,
    WIDTH: tl.constexpr,
    CENTER: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """`out` and `x` are [height, 1], and point to rows. `norm` is the weight, bias and epsilon."""
    weight, bias, eps = norm
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    mask = live & (columns < WIDTH)
    values = tl.load(x + columns, mask=mask, other=0.0)
    mean, scale = mean_and_scale(x, live, eps, WIDTH, CENTER)
    values = rescale(values, mean, scale, weight, bias, columns, columns < WIDTH)
    if ACCUMULATE:
        values += tl.load(out + columns, mask=mask)
    tl.debug_barrier()  # `out` may be `x`, which every warp reads in full
    tl.store(out + columns, narrow(values, out.dtype.element_ty), mask=mask)


@kernel("out", "x", "weight", "bias", "out_stride", "x_stride")
def _norm(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    num_groups: tl.tensor,
    eps: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    CENTER: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """A program takes HEIGHT groups of WIDTH columns."""
    groups = (tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    rows, first_columns = (groups // num_groups).to(tl.int64), groups % num_groups * WIDTH
    live = rows < live_rows(count, limit)
    out, x = out + rows * out_stride + first_columns, x + rows * x_stride + first_columns
    norm_rows(out, x, live, (weight, bias, eps), WIDTH, CENTER, ACCUMULATE)


def norm(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    norm: Norm,
    rows: AnyRows = None,
    *,
    accumulate: bool = False,
) -> None:
    extent, width = launcher.extent(rows, out), norm.weight.shape[0]
    num_groups, height = x.shape[1] // width, min(max(1024 // power_of_two(width), 1), 32)
    launcher.launch(
        _norm,
        (ceil_div(extent.limit * num_groups, height),),
        *(out, x, norm.weight, norm.bias, *extent, num_groups, float(norm.eps)),
        *(out.stride(0), x.stride(0)),
        WIDTH=width,
        HEIGHT=height,
        CENTER=norm.kind == "layer",
        ACCUMULATE=accumulate,
        num_warps=warps_for(width),
        maxnreg=128,  # what 16 warps can have; told no limit, ptxas spills to stay within 32
    )


def warps_for(width: int) -> int:
    """Returns enough warps to hold a row of that width in registers."""
    return min(max(power_of_two(width) // 1024, 4), 16)
