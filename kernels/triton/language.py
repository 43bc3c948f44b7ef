"""How kernels are declared, and the arithmetic that several of them share."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from samebit.kernels.triton.flushing import FlushingKernel

Kernel = Any

# Triton settles this for its own library when it is first imported, so it cannot change later.
INTERPRETED = tl.constexpr(not isinstance(tl.sum, triton.JITFunction))
INFINITY = tl.constexpr(float("inf"))


def kernel(*aligned: str) -> Callable[[Callable[..., None]], Kernel]:
    """Declare a kernel whose binary follows the alignment of the named arguments, and no others.

    Left to itself, Triton compiles another binary for every pointer or integer that is a multiple
    of 16. Vector loads need that, so name those arguments that do not follow the batch.
    """

    def declare(function: Callable[..., None]) -> Kernel:
        parameters = inspect.signature(function).parameters
        plain = [
            name
            for name, parameter in parameters.items()
            if name not in aligned and parameter.annotation is not tl.constexpr
        ]
        return (triton.jit if INTERPRETED else FlushingKernel)(function, do_not_specialize=plain)

    return declare


def inline(function: Callable[..., Any]) -> Kernel:
    """Declare a function that kernels call."""
    declared = triton.jit(function)
    # Called through its wrapper, the interpreter would patch all of Triton again for each call.
    return declared.rewrite() if INTERPRETED else declared


@inline
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@inline
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds to DTYPE as the CPU does, which flushes a denormal before it becomes bfloat16."""
    if x.dtype == tl.float32 and tl.bfloat16 == DTYPE:
        x = multiply(x, 1.0)
    return round_to(x, DTYPE)


@inline
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to nearest even, which the interpreter's own cast to bfloat16 does not."""
    if INTERPRETED and x.dtype == tl.float32 and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(DTYPE)
    return rounded


@inline
def flush(x: tl.tensor) -> tl.tensor:
    """Denormals and -0 become +0. Arithmetic flushes by itself, but a cast to bits does not."""
    return tl.where(tl.abs(x) < 2.0**-126, 0.0, x)


@inline
def multiply(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns a product that is never fused with a later sum. To fuse one, write `tl.fma`.

    Triton 3.6's assembler for Blackwell fuses some plain products, whatever it is told.
    """
    if INTERPRETED:
        product = a * b
    else:
        product = tl.inline_asm_elementwise(
            "mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, is_pure=True, pack=1
        )
    return product


@inline
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b` in float32: on tensor cores for 16-bit types, by IEEE FMAs for float32."""
    # For one column, Triton 3.6 reads the tensor cores' sums from the wrong registers.
    tl.static_assert(a.dtype == tl.float32 or b.shape[-1] > 1, "a dot needs two columns or more")
    return tl.dot(a, b, total, input_precision="ieee")


@inline
def live_rows(count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Returns how many of a launch's `limit` rows are real: see `Extent`."""
    return tl.minimum(tl.load(count), limit)


@inline
def load_float(field: tl.tensor) -> tl.tensor:
    """Loads a float32 field of an int32 table: see `Launcher.table`."""
    return tl.load(field).to(tl.float32, bitcast=True)
