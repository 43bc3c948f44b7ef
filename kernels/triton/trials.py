"""Runs a noted call again on seeded inputs: on the device at full size, or on the reference.

The device gets buffers of the call's own shapes and strides, so it runs the binaries that a step
would. Its rows repeat a few seeded ones, and its matrices have weights in a sample of their rows.
The reference computes only those few rows and that sample.
"""

import zlib
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from samebit.kernels.block_formats import BlockFormat
from samebit.kernels.dtypes import NUMPY_TYPES, HostArray, convert
from samebit.kernels.interface import Draws, Norm
from samebit.kernels.reference.softmax import SEGMENT
from samebit.kernels.triton.launcher import Launcher, ceil_div
from samebit.kernels.triton.notes import PARAMETERS, Call

Results = dict[str, HostArray]  # by the op that made each

SEEDED_ROWS = 3  # odd, so that each meets every place in a tile
MOST_ROWS = 136  # more than a tile has
SAMPLED_COLUMNS = 24
# Rows cannot repeat where they depend on their position, so these ops get their own counts.
SEQUENCE_ROWS = {"attention": 2, "encoder_attention": 35}
CONTEXT = SEGMENT + 8
MERGED_OUTPUTS = {
    "combine_and_norm": ("out", "normed"),
    "norm_and_route": ("normed", "logits", "ids", "weights"),
}
_PLACES = ("rows", "batch", "cache", "block_table", "store_kv")


def seeded_rows(call: Call) -> int:
    return min(call.num_rows, SEQUENCE_ROWS.get(call.op, SEEDED_ROWS))


def run_call(backend: Any, call: Call) -> Results:
    return _Trial(backend, call).run()


def run_small_graph(backend: Any) -> Results:
    """Records a matmul whose smallest results are denormals, and replays it on other inputs."""
    dtype, batch = backend.dtype, backend.batch(1, 4)
    out, x = backend.zeros((4, 64), "float32"), backend.zeros((4, 64), dtype)
    matrix = backend.matrix(64, 64)
    backend.write_matrix(matrix, 0, convert(_normal("weights", 64, 64), dtype))
    batch.set(*np.array([[0], [0], [4]], np.int32))
    program = backend.record(lambda: backend.linear(out, x, matrix, batch.rows, scale=2.0**-125))
    program()
    backend.upload(out, np.full((4, 64), np.nan, np.float32))
    backend.upload(x, convert(_normal("x", 4, 64), dtype))
    program()
    return {"linear": backend.download(out)()}


def run_draws(backend: Any) -> Results:
    """Draws a token greedily, plainly and through each filter, and scores the tokens."""
    logits, rows = backend.zeros((3, 1000), "float32"), np.arange(3, dtype=np.int32)
    backend.upload(logits, 3 * _normal("logits", 3, 1000))
    temperatures, top_ps, min_ps = np.array([[0, 1, 0.8], [1, 1, 0.9], [0, 0, 0.01]], np.float32)
    filters, seeds = (rows // 2 * 40, top_ps, min_ps), rows.astype(np.uint64)
    ids, ranks = backend.zeros((3, 3), "int32"), backend.zeros((3, 3), "int32")
    tokens, values = backend.zeros((3,), "int32"), backend.zeros((3, 3), "float32")
    backend.sample(tokens, logits, Draws(rows, temperatures, *filters, seeds, rows, rows, rows < 0))
    wanted = {"num_given": 1, "num_top": np.full(3, 2, np.int32), "normalize": rows >= 0}
    backend.logprobs(ids, values, ranks, logits, rows, **wanted)
    return {"sample": backend.download(tokens)(), "logprobs": backend.download(values)()}


def _combine_and_norm(backend: Any, a: SimpleNamespace) -> None:
    backend.combine(a.out, a.parts, a.weights, a.rows, scale=a.scale, accumulate=a.accumulate)
    backend.norm(a.normed, a.out, a.norm, a.rows)


def _norm_and_route(backend: Any, a: SimpleNamespace) -> None:
    backend.norm(a.normed, a.x, a.norm, a.rows)
    backend.linear(a.logits, a.normed, a.matrix, a.rows, bias=a.logit_bias)
    backend.route(a.ids, a.weights, a.logits, a.routing, a.rows, bias=a.bias, scales=a.scales)


_SEPARATELY = {"combine_and_norm": _combine_and_norm, "norm_and_route": _norm_and_route}


class _Trial:
    def __init__(self, backend: Any, call: Call) -> None:
        self.backend, self.call, self.noted = backend, call, call.arguments
        self.on_device = isinstance(backend, Launcher)
        self.seeded = seeded_rows(call)
        repeats = self.on_device and "batch" not in self.noted
        self.live = min(call.num_rows, MOST_ROWS) if repeats else self.seeded
        self.width = 0  # of the matrices' products, if there are any
        self.sample = np.arange(0)

    def run(self) -> Results:
        op, noted = self.call.op, self.noted
        if op == "attention":
            return self._attention()
        if op in MERGED_OUTPUTS:
            return self._merged()
        given, id_limit = self._matrices()
        outputs = ("ids", "weights") if op == "route" else ("out",)
        unwritten = () if op == "add_low_rank" or noted.get("accumulate") else outputs
        given = self._stand_ins(noted, id_limit, unwritten, without=given) | given
        batch = self._batch(0, self.live, self.call.num_rows)
        given |= {"batch": batch} if "batch" in noted else {"rows": batch.rows}
        getattr(self.backend, op)(**given)
        if "states" in noted:  # their layout is private, so a second step shows them
            self._set(batch, self.live, self.live, self.call.num_rows)
            getattr(self.backend, op)(**given)
        return {op: np.hstack([self._read(given[name], self.live) for name in outputs])}

    def _matrices(self) -> tuple[dict[str, Any], int]:
        """Returns the arguments that are particular to the op, and the number of valid ids."""
        noted = self.noted
        match self.call.op:
            case "embed":
                self.width, self.sample = 16, np.arange(16)
                table = self._matrix(noted["table"], "table")
                self.width = 0
                return {"table": table, "first_id": 0}, 16
            case "take_part":
                return {"ids_per_part": 1}, noted["parts"].shape[1] // noted["out"].shape[1]
            case "linear":
                self._sample_of(noted["out"].shape[1])
                return {"matrix": self._matrix(noted["matrix"], "matrix")}, 0
            case "grouped_linear":
                self._sample_of(noted["out"].shape[1] // noted["ids"].shape[1])
                matrices = noted["group"].matrices
                pair = [self._matrix(matrices[0], "even"), self._matrix(matrices[-1], "odd")]
                group = self.backend.matrix_group([pair[i % 2] for i in range(len(matrices))])
                return {"group": group}, len(matrices)
            case "add_low_rank":
                self._sample_of(noted["out"].shape[1])
                return {"low_rank": self._low_rank()}, min(len(noted["low_rank"].scales), 2)
        return {}, self.seeded

    def _sample_of(self, width: int) -> None:
        self.width = width
        self.sample = np.unique(np.linspace(0, width - 1, SAMPLED_COLUMNS).astype(np.int64))

    def _columns(self, total: int) -> HostArray:
        """Returns the sampled columns of a buffer that holds whole products side by side."""
        return (np.arange(0, total, self.width)[:, None] + self.sample).ravel()

    def _matrix(self, like: Any, seed: str) -> Any:
        format, depth = getattr(like, "format", None), like.in_features
        rows = self._columns(self.width * (1 + like.gated))
        if format is None:
            weights = convert(_normal(seed, len(rows), depth) / depth**0.5, self.backend.dtype)
        else:
            weights = _blocks(format, seed, len(rows), depth)
        is_ordered = getattr(like, "column_order", None) is not None
        order = _random(seed).permutation(depth).astype(np.int32) if is_ordered else None
        height = self.width if self.on_device else len(self.sample)
        matrix = self.backend.matrix(height, depth, like.gated, format and format.name, order)
        for index, row in enumerate(rows if self.on_device else range(len(rows))):
            self.backend.write_matrix(matrix, int(row), weights[index, None])
        return matrix

    def _low_rank(self) -> Any:
        like, depth, dtype = self.noted["low_rank"], self.noted["x"].shape[1], self.backend.dtype
        width = self.width if self.on_device else len(self.sample)
        low_rank = self.backend.low_rank(len(like.scales), like.rank, width, depth)
        for slot in range(min(len(like.scales), 2)):
            a = _normal(f"a {slot}", like.rank, depth) / depth**0.5
            b = np.zeros((width, like.rank), np.float32)
            sampled = _normal(f"b {slot}", len(self.sample), like.rank) / like.rank**0.5
            b[self.sample if self.on_device else ...] = sampled
            self.backend.write_low_rank(low_rank, slot, convert(a, dtype), convert(b, dtype), 0.7)
        return low_rank

    def _merged(self) -> Results:
        op, noted, given = self.call.op, self.noted, {}
        if "matrix" in noted:  # every logit bears on the routing, so none is left out of the sample
            self.width = noted["logits"].shape[1]
            self.sample = np.arange(self.width)
            given["matrix"], self.width = self._matrix(noted["matrix"], "matrix"), 0
        outputs = MERGED_OUTPUTS[op]
        unwritten = [name for name in outputs if name != "out" or not noted["accumulate"]]
        given |= self._stand_ins(noted, unwritten=unwritten, without=given)
        given["rows"] = self._batch(0, self.live, self.call.num_rows).rows
        if self.on_device:
            getattr(self.backend, op)(**given)
        else:
            _SEPARATELY[op](self.backend, SimpleNamespace(**given))
        return {f"{op}, in its {name}": self._read(given[name], self.live) for name in outputs}

    def _attention(self) -> Results:
        backend, noted, store = self.backend, self.noted, self.noted["store_kv"]
        block_size, table_width = noted["cache"].shape[3], noted["block_table"].shape[1]
        length = min(CONTEXT, table_width * block_size)
        num_blocks = ceil_div(length, block_size)
        blocks = (num_blocks - 1 - np.arange(table_width, dtype=np.int32))[None] % num_blocks
        (cache,) = backend.kv_caches(1, num_blocks, block_size, store["heads"])
        pool = {"cache": cache, "block_table": self._buffer(noted["block_table"], blocks)}

        qkv = self._buffer(store["qkv"], _normal("qkv", length, store["qkv"].shape[1]))
        given = self._stand_ins(store, without=["qkv"]) | pool
        backend.store_kv(qkv, batch=self._batch(0, length, length), **given)
        results = {
            "store_kv": self._read(qkv[-self.live :, : store["heads"].query_width], self.live)
        }

        given, start = self._stand_ins(noted, unwritten=["out"]) | pool, length - self.live
        backend.attention(batch=self._batch(start, self.live, self.call.num_rows), **given)
        results["attention"] = self._read(given["out"], self.live)
        # Rounding to 16 bits would nearly always hide a wrong last bit.
        wide = backend.zeros((self.live, noted["out"].shape[1]), "float32")
        given |= {"num_pieces": 2, "unrounded": wide} if self.on_device else {"out": wide}
        backend.attention(batch=self._batch(start, self.live, self.live), **given)
        return results | {"attention, before it is rounded": self._read(wide, self.live)}

    def _stand_ins(
        self, arguments: dict[str, Any], id_limit: int = 1, unwritten: Any = (), without: Any = ()
    ) -> dict[str, Any]:
        return {
            name: self._stand_in(name, x, id_limit, name in unwritten)
            for name, x in arguments.items()
            if name not in (*_PLACES, *without)
        }

    def _stand_in(self, name: str, like: Any, id_limit: int = 1, unwritten: bool = False) -> Any:
        if isinstance(like, Norm):
            weight, bias = (
                self._stand_in(f"{name} {k}", getattr(like, k)) for k in ("weight", "bias")
            )
            return replace(like, weight=weight, bias=bias)
        if not isinstance(like, torch.Tensor):
            return like
        is_float, shape = like.is_floating_point(), list(like.shape)
        by_row = name not in (*PARAMETERS, "rotary") and not (is_float and like.ndim == 1)
        if by_row or name == "rotary":
            shape[0] = self.seeded if by_row else CONTEXT
        columns = self._columns(shape[-1]) if self.width and name in ("out", "bias") else None
        if columns is not None:
            shape[-1] = len(columns)
        if unwritten:
            values = np.full(shape, np.nan if is_float else -1)
        elif name == "routes":
            values = np.zeros(shape)
        elif name == "ahead":  # all rows see each other
            values = np.arange(shape[0])[::-1]
        elif name == "ids" or not is_float:
            values = _random(name).integers(0, id_limit, shape)
        else:
            values = _normal(name, *shape)
        if by_row:
            values = np.resize(values, (self.live, *shape[1:]))
        return self._buffer(like, values, self.call.num_rows if by_row else 0, columns)

    def _buffer(
        self, like: torch.Tensor, values: HostArray, height: int = 0, columns: Any = None
    ) -> Any:
        """Uploads `values`. The device's copy is laid out like `like`, in `height` rows or more."""
        dtype: Any = str(like.dtype).removeprefix("torch.")
        values = values.astype(np.int32) if dtype == "int32" else convert(values, dtype)
        staged = self.backend.zeros(values.shape, dtype)
        self.backend.upload(staged, np.ascontiguousarray(values))
        if not self.on_device:
            return staged
        is_sampled_vector = columns is not None and like.ndim == 1
        shape = (len(like) if is_sampled_vector else max(height, len(values)), *like.shape[1:])
        offset = like.data_ptr() % 16 // NUMPY_TYPES[dtype].itemsize
        memory = self.backend.zeros(
            (offset + shape[0] * max(like.stride(0), like[:1].numel()),), dtype
        )
        buffer = memory.as_strided(shape, like.stride(), offset)
        rows = buffer if is_sampled_vector else buffer[: len(values)]
        rows[..., slice(None) if columns is None else torch.from_numpy(columns)] = staged
        return buffer

    def _batch(self, start: int, count: int, launched_as: int) -> Any:
        most = self.noted["batch"].max_sequences if "batch" in self.noted else 1
        return self._set(self.backend.batch(most, launched_as), start, count, launched_as)

    def _set(self, batch: Any, start: int, count: int, launched_as: int) -> Any:
        batch.set(*np.array([[0], [start], [count]], np.int32))
        if self.on_device:
            batch.rows.count = launched_as
        return batch

    def _read(self, x: Any, count: int) -> HostArray:
        x = x[:count].reshape(count, -1)
        if self.width and self.on_device:
            x = x[:, torch.from_numpy(self._columns(x.shape[1]))]
        values: HostArray = self.backend.download(x)()
        return values


def _random(seed: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(seed.encode()))


def _normal(seed: str, *shape: int) -> HostArray:
    return _random(seed).standard_normal(shape, np.float32)


def _blocks(format: BlockFormat, seed: str, num_rows: int, depth: int) -> HostArray:
    """Returns stored rows, made of those random blocks whose weights are nearest a usual size."""
    random = _random(seed)
    stored = random.integers(0, 256, (1024, format.bytes), np.uint8)
    fields = stored.view(format.dtype)
    for name in format.dtype.names or ():
        field = fields[name]
        if field.dtype.kind == "f":
            field[...] = random.normal(size=field.shape) / 2.0 ** random.integers(
                3, 15, field.shape
            )
        elif name == "zero":
            field[...] = random.integers(0, 16, field.shape)
        elif name == "divides":  # by such small scales, all weights would be far too large
            field[...] = 0
    with np.errstate(all="ignore"):
        misses = abs(np.log(abs(format.decode(stored).values()).max(axis=1) * depth**0.5 / 2))
    usual = stored[np.argsort(misses, kind="stable")[:32]]
    return usual[random.integers(0, 32, (num_rows, depth // format.weights))].reshape(num_rows, -1)
