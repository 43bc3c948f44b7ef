"""The op interface in plain NumPy: slow, readable, and the oracle for the other backends.

Arithmetic is in float64. It rounds when it is stored, and to float32 between the steps of a fused
op. Every op walks its rows one by one, so a row's bits cannot depend on the batch. They are not
the bits of any other backend, but for a product with a quantized matrix.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from samebit.kernels.block_formats import FORMATS, BlockFormat
from samebit.kernels.dtypes import NUMPY_TYPES, DType, FloatType, HostArray, convert
from samebit.kernels.interface import (
    Activation,
    Attention,
    Communicator,
    Draws,
    Norm,
    Penalties,
    PoolMode,
    RowActivation,
    Rows,
    Segments,
)
from samebit.kernels.quantized_reference import flushed, quantized_product

# The interface's `Buffer`, which here is always a NumPy array.
Array = Any


@dataclass
class RowCount:
    count: int = 0


@dataclass(frozen=True)
class DenseMatrix:
    stored: HostArray  # the model dtype, [rows, in_features]
    gated: bool

    def row(self, index: int) -> HostArray:
        return widen(self.stored[index])

    def product(self, x: HostArray) -> HostArray:
        # One dot product a column: a matrix product would choose its order by the shape.
        return _rounded(np.vecdot(widen(self.stored), widen(x)[:, None]))


@dataclass(frozen=True)
class QuantizedMatrix:
    stored: HostArray  # uint8 [rows, row_bytes]
    gated: bool
    format: BlockFormat
    column_order: HostArray

    def row(self, index: int) -> HostArray:
        return widen(flushed(self.format.decode(self.stored[index, None]).values()[0]))

    def product(self, x: HostArray) -> HostArray:
        x = convert(x[:, self.column_order], "float32")
        return widen(quantized_product(x, self.format.decode(self.stored)))


ReferenceMatrix = DenseMatrix | QuantizedMatrix


class ReferenceBatch:
    def __init__(self, max_rows: int) -> None:
        self.rows = RowCount()
        self.positions = np.zeros(max_rows, np.int32)
        self.chunks: list[tuple[int, int, int]] = []  # (slot, start, count)

    def set(self, slots: HostArray, starts: HostArray, counts: HostArray) -> None:
        self.chunks = list(zip(slots.tolist(), starts.tolist(), counts.tolist(), strict=True))
        self.rows.count = int(counts.sum())
        for row, (_, position) in enumerate(self.places()):
            self.positions[row] = position

    def places(self) -> Iterator[tuple[int, int]]:
        """Each row's slot and position."""
        for slot, start, count in self.chunks:
            for position in range(start, start + count):
                yield slot, position


class ReferenceBackend:
    name = "reference"
    cpu_isa: str | None = None
    pipeline_depth = 1

    def __init__(self, dtype: FloatType, *, communicator: Communicator | None = None) -> None:
        self.dtype = dtype
        self._communicator = communicator

    # Memory

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.zeros(shape, NUMPY_TYPES[dtype])

    def upload(self, out: Array, values: HostArray) -> None:
        if (out.shape, out.dtype) != (values.shape, values.dtype):
            raise ValueError(
                f"cannot upload {values.dtype} {values.shape} into {out.dtype} {out.shape}"
            )
        out[...] = values

    def download(self, x: Array) -> Callable[[], HostArray]:
        values: HostArray = x.copy()
        return lambda: values

    def matrix(
        self,
        out_features: int,
        in_features: int,
        gated: bool = False,
        format: str | None = None,
        column_order: HostArray | None = None,
    ) -> ReferenceMatrix:
        num_rows = out_features * (2 if gated else 1)
        if format is None:
            return DenseMatrix(self.zeros((num_rows, in_features), self.dtype), gated)
        stored = np.zeros((num_rows, FORMATS[format].row_bytes(in_features)), np.uint8)
        order = np.arange(in_features) if column_order is None else column_order.copy()
        return QuantizedMatrix(stored, gated, FORMATS[format], order)

    def write_matrix(self, matrix: ReferenceMatrix, first_row: int, values: HostArray) -> None:
        self.upload(matrix.stored[first_row : first_row + len(values)], values)

    def kv_block_bytes(self, num_layers: int, block_size: int, heads: Attention) -> int:
        elements = 2 * num_layers * block_size * heads.num_kv_heads * heads.head_dim
        return elements * NUMPY_TYPES[self.dtype].itemsize

    def kv_caches(
        self, num_layers: int, num_blocks: int, block_size: int, heads: Attention
    ) -> Sequence[Array]:
        shape = (num_blocks, block_size, 2, heads.num_kv_heads, heads.head_dim)  # keys, values
        return [self.zeros(shape, self.dtype) for _ in range(num_layers)]

    def spare_device_bytes(self, utilization: float) -> int | None:
        return None

    def batch(self, max_sequences: int, max_rows: int) -> ReferenceBatch:
        return ReferenceBatch(max_rows)

    def record(self, body: Callable[[], None]) -> Callable[[], None]:
        return body

    def self_check(self) -> None:
        """No op here sees two rows at once, so there is nothing to check."""

    def close(self) -> None:
        """Nothing is held but arrays."""

    # The forward pass

    def lookup(self, out: Array, table: Array, batch: Any) -> None:
        for row, (slot, position) in enumerate(batch.places()):
            out[row] = table[slot, position]

    def embed(
        self,
        out: Array,
        table: ReferenceMatrix,
        ids: Array,
        rows: Rows | None = None,
        *,
        first_id: int = 0,
        accumulate: bool = False,
    ) -> None:
        for row in _row_numbers(out, rows):
            index = int(ids[row]) - first_id
            if 0 <= index < len(table.stored):
                _store(out[row], table.row(index), accumulate)

    def take_part(
        self, out: Array, parts: Array, ids: Array, ids_per_part: int, rows: Rows | None = None
    ) -> None:
        width = out.shape[1]
        for row in _row_numbers(out, rows):
            if ids[row] >= 0:  # a row that failed to sample holds -1
                first = ids[row] // ids_per_part * width
                out[row] = parts[row, first : first + width]

    def copy_rows(
        self, out: Array, x: Array, rows: Rows | None = None, *, index: Array | None = None
    ) -> None:
        for row in _row_numbers(out, rows):
            source = x[row if index is None else index[row]]
            out[row] = source if out.dtype == x.dtype else convert(source, self.dtype)

    def norm(
        self,
        out: Array,
        x: Array,
        norm: Norm,
        rows: Rows | None = None,
        *,
        accumulate: bool = False,
    ) -> None:
        for row in _row_numbers(out, rows):
            groups = widen(x[row]).reshape(-1, norm.weight.shape[0])
            _store(out[row], _normalized(groups, norm).ravel(), accumulate)

    def pointwise(
        self,
        out: Array,
        x: Array,
        rows: Rows | None = None,
        *,
        bias: Array | None = None,
        activation: Activation = "identity",
        times: Array | float | None = None,
        plus: Array | None = None,
    ) -> None:
        for row in _row_numbers(out, rows):
            y = _activated(_biased(widen(x[row]), bias), activation)
            if times is not None:
                factors: Array = np.asarray(times, np.float32)
                y = _rounded(y * (factors[row] if factors.ndim == 2 else factors))
            _store(out[row], y if plus is None else plus[row] + y)

    def linear(
        self,
        out: Array,
        x: Array,
        matrix: ReferenceMatrix,
        rows: Rows | None = None,
        *,
        bias: Array | None = None,
        activation: Activation = "identity",
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        products = matrix.product(x[: len(_row_numbers(out, rows))])
        for row, sums in enumerate(_biased(products, bias)):
            gate, partner = np.split(sums, 2) if matrix.gated else (sums, np.ones(1))
            y = _rounded(_activated(gate, activation) * partner)
            _store(out[row], _rounded(y * np.float32(scale)), accumulate)

    def rotate(
        self,
        out: Array,
        x: Array,
        rotary: Array,
        batch: Any,
        head_dim: int,
        *,
        interleaved: bool = False,
    ) -> None:
        for row, (_, position) in enumerate(batch.places()):
            by_head = widen(x[row]).reshape(-1, head_dim)
            _store(out[row], _rotated(by_head, rotary[position], interleaved).ravel())

    def store_kv(
        self,
        qkv: Array,
        cache: Array,
        block_table: Array,
        batch: Any,
        heads: Attention,
        *,
        rotary: Array | None = None,
        interleaved: bool = False,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        v_norm: Norm | None = None,
    ) -> None:
        for row, (slot, position) in enumerate(batch.places()):
            queries, keys, values = _split_heads(widen(qkv[row]), heads)
            if q_norm is not None:
                queries = _normalized(queries, q_norm)
            if k_norm is not None:
                keys = _normalized(keys, k_norm)
            if v_norm is not None:
                values = _normalized(values, v_norm)
            if rotary is not None:
                queries = _rotated(queries, rotary[position], interleaved)
                keys = _rotated(keys, rotary[position], interleaved)
            _store(qkv[row, : queries.size], queries.ravel())
            block, offset = divmod(position, cache.shape[1])
            _store(cache[block_table[slot, block], offset], np.stack([keys, values]))

    def attention(
        self, out: Array, q: Array, cache: Array, block_table: Array, batch: Any, heads: Attention
    ) -> None:
        width = heads.num_heads * heads.head_dim
        for row, (slot, position) in enumerate(batch.places()):
            first = 0 if heads.window is None else max(0, position - heads.window + 1)
            blocks, offsets = np.divmod(np.arange(first, position + 1), cache.shape[1])
            seen = widen(cache[block_table[slot, blocks], offsets])
            queries = widen(q[row, :width]).reshape(heads.num_heads, heads.head_dim)
            _store(out[row], _attended(queries, seen[:, 0], seen[:, 1], heads))

    def encoder_attention(
        self,
        out: Array,
        qkv: Array,
        batch: Any,
        heads: Attention,
        *,
        position_bias: Array | None = None,
    ) -> None:
        first = 0
        for _, _, count in batch.chunks:
            queries, keys, values = _split_heads(widen(qkv[first : first + count]), heads)
            for position, query in enumerate(queries):
                distances = np.arange(count) - position
                seen, biases = abs(distances) < (heads.window or count), None
                if position_bias is not None:
                    reach = position_bias.shape[1] // 2
                    biases = position_bias[:, distances[seen].clip(-reach, reach) + reach]
                attended = _attended(query, keys[seen], values[seen], heads, biases)
                _store(out[first + position], attended)
            first += count

    def all_gather(
        self, x: Array, columns: Sequence[tuple[int, int]], rows: Rows | None = None
    ) -> None:
        group = self._communicator
        if group is None or group.size == 1:
            return
        x = x[: len(_row_numbers(x, rows))]
        parts = np.zeros((group.size, len(x), max(end - start for start, end in columns)), x.dtype)
        mine = np.zeros_like(parts[0])
        start, end = columns[group.rank]
        mine[:, : end - start] = x[:, start:end]
        as_bytes: Array = parts.view(np.uint8).reshape(group.size, mine.nbytes)
        group.all_gather(as_bytes, mine.view(np.uint8).ravel())
        for part, (start, end) in zip(parts, columns, strict=True):
            x[:, start:end] = part[:, : end - start]

    # Sampling

    def scatter(self, table: Array, slots: HostArray, columns: HostArray, values: Array) -> None:
        table[slots, columns] = values[: len(slots)]

    def penalize(self, logits: Array, tokens: Array, penalties: Penalties) -> None:
        for i, row in enumerate(penalties.rows):
            history = tokens[penalties.slots[i], : penalties.lengths[i]]
            output = history[penalties.prompt_lengths[i] :]
            values, factor = widen(logits[row]), penalties.repetition[i]
            seen = np.unique(history[history >= 0])
            values[seen] = np.where(values[seen] > 0, values[seen] / factor, values[seen] * factor)
            used, uses = np.unique(output[output >= 0], return_counts=True)
            values[used] -= uses * penalties.frequency[i] + penalties.presence[i]
            _store(logits[row], values)

    def add_bias(self, logits: Array, rows: HostArray, ids: HostArray, biases: HostArray) -> None:
        logits[rows, ids] += biases

    def mask(self, logits: Array, rows: HostArray, allowed: HostArray) -> None:
        ids = np.arange(logits.shape[1])
        for row, words in zip(rows, allowed, strict=True):
            logits[row, (words[ids // 32] >> (ids % 32)) & 1 == 0] = -np.inf

    def sample(self, out: Array, logits: Array, draws: Draws) -> None:
        for i, row in enumerate(draws.rows):
            if not np.isfinite(logits[row].max()):
                out[i] = -1
            elif draws.temperatures[i] == 0:
                out[i] = logits[row].argmax()
            else:
                scaled = widen(logits[row]) / draws.temperatures[i]
                kept = _survivors(scaled, draws.min_ps[i], draws.top_ks[i], draws.top_ps[i])
                key = [int(part[i]) for part in (draws.seeds, draws.choices, draws.positions)]
                # Token t's noise is the t-th number of the key's stream, whatever was filtered.
                noise = np.random.default_rng(key).gumbel(size=len(scaled))
                out[i] = kept[(scaled + noise)[kept].argmax()]
                if draws.write_back[i]:
                    logits[row] = -np.inf
                    logits[row, kept] = scaled[kept]

    def logprobs(
        self,
        ids: Array,
        values: Array,
        ranks: Array,
        logits: Array,
        rows: HostArray,
        *,
        num_given: int,
        num_top: HostArray,
        normalize: HostArray,
    ) -> None:
        for i, row in enumerate(rows):
            scores = widen(logits[row])
            order = _best_first(scores)
            if normalize[i]:
                with np.errstate(invalid="ignore"):
                    scores -= scores.max()
                scores -= np.log(np.exp(scores).sum())
            ids[i, num_given : num_given + num_top[i]] = order[: num_top[i]]
            columns = np.flatnonzero(ids[i, : num_given + num_top[i]] >= 0)
            values[i, columns] = scores[ids[i, columns]]
            ranks[i, columns] = order.argsort()[ids[i, columns]] + 1

    # Pooling

    def pool(self, out: Array, x: Array, mode: PoolMode, segments: Segments) -> None:
        for i, target in enumerate(segments.targets):
            for offset in range(segments.counts[i]):
                position = int(segments.starts[i]) + offset
                row = widen(x[segments.first_rows[i] + offset])
                total = row if position == 0 else _folded(widen(out[target]), row, position, mode)
                if position == segments.lengths[i] - 1:
                    total /= _pool_divisor(position + 1, mode)
                _store(out[target], total)

    def activate_rows(self, x: Array, activation: RowActivation) -> None:
        for row in x:
            values = widen(row)
            if activation == "softmax":
                _store(row, _softmax(values))
            elif activation == "sigmoid":
                _store(row, _sigmoid(values))
            else:
                _store(row, values / max(math.sqrt(np.square(values).sum()), 1e-12))


def widen(values: HostArray) -> HostArray:
    """An exact float64 copy of an array of any of the float types."""
    return convert(values, "float32").astype(np.float64)


def _rounded(values: HostArray) -> HostArray:
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def _store(out: HostArray, values: HostArray, accumulate: bool = False) -> None:
    values = convert(values + out if accumulate else values, "float32")
    with np.errstate(over="ignore"):
        out[...] = convert(values, "bfloat16") if out.dtype == np.uint16 else values


def _row_numbers(out: HostArray, rows: Rows | None) -> range:
    return range(len(out) if rows is None else rows.count)


def _normalized(x: HostArray, norm: Norm) -> HostArray:
    if norm.kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    size = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + norm.eps)
    bias = 0 if norm.bias is None else np.asarray(norm.bias)
    return _rounded(x / size * np.asarray(norm.weight) + bias)


def _biased(x: HostArray, bias: Array | None) -> HostArray:
    return x if bias is None else _rounded(x + bias)


def _sigmoid(x: HostArray) -> HostArray:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _softmax(x: HostArray) -> HostArray:
    weights: HostArray = np.exp(x - x.max())
    return np.asarray(weights / weights.sum())


def _activated(x: HostArray, activation: Activation) -> HostArray:
    match activation:
        case "silu":
            x = x * _sigmoid(x)
        case "gelu":
            x = x / 2 * np.array([math.erfc(-value / math.sqrt(2)) for value in x])
        case "gelu_tanh":
            x = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        case "relu":
            x = np.maximum(x, 0)
        case "tanh":
            x = np.tanh(x)
    return _rounded(x)


def _split_heads(qkv: HostArray, heads: Attention) -> list[HostArray]:
    """[..., width] becomes queries, keys and values, each [..., heads, head_dim]."""
    by_head = qkv.reshape(*qkv.shape[:-1], -1, heads.head_dim)
    return np.split(by_head, [heads.num_heads, heads.num_heads + heads.num_kv_heads], axis=-2)


def _rotated(x: HostArray, angles: HostArray, interleaved: bool) -> HostArray:
    """`x` is [heads, head_dim]."""
    cos, sin = np.split(angles, 2)
    turning = np.arange(len(angles))
    low, high = (turning[::2], turning[1::2]) if interleaved else np.split(turning, 2)
    out = x.copy()
    out[:, low] = x[:, low] * cos - x[:, high] * sin
    out[:, high] = x[:, high] * cos + x[:, low] * sin
    return out


def _attended(
    queries: HostArray,
    keys: HostArray,
    values: HostArray,
    heads: Attention,
    biases: HostArray | None = None,  # [heads, positions]
) -> HostArray:
    """`queries` is [heads, head_dim]; `keys` and `values` are [positions, kv_heads, head_dim]."""
    out = np.empty_like(queries)
    for head, query in enumerate(queries):
        kv_head = head // (heads.num_heads // heads.num_kv_heads)
        scores = (keys[:, kv_head] * query).sum(axis=1) * heads.scale
        if biases is not None:
            scores += biases[head]
        if heads.soft_cap is not None:
            scores = heads.soft_cap * np.tanh(scores / heads.soft_cap)
        out[head] = (_softmax(scores)[:, None] * values[:, kv_head]).sum(axis=0)
    return out.ravel()


def _best_first(logits: HostArray) -> HostArray:
    return np.argsort(-logits, kind="stable")


def _survivors(scaled: HostArray, min_p: float, top_k: int, top_p: float) -> HostArray:
    """The ids that pass the filters, best first."""
    order = _best_first(scaled)
    weights = np.exp(scaled[order] - scaled.max())
    count = int(np.count_nonzero(weights >= min_p))
    if top_k > 0:
        count = min(count, int(top_k))
    if top_p < 1:
        running = np.cumsum((weights[:count] * 2.0**32).astype(np.int64))
        count = int(np.searchsorted(running, float(top_p) * int(running[-1]))) + 1
    return order[:count]


def _folded(total: HostArray, row: HostArray, position: int, mode: PoolMode) -> HostArray:
    match mode:
        case "last":
            total = row
        case "max":
            total = np.maximum(total, row)
        case "mean" | "mean_sqrt_len":
            total = total + row
        case "weighted_mean":
            total = total + (position + 1) * row
    return total


def _pool_divisor(length: int, mode: PoolMode) -> float:
    divisors = {
        "mean": length,
        "mean_sqrt_len": math.sqrt(length),
        "weighted_mean": length * (length + 1) / 2,
    }
    return divisors.get(mode, 1)
