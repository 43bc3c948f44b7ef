"""Weights, the matmul with its fused epilogue, and embedding lookups.

Order: K is cut into segments by its length alone. Within a segment, K tiles are accumulated in
order in float32, from zero. The segments' sums are then added left to right, whether one program
made them all or each had its own. Bias, activation, gate and residual follow in float32, and the
only rounding is the store.
"""

from dataclasses import dataclass

import torch
import triton.language as tl

from samebit.kernels.dtypes import HostArray
from samebit.kernels.interface import Activation
from samebit.kernels.triton.language import (
    dot,
    inline,
    kernel,
    live_rows,
    narrow,
    sigmoid,
    tanh,
    widen,
)
from samebit.kernels.triton.ops import AnyRows, Ops, Tensor, ceil_div
from samebit.kernels.triton.tiles import Plan, TileTable, tile_table

PANEL = tl.constexpr(32)  # weight rows whose K tiles lie together, so that DRAM reads are long
ROW_TILES_PER_BAND = tl.constexpr(8)  # programs sweep such a band, which keeps its rows in L2
UPLOAD_BYTES = 16 << 20


@dataclass(frozen=True)
class PackedMatrix:
    """Gate and up rows alternate, so both factors of an output end up in one thread."""

    panels: Tensor  # [rows / PANEL, K tiles, PANEL, depth], padded to whole tiles with zeros
    num_rows: int  # of weights, so twice the outputs if gated
    in_features: int
    gated: bool


@inline
def _weight_offsets(rows: tl.tensor, num_tiles: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Where each weight row's first K tile starts. The next is PANEL * DEPTH further on."""
    return ((rows // PANEL).to(tl.int64) * num_tiles * PANEL + rows % PANEL) * DEPTH


@inline
def _cleared(total: tl.tensor) -> tl.tensor:
    """Zeros, for restarting a `dot`'s total inside an `if`.

    Triton would hoist plain zeros into a select that reads the total in every iteration, and on
    Hopper that makes each MMA wait for the last. LLVM, which comes later, sees that this is 0.
    """
    return tl.where(tl.abs(total) < 0.0, total, 0.0)


@inline
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x * sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0.0, 0.0, x)
    elif ACTIVATION == "tanh":
        x = tanh(x)
    return x


@inline
def _halves(x: tl.tensor) -> tuple[tl.tensor, ...]:
    left, right = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
    return left, right


@inline
def _finish(
    sums: tl.tensor,
    out_rows: tl.tensor,
    live: tl.tensor,
    bias: tl.tensor,
    column_tile: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = sums.shape[1] // (2 if GATED else 1)
    columns = column_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    inside = columns < width
    if GATED:
        sums, up = tl.split(tl.reshape(sums, (sums.shape[0], OUTPUTS, 2)))
    if bias is not None:
        sums += tl.load(bias + columns, mask=inside)[None, :]
        if GATED:
            up += tl.load(bias + width + columns, mask=inside)[None, :]
    sums = _activate(sums, ACTIVATION)
    if GATED:
        sums *= up
    places = out_rows[:, None] + columns[None, :]
    mask = live[:, None] & inside[None, :]
    if ACCUMULATE:
        sums += tl.load(places, mask=mask)
    tl.store(places, narrow(sums, places.dtype.element_ty), mask=mask)


@kernel("out", "x", "panels", "bias", "width", "in_features", "out_stride", "x_stride")
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    panels: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    in_features: tl.tensor,
    segment_tiles: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    FOLD: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """With FOLD, a program sums every segment. Else segment s goes to `out[s * limit + row]`."""
    num_weight_rows = width * (2 if GATED else 1)
    band_size = ROW_TILES_PER_BAND * ((num_weight_rows + COLUMNS - 1) // COLUMNS)
    band_start = tl.program_id(0) // band_size * ROW_TILES_PER_BAND
    band_height = tl.minimum((limit + ROWS - 1) // ROWS - band_start, ROW_TILES_PER_BAND)
    first_row = (band_start + tl.program_id(0) % band_size % band_height) * ROWS
    column_tile = tl.program_id(0) % band_size // band_height
    num_rows = live_rows(count, limit)
    if first_row >= num_rows:
        return

    num_tiles = (in_features + DEPTH - 1) // DEPTH
    first_tile = tl.program_id(1) * segment_tiles
    end_tile = num_tiles if FOLD else tl.minimum(first_tile + segment_tiles, num_tiles)
    rows = first_row + tl.arange(0, ROWS)
    live = rows < num_rows
    depths = tl.arange(0, DEPTH)
    inputs = x + rows.to(tl.int64)[:, None] * x_stride + depths[None, :]
    weights = panels + _weight_offsets(column_tile * COLUMNS, num_tiles, DEPTH)
    weights += _weight_offsets(tl.arange(0, COLUMNS), num_tiles, DEPTH)[None, :] + depths[:, None]

    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    segment = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    segment_end = segment_tiles
    # One flat loop, so that the loads' pipeline does not drain between segments.
    for tile in range(first_tile, end_tile):
        mask = live[:, None]
        if RAGGED:
            mask = mask & (depths[None, :] < in_features - tile * DEPTH)
        a = tl.load(inputs + tile * DEPTH, mask=mask, other=0.0)
        segment = dot(a, tl.load(weights + tile * (PANEL * DEPTH)), segment)
        if FOLD:  # noqa: SIM102 (the outer test is made at compile time)
            if tile + 1 == segment_end:
                total += segment
                segment = _cleared(segment)
                segment_end = tl.minimum(segment_end + segment_tiles, num_tiles)
    out_rows = out + (tl.program_id(1) * limit + rows).to(tl.int64) * out_stride
    sums = total if FOLD else segment
    # In strips, so that the residual and the activation's temporaries fit beside the sums.
    strips = (sums,)
    if COLUMNS >= 128:
        strips = _halves(sums)
    if COLUMNS >= 256:
        strips = _halves(strips[0]) + _halves(strips[1])  # type: ignore[misc]
    for i in tl.static_range(len(strips)):
        strip = len(strips) * column_tile + i
        _finish(strips[i], out_rows, live, bias, strip, width, ACTIVATION, GATED, ACCUMULATE)


@kernel("out", "partials", "bias", "width", "out_stride")
def _fold_segments(
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    NUM_SEGMENTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    live = rows < live_rows(count, limit)
    num_sums = width * (2 if GATED else 1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mask = live[:, None] & (columns < num_sums)[None, :]
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for segment in tl.static_range(NUM_SEGMENTS):
        starts = (segment * limit + rows) * num_sums
        total += tl.load(partials + starts[:, None] + columns[None, :], mask=mask, other=0.0)
    out_rows = out + rows.to(tl.int64) * out_stride
    _finish(total, out_rows, live, bias, tl.program_id(0), width, ACTIVATION, GATED, ACCUMULATE)


@kernel("out", "panels", "width", "out_stride")
def _embed(
    out: tl.tensor,
    panels: tl.tensor,
    ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    first_id: tl.tensor,
    num_ids: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < live_rows(count, limit)
    indices = tl.load(ids + rows, mask=live, other=0) - first_id
    live &= (indices >= 0) & (indices < num_ids)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = live[:, None] & (columns < width)[None, :]
    starts = _weight_offsets(indices, (width + DEPTH - 1) // DEPTH, DEPTH)
    offsets = columns // DEPTH * (PANEL * DEPTH) + columns % DEPTH
    values = widen(tl.load(panels + starts[:, None] + offsets[None, :], mask=mask))
    places = out + rows.to(tl.int64)[:, None] * out_stride + columns[None, :]
    if ACCUMULATE:
        values += tl.load(places, mask=mask)
    tl.store(places, values, mask=mask)


class MatmulOps(Ops):
    @property
    def tiles(self) -> TileTable:
        return tile_table(self.device.capability, self.dtype)

    def matrix(self, out_features: int, in_features: int, gated: bool = False) -> PackedMatrix:
        num_rows, depth = out_features * (2 if gated else 1), self.tiles.depth
        widest = max(tile.columns for tile in self.tiles.tiles)
        num_panels = ceil_div(num_rows, widest) * widest // PANEL.value
        shape = (num_panels, ceil_div(in_features, depth), PANEL.value, depth)
        return PackedMatrix(self.zeros(shape, self.dtype), num_rows, in_features, gated)

    def write_matrix(self, matrix: PackedMatrix, first_row: int, values: HostArray) -> None:
        if not 0 <= first_row <= matrix.num_rows - len(values):
            raise ValueError(
                f"{len(values)} rows from row {first_row} do not fit a matrix of {matrix.num_rows}"
            )
        _, num_tiles, panel, depth = matrix.panels.shape
        step = max(1, UPLOAD_BYTES // (matrix.in_features * values.itemsize))
        for start in range(0, len(values), step):
            slab = values[start : start + step]
            padded = self.zeros((len(slab), num_tiles * depth), self.dtype)
            self.upload(padded[:, : matrix.in_features], slab)
            rows = torch.arange(len(slab), device=self.device.place) + (first_row + start)
            if matrix.gated:
                half = matrix.num_rows // 2
                rows = rows % half * 2 + rows // half
            matrix.panels[rows // panel, :, rows % panel] = padded.view(-1, num_tiles, depth)

    def embed(
        self,
        out: Tensor,
        table: PackedMatrix,
        ids: Tensor,
        rows: AnyRows = None,
        *,
        first_id: int = 0,
        accumulate: bool = False,
    ) -> None:
        extent = self._extent(rows, out)
        if table.num_rows == 0:
            return
        grid = (ceil_div(extent.limit, 8), ceil_div(table.in_features, 256))
        sizes = (first_id, table.num_rows, table.in_features, out.stride(0))
        options = {"ROWS": 8, "COLUMNS": 256, "DEPTH": self.tiles.depth, "ACCUMULATE": accumulate}
        self._launch(_embed, grid, out, table.panels, ids, *extent, *sizes, **options)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: PackedMatrix,
        rows: AnyRows = None,
        *,
        bias: Tensor | None = None,
        activation: Activation = "identity",
        accumulate: bool = False,
        plan: Plan | None = None,
    ) -> None:
        """`plan` overrides the table's choice, for the checks that it changes no bit."""
        count, limit = self._extent(rows, out)
        num_sums, in_features, tiles = matrix.num_rows, matrix.in_features, self.tiles
        if limit == 0 or num_sums == 0:
            return
        aligned = _is_aligned(out) and _is_aligned(x) and in_features % tiles.depth == 0
        scratch_bytes = self.device.scratch_bytes
        tile, split = plan or tiles.plan(limit, num_sums, in_features, scratch_bytes, aligned)
        num_segments, segment_tiles = tiles.segments(in_features)
        width = num_sums // (2 if matrix.gated else 1)
        epilogue = {"ACTIVATION": activation, "GATED": matrix.gated, "ACCUMULATE": accumulate}
        target = self._borrow((num_segments * limit, num_sums), torch.float32) if split else out
        programs = ceil_div(limit, tile.rows) * ceil_div(num_sums, tile.columns)
        self._launch(
            _matmul,
            (programs, num_segments if split else 1),
            *(target, x, matrix.panels, None if split else bias, count, limit),
            *(num_sums if split else width, in_features, segment_tiles),
            *(target.stride(0), x.stride(0)),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tiles.depth,
            RAGGED=in_features % tiles.depth != 0,
            FOLD=num_segments > 1 and not split,
            **(
                {"ACTIVATION": "identity", "GATED": False, "ACCUMULATE": False}
                if split
                else epilogue
            ),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        if split:
            grid = (ceil_div(num_sums, 256), ceil_div(limit, 4))
            args = (out, target, bias, count, limit, width, out.stride(0), num_segments)
            self._launch(_fold_segments, grid, *args, ROWS=4, COLUMNS=256, **epilogue)


def _is_aligned(x: Tensor) -> bool:
    return not (x.shape[1] % 16 or x.stride(0) % 16 or x.data_ptr() % 16)
