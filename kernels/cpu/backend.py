"""The op interface on NumPy buffers. The arithmetic and the checks are in the native module."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.cpu import _native
from samebit.kernels.dtypes import NUMPY_TYPES, DType, FloatType, HostArray, convert
from samebit.kernels.interface import (
    Activation,
    Arithmetic,
    Attention,
    Batch,
    Buffer,
    Communicator,
    Draws,
    KVCache,
    LowRank,
    Matrix,
    MatrixGroup,
    Norm,
    Penalties,
    PoolMode,
    Routing,
    RowActivation,
    Rows,
    Segments,
    StateHeads,
    arithmetic_for,
)

# The interface's `Buffer`, which here is always a NumPy array.
Array = Any


def available_isas() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU can run, the fastest first."""
    return tuple(_native.available_isas())


def _with_whole_rows(values: HostArray) -> HostArray:
    return values if values.strides[-1:] == (values.itemsize,) else np.ascontiguousarray(values)


class CpuBackend:
    pipeline_depth = 1

    def __init__(
        self,
        dtype: FloatType,
        *,
        num_threads: int,
        isa: str | None = None,
        arithmetic: Arithmetic = "cpu",
        communicator: Communicator | None = None,
    ) -> None:
        isa = available_isas()[0] if isa is None else isa
        self.dtype, self._isa = dtype, isa
        self.cpu_isa: str | None = isa
        self.arithmetic = arithmetic_for(dtype, arithmetic)
        self.name: str = self.arithmetic
        self._device = _native.Device(dtype, num_threads, isa, self.arithmetic)
        self._communicator = communicator
        if communicator and communicator.shared_memory is not None:
            memory = communicator.shared_memory
            self._device.share_memory(memory, communicator.rank, communicator.size)
        self._recorded: list[Callable[[], None]] | None = None

    # Memory

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        element = NUMPY_TYPES[dtype]
        # Tables of ids are written sparsely, and huge pages would make all of them resident.
        memory = _native.zeros(math.prod(shape) * element.itemsize, dtype != "int32")
        return memory.view(element).reshape(shape)

    def upload(self, out: Array, values: HostArray) -> None:
        self._refuse_to_record("upload")
        if (out.shape, out.dtype) != (values.shape, values.dtype):
            raise ValueError(
                f"cannot upload {values.dtype} {values.shape} into {out.dtype} {out.shape}"
            )
        out[...] = values

    def download(self, x: Array) -> Callable[[], HostArray]:
        self._refuse_to_record("download")
        values: HostArray = x.copy()
        return lambda: values

    def matrix(
        self,
        out_features: int,
        in_features: int,
        gated: bool = False,
        format: str | None = None,
        column_order: HostArray | None = None,
    ) -> Matrix:
        return self._device.matrix(out_features, in_features, gated, format, column_order)

    def write_matrix(self, matrix: Matrix, first_row: int, values: HostArray) -> None:
        self._device.write_matrix(matrix, first_row, _with_whole_rows(values))

    def write_matrix_alone(self, matrix: Matrix, first_row: int, values: HostArray) -> None:
        device = _native.Device(self.dtype, 1, self._isa, "cpu")  # which has no threads
        device.write_matrix(matrix, first_row, _with_whole_rows(values))

    def quantize(self, values: HostArray, format: str) -> HostArray:
        blocks = np.empty((len(values), FORMATS[format].row_bytes(values.shape[1])), np.uint8)
        _native.quantize(blocks, values, format)
        return blocks

    def matrix_group(self, matrices: Sequence[Matrix]) -> MatrixGroup:
        return tuple(matrices)

    def low_rank(
        self, num_slots: int, max_rank: int, out_features: int, in_features: int
    ) -> LowRank:
        return self._device.low_rank(num_slots, max_rank, out_features, in_features)

    def write_low_rank(
        self, low_rank: LowRank, slot: int, a: HostArray, b: HostArray, scale: float
    ) -> None:
        self._device.write_low_rank(low_rank, slot, a, b, scale)

    def kv_block_bytes(self, num_layers: int, block_size: int, heads: Attention) -> int:
        return self._device.kv_block_bytes(num_layers, block_size, heads)

    def kv_caches(
        self, num_layers: int, num_blocks: int, block_size: int, heads: Attention
    ) -> Sequence[KVCache]:
        return self._device.kv_caches(num_layers, num_blocks, block_size, heads)

    def spare_device_bytes(self, utilization: float) -> int | None:
        return None

    def batch(self, max_sequences: int, max_rows: int) -> Batch:
        return _native.Batch(max_sequences, self.zeros((max_rows,), "int32"))

    def record(self, body: Callable[[], None]) -> Callable[[], None]:
        """Returns a replay of `body`: one native call, or several if it gathers across machines."""
        steps: list[Callable[[], None]] = []
        self._device.start_recording()
        self._recorded = steps
        try:
            body()
        finally:
            self._recorded = None
            steps.append(partial(self._device.run, self._device.finish_recording()))

        def replay() -> None:
            for step in steps:
                step()

        return replay

    def _refuse_to_record(self, op: str) -> None:
        if self._recorded is not None:
            raise ValueError(f"{op} cannot be recorded")

    def merge(self, calls: Sequence[Callable[[], None]]) -> Sequence[Callable[[], None]]:
        return calls

    def self_check(self) -> None:
        """Checks that a row's product has equal bits alone, in a batch and on the portable path."""
        portable = CpuBackend(self.dtype, num_threads=1, isa="portable", arithmetic=self.arithmetic)
        for format in (None, "Q4_K", "Q8_0"):
            runs = ((self, 1), (self, 14), (portable, 1))
            if len({_first_product(backend, rows, format) for backend, rows in runs}) > 1:
                raise RuntimeError(
                    f"this CPU's {self.cpu_isa} instructions do not give the expected bits; "
                    f"set SAMEBIT_CPU_ISA to another of {', '.join(available_isas())}"
                )

    def close(self) -> None:
        self._device.close()

    # The forward pass

    def lookup(self, out: Buffer, table: Buffer, batch: Batch) -> None:
        self._device.lookup(out, table, batch)

    def embed(
        self,
        out: Buffer,
        table: Matrix,
        ids: Buffer,
        rows: Rows | None = None,
        *,
        first_id: int = 0,
        accumulate: bool = False,
    ) -> None:
        self._device.embed(out, table, ids, rows, first_id, accumulate)

    def take_part(
        self, out: Buffer, parts: Buffer, ids: Buffer, ids_per_part: int, rows: Rows | None = None
    ) -> None:
        self._device.take_part(out, parts, ids, ids_per_part, rows)

    def copy_rows(
        self, out: Buffer, x: Buffer, rows: Rows | None = None, *, index: Buffer | None = None
    ) -> None:
        self._device.copy_rows(out, x, rows, index)

    def take_columns(
        self, out: Buffer, x: Buffer, columns: Sequence[tuple[int, int]], rows: Rows | None = None
    ) -> None:
        for start, end in columns:
            self.copy_rows(out[:, : end - start], x[:, start:end], rows)
            out = out[:, end - start :]

    def norm(
        self,
        out: Buffer,
        x: Buffer,
        norm: Norm,
        rows: Rows | None = None,
        *,
        accumulate: bool = False,
    ) -> None:
        self._device.norm(out, x, norm, rows, accumulate)

    def pointwise(
        self,
        out: Buffer,
        x: Buffer,
        rows: Rows | None = None,
        *,
        bias: Buffer | None = None,
        activation: Activation = "identity",
        times: Buffer | float | None = None,
        plus: Buffer | None = None,
    ) -> None:
        factors = np.array([times], np.float32) if isinstance(times, int | float) else times
        self._device.pointwise(out, x, rows, bias, activation, factors, plus)

    def linear(
        self,
        out: Buffer,
        x: Buffer,
        matrix: Matrix,
        rows: Rows | None = None,
        *,
        bias: Buffer | None = None,
        activation: Activation = "identity",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        self._device.linear(out, x, matrix, rows, bias, activation, scale, accumulate)

    def add_low_rank(
        self, out: Buffer, x: Buffer, low_rank: LowRank, slots: Buffer, rows: Rows | None = None
    ) -> None:
        self._device.add_low_rank(out, x, low_rank, slots, rows)

    def rotate(
        self,
        out: Buffer,
        x: Buffer,
        rotary: Buffer,
        batch: Batch,
        head_dim: int,
        *,
        interleaved: bool = False,
        by_row: bool = False,
    ) -> None:
        self._device.rotate(out, x, rotary, batch, head_dim, interleaved, by_row)

    def store_kv(
        self,
        qkv: Buffer,
        cache: KVCache,
        block_table: Buffer,
        batch: Batch,
        heads: Attention,
        *,
        rotary: Buffer | None = None,
        interleaved: bool = False,
        by_row: bool = False,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        v_norm: Norm | None = None,
        key_shift: Buffer | None = None,
    ) -> None:
        changes = rotary, interleaved, by_row, q_norm, k_norm, v_norm, key_shift
        self._device.store_kv(qkv, cache, block_table, batch, heads, *changes)

    def attention(
        self,
        out: Buffer,
        q: Buffer,
        cache: KVCache,
        block_table: Buffer,
        batch: Batch,
        heads: Attention,
        *,
        sinks: Buffer | None = None,
        ahead: Buffer | None = None,
    ) -> None:
        self._device.attention(out, q, cache, block_table, batch, heads, sinks, ahead)

    def encoder_attention(
        self,
        out: Buffer,
        qkv: Buffer,
        batch: Batch,
        heads: Attention,
        *,
        position_bias: Buffer | None = None,
    ) -> None:
        self._device.encoder_attention(out, qkv, batch, heads, position_bias)

    def all_gather(
        self, x: Buffer, columns: Sequence[tuple[int, int]], rows: Rows | None = None
    ) -> None:
        group = self._communicator
        if group is None or group.size == 1:
            return
        if len(columns) != group.size or not all(0 <= a <= b <= x.shape[1] for a, b in columns):
            raise ValueError(f"{columns} are not {group.size} ranges of {x.shape[1]} columns")
        if group.shared_memory is not None:
            self._device.all_gather(x, columns, rows)
            return
        gather = partial(_gather, group, x, tuple(columns), rows)
        if self._recorded is None:
            gather()
        else:
            self._recorded += [partial(self._device.run, self._device.finish_recording()), gather]
            self._device.start_recording()

    # Experts

    def route(
        self,
        ids: Buffer,
        weights: Buffer,
        logits: Buffer,
        routing: Routing,
        rows: Rows | None = None,
        *,
        bias: Buffer | None = None,
        scales: Buffer | None = None,
    ) -> None:
        self._device.route(ids, weights, logits, routing, rows, bias, scales)

    def grouped_linear(
        self,
        out: Buffer,
        x: Buffer,
        group: MatrixGroup,
        ids: Buffer,
        rows: Rows | None = None,
        *,
        bias: Buffer | None = None,
        activation: Activation = "identity",
    ) -> None:
        self._device.grouped_linear(out, x, group, ids, rows, bias, activation)

    def clamped_gate(
        self,
        out: Buffer,
        gate: Buffer,
        up: Buffer,
        rows: Rows | None = None,
        *,
        alpha: float,
        limit: float,
    ) -> None:
        self._device.clamped_gate(out, gate, up, rows, alpha, limit)

    def combine(
        self,
        out: Buffer,
        parts: Buffer,
        weights: Buffer,
        rows: Rows | None = None,
        *,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        self._device.combine(out, parts, weights, rows, scale, accumulate)

    # Recurrences

    def causal_conv(
        self,
        out: Buffer,
        x: Buffer,
        taps: Buffer,
        states: Buffer,
        routes: Buffer,
        batch: Batch,
        *,
        bias: Buffer | None = None,
        activation: Activation = "identity",
    ) -> None:
        self._device.causal_conv(out, x, taps, states, routes, batch, bias, activation)

    def delta_rule(
        self,
        out: Buffer,
        qkv: Buffer,
        gates: Buffer,
        log_rates: Buffer,
        step_biases: Buffer,
        states: Buffer,
        routes: Buffer,
        batch: Batch,
        heads: StateHeads,
    ) -> None:
        self._device.head_recurrence(
            out, qkv, gates, log_rates, step_biases, None, states, routes, batch, heads
        )

    def selective_scan(
        self,
        out: Buffer,
        qkv: Buffer,
        gates: Buffer,
        log_rates: Buffer,
        step_biases: Buffer,
        skips: Buffer,
        states: Buffer,
        routes: Buffer,
        batch: Batch,
        heads: StateHeads,
    ) -> None:
        self._device.head_recurrence(
            out, qkv, gates, log_rates, step_biases, skips, states, routes, batch, heads
        )

    # Sampling

    def scatter(
        self, table: Buffer, slots: HostArray, columns: HostArray, values: Buffer | HostArray
    ) -> None:
        self._device.scatter(table, slots, columns, values)

    def penalize(self, logits: Buffer, tokens: Buffer, penalties: Penalties) -> None:
        self._device.penalize(logits, tokens, penalties)

    def add_bias(self, logits: Buffer, rows: HostArray, ids: HostArray, biases: HostArray) -> None:
        self._device.add_bias(logits, rows, ids, biases)

    def mask(self, logits: Buffer, rows: HostArray, allowed: HostArray) -> None:
        self._device.mask(logits, rows, allowed)

    def sample(self, out: Buffer, logits: Buffer, draws: Draws) -> None:
        self._device.sample(out, logits, draws)

    def logprobs(
        self,
        ids: Buffer,
        values: Buffer,
        ranks: Buffer,
        logits: Buffer,
        rows: HostArray,
        *,
        num_given: int,
        num_top: HostArray,
        normalize: HostArray,
    ) -> None:
        self._device.logprobs(ids, values, ranks, logits, rows, num_given, num_top, normalize)

    # Pooling

    def pool(self, out: Buffer, x: Buffer, mode: PoolMode, segments: Segments) -> None:
        self._device.pool(out, x, mode, segments)

    def activate_rows(self, x: Buffer, activation: RowActivation) -> None:
        self._device.activate_rows(x, activation)

    # Measuring

    def measure_bandwidth(self, size: int = 512 << 20) -> float:
        """Returns the bytes a second that the threads read. `size` should exceed the caches."""
        memory = self.zeros((size // 4,), "float32")
        memory.fill(1)  # untouched pages would all be one page of zeros
        return _best_rate(partial(self._device.probe_memory, memory))

    def measure_multiply_peak(self) -> float:
        """Returns the FLOP a second of the matmul's multiply instruction, on registers alone."""
        factors = np.linspace(-0.9, 0.9, 64)
        dtype: FloatType = "bfloat16" if self.dtype == "bfloat16" else "float32"
        bits = convert(factors, dtype).view(np.float32)
        return _best_rate(partial(self._device.probe_multiply, bits, False))

    def measure_integer_peak(self) -> float:
        """Operations a second of the quantized matmul's multiply and add, on registers alone."""
        factors = np.linspace(-0.9, 0.9, 32, dtype=np.float32)  # only their busy bits matter
        return _best_rate(partial(self._device.probe_multiply, factors, True))

    @contextmanager
    def profile(self) -> Iterator[dict[str, float]]:
        """Yields a dictionary, which at the end holds the seconds that each kind of op took."""
        seconds: dict[str, float] = {}
        self._device.start_profile()
        try:
            yield seconds
        finally:
            seconds.update(self._device.finish_profile())


def _first_product(backend: CpuBackend, rows: int, format: str | None) -> bytes:
    """Returns the first row of a matmul of made-up numbers."""
    columns, depth = 40, 72 if format is None else 256
    integers = np.arange((columns + rows) * 2 * depth).reshape(-1, 2 * depth) * 7919 % 2003
    weights, x = np.split(convert((integers[:, :depth] - 1001) / 613, backend.dtype), [columns])
    if format is not None:
        # The mask keeps float16 scales finite.
        weights = integers[:columns, : FORMATS[format].row_bytes(depth)].astype(np.uint8) & 0xBB
    matrix = backend.matrix(columns, depth, format=format)
    backend.write_matrix(matrix, 0, weights)
    out = backend.zeros((rows, columns), "float32")
    backend.linear(out, x, matrix, activation="silu" if format is None else "identity")
    return bytes(out[0])


def _gather(
    group: Communicator, x: Array, columns: Sequence[tuple[int, int]], rows: Rows | None
) -> None:
    if rows is not None:
        if rows.count > len(x):
            raise ValueError(f"x has {len(x)} rows but needs {rows.count}")
        x = x[: rows.count]
    shape = (len(x), max(end - start for start, end in columns))
    if 0 in shape:
        return
    mine, parts = np.zeros(shape, x.dtype), np.empty((group.size, *shape), x.dtype)
    start, end = columns[group.rank]
    mine[:, : end - start] = x[:, start:end]
    group.all_gather(parts.view(np.uint8).reshape(group.size, -1), mine.view(np.uint8).ravel())
    for rank, (start, end) in enumerate(columns):
        if rank != group.rank:
            x[:, start:end] = parts[rank, :, : end - start]


def _best_rate(probe: Callable[[], int]) -> float:
    """Returns the best rate of several tries, as other work can only slow a try down."""
    rates = []
    for _ in range(9):
        start = time.perf_counter()
        rates.append(probe() / (time.perf_counter() - start))
    return max(rates)
