"""The ops that take either kind of matrix. Each hands its work to the module of that kind."""

from types import ModuleType

from samebit.kernels import block_formats
from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation, Matrix
from samebit.kernels.triton import matmul, quantized
from samebit.kernels.triton.launcher import AnyRows, Launcher, Tensor
from samebit.kernels.triton.tiles import Tile


def _module_of(matrix: Matrix) -> ModuleType:
    return matmul if isinstance(matrix, matmul.DenseMatrix) else quantized


def matrix(
    launcher: Launcher,
    out_features: int,
    in_features: int,
    gated: bool = False,
    format: str | None = None,
    column_order: HostArray | None = None,
) -> Matrix:
    if format is not None and format != "F32_32":
        return quantized.matrix(launcher, out_features, in_features, gated, format, column_order)
    if column_order is not None:
        raise ValueError("only a matrix of integers or FP8 can have a column order")
    return matmul.matrix(launcher, out_features, in_features, gated, format)


def write_matrix(launcher: Launcher, matrix: Matrix, first_row: int, values: HostArray) -> None:
    _module_of(matrix).write_matrix(launcher, matrix, first_row, values)


def quantize(launcher: Launcher, values: HostArray, format: str) -> HostArray:
    """Runs in NumPy, as a GPU's host may lack the CPU library."""
    return block_formats.quantize(values, format)


def embed(
    launcher: Launcher,
    out: Tensor,
    table: Matrix,
    ids: Tensor,
    rows: AnyRows = None,
    *,
    first_id: int = 0,
    accumulate: bool = False,
) -> None:
    _module_of(table).embed(
        launcher, out, table, ids, rows, first_id=first_id, accumulate=accumulate
    )


def linear(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    matrix: Matrix,
    rows: AnyRows = None,
    *,
    bias: Tensor | None = None,
    activation: Activation = "identity",
    scale: float = 1.0,
    accumulate: bool = False,
    tile: Tile | None = None,
) -> None:
    """`tile` overrides the table's choice, for the checks that it changes no bit."""
    epilogue = {"bias": bias, "activation": activation, "scale": scale, "accumulate": accumulate}
    _module_of(matrix).linear(launcher, out, x, matrix, rows, tile=tile, **epilogue)
