"""The op interface: all the arithmetic that a result depends on.

Every op writes into buffers that it is given, and each output element is a function of its own
row's inputs alone, summed in an order that only the model's shape and the token's position decide.
"Model dtype" is `Backend.dtype`. Matmul inputs and a float KV cache have it; all else is float32.

Ops that take `rows` or a `batch` may be recorded (see `Backend.record`). The others take small
host arrays, one entry per row, and are called anew each step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from samebit.kernels.dtypes import NUMPY_TYPES, DType, FloatType, HostArray

# Part of the fingerprint. Raise it with any change to the bits that a released version gave.
NUMERICS_VERSION = 1

MAX_HEAD_DIM = 512
MAX_TAPS = 64  # of a causal convolution

# Whose sums a product of 16-bit floats takes. `reference/tensor_cores.py` defines a GPU's.
GpuFamily = Literal["hopper", "ampere"]
Arithmetic = Literal["cpu", GpuFamily]

Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "relu", "tanh", "sigmoid"]
RowActivation = Literal["softmax", "sigmoid", "normalize"]
PoolMode = Literal["first", "last", "mean", "max", "mean_sqrt_len", "weighted_mean"]

# Layouts that are private to a backend: callers only hand them back to it.
Matrix = Any
MatrixGroup = Any
KVCache = Any
LowRank = Any


def arithmetic_for(dtype: FloatType, device: Arithmetic) -> Arithmetic:
    """Returns whose bits a model gets. float32 uses no tensor cores, so it gets the CPU's."""
    return "cpu" if dtype == "float32" else device


class Buffer(Protocol):
    """Device memory: a NumPy array or a torch tensor. Slices of rows or columns are views."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, index: Any, /) -> "Buffer": ...


class Rows(Protocol):
    """How many leading rows an op works on. A recorded op reads it each time that it runs."""

    @property
    def count(self) -> int: ...


class Batch(Protocol):
    """The chunks of sequences in one step, packed row after row with no padding."""

    @property
    def rows(self) -> Rows: ...

    @property
    def positions(self) -> Buffer:
        """int32 [max_rows]: each row's position in its sequence."""

    def set(self, slots: HostArray, starts: HostArray, counts: HostArray) -> None:
        """Chunk i is `counts[i]` >= 1 positions from `starts[i]` of table row `slots[i]`.

        All are int32. With no chunks, ops on this batch do nothing.
        """


class Communicator(Protocol):
    """The ranks of one tensor-parallel group. Collectives copy bytes; no sum crosses ranks."""

    rank: int
    size: int
    capturable: bool  # whether `all_gather` may be part of a CUDA graph

    @property
    def shared_memory(self) -> HostArray | None:
        """int32 zeros that every rank sees. A CPU gathers through them, and not by `all_gather`.

        Setting the first to 1 makes every gather fail, those that wait and those to come.
        """

    def all_gather(self, out: Buffer, part: Buffer) -> None:
        """`out[r]` becomes rank r's `part`. Contiguous uint8 buffers: [size, n] and [n].

        `part` may be this rank's row of `out`.
        """


@dataclass(frozen=True)
class Norm:
    kind: Literal["rms", "layer"]
    weight: Buffer  # float32 [width]
    bias: Buffer | None
    eps: float


@dataclass(frozen=True)
class Attention:
    """One rank's heads. A `qkv` row is its query heads, then its key heads, then its values.

    With a `rope_dim` the attention is latent. There is one key for all heads, whose first
    `head_dim` elements are the value too, and the cache holds nothing else. Queries and the key
    have `rope_dim` more elements. A `qkv` row is then [num_heads, head_dim] and [num_heads,
    rope_dim] for the queries, and [head_dim] and [rope_dim] for the key.

    With `int8` the cache holds 8-bit codes, and `reference/int8_attention.py` defines the bits, for
    every arithmetic. Latent attention and encoders do not take it.
    """

    num_heads: int
    num_kv_heads: int
    head_dim: int  # even, at most MAX_HEAD_DIM
    scale: float
    window: int | None = None  # position p sees positions p - window + 1 to p
    soft_cap: float | None = None  # scores become cap * tanh(score / cap)
    rope_dim: int = 0  # at most MAX_HEAD_DIM
    int8: bool = False

    @property
    def query_width(self) -> int:
        return self.num_heads * (self.head_dim + self.rope_dim)

    @property
    def kv_width(self) -> int:
        """The elements that a position leaves in the cache."""
        latent = self.head_dim + self.rope_dim
        return latent if self.rope_dim else 2 * self.num_kv_heads * self.head_dim

    def kv_bytes(self, dtype: FloatType) -> int:
        """Returns the bytes of those elements, and of the 8-bit cache's float32 scales."""
        if self.int8:
            return self.kv_width + 2 * self.num_kv_heads * 4
        return self.kv_width * NUMPY_TYPES[dtype].itemsize


@dataclass(frozen=True)
class Routing:
    """How a row chooses `top_k` experts, and weighs them.

    Logits become scores, and an expert's merit is its score plus its bias. Experts form `groups`
    equal ranges, each with the merit of its best two together. The row chooses the best experts of
    the best `top_groups`. Ties go to the lowest id, and NaN counts as +inf.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # divide the chosen scores by their sum plus `epsilon`
    scale: float = 1.0  # then multiplies them
    groups: int = 1
    top_groups: int = 1
    epsilon: float = 1e-20


@dataclass(frozen=True)
class StateHeads:
    """One rank's heads of a delta rule or a scan. Neighbouring value heads share a q and a k."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int  # both at most MAX_HEAD_DIM
    value_dim: int

    @property
    def widths(self) -> tuple[int, int, int]:
        """The widths of the queries, keys and values, in their order in a `qkv` row."""
        keys = self.num_key_heads * self.key_dim
        return keys, keys, self.num_value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        return self.num_value_heads * self.key_dim * self.value_dim


@dataclass(frozen=True)
class Penalties:
    """One entry per penalised row. Its history is `tokens[slot, :length]`."""

    rows: HostArray  # int32
    slots: HostArray  # int32
    prompt_lengths: HostArray  # int32
    lengths: HostArray  # int32
    repetition: HostArray  # float32; divides positive and multiplies other logits in the history
    frequency: HostArray  # float32; then subtracted once for each use after the prompt
    presence: HostArray  # float32; then subtracted if there is any use after the prompt


@dataclass(frozen=True)
class Draws:
    """One entry per token to choose.

    Temperature 0 takes the largest logit, ties to the lowest id, and filters nothing. Otherwise
    logits are divided by the temperature and filtered by min-p, then top-k, then top-p, in the
    order (logit descending, id ascending). Top-p keeps the shortest prefix whose integer weights
    reach that share of the survivors' total. The winner has the largest sum of scaled logit and
    Gumbel noise, which is a function of (seed, choice, position, token id) alone.
    """

    rows: HostArray  # int32
    temperatures: HostArray  # float32
    top_ks: HostArray  # int32; 0 keeps all
    top_ps: HostArray  # float32; 1 keeps all
    min_ps: HostArray  # float32; 0 keeps all
    seeds: HostArray  # uint64
    choices: HostArray  # int32
    positions: HostArray  # int32
    write_back: HostArray  # bool: leave the scaled logits in the row, with -inf where filtered


@dataclass(frozen=True)
class Segments:
    """One entry per chunk to pool: `counts` rows from `first_rows`, of a sequence of `lengths`."""

    targets: HostArray  # int32: the row of `out` that carries this sequence from chunk to chunk
    first_rows: HostArray  # int32
    counts: HostArray  # int32
    starts: HostArray  # int32: the position of the chunk's first row
    lengths: HostArray  # int32


class Backend(Protocol):
    """One rank's device. Calls take effect in order; only a download's result waits for them."""

    dtype: FloatType
    arithmetic: Arithmetic
    cpu_isa: str | None
    pipeline_depth: int  # how many steps are worth having in flight

    @property
    def name(self) -> str:
        """What the bits depend on: the `Arithmetic`, unless a GPU is found to round otherwise."""

    # Memory

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Buffer:
        """Returns a buffer of zeros. On a CPU, its pages cost memory only once written."""

    def upload(self, out: Buffer, values: HostArray) -> None:
        """Same shape and dtype. The caller may change `values` as soon as this returns."""

    def download(self, x: Buffer) -> Callable[[], HostArray]:
        """Copy `x` as it stands at this point of the order. Call the result to wait for it."""

    def matrix(
        self,
        out_features: int,
        in_features: int,
        gated: bool = False,
        format: str | None = None,
        column_order: HostArray | None = None,
    ) -> Matrix:
        """Weights in the model dtype, zeros at first, or in one of `block_formats.FORMATS`.

        If gated: `out_features` gate rows, then as many more. A quantized matrix may have an int32
        `column_order`: its column j then meets `x[:, column_order[j]]`, as GPTQ's act-order needs.
        """

    def write_matrix(self, matrix: Matrix, first_row: int, values: HostArray) -> None:
        """Store rows in place, so that recorded programs see the change.

        `values` is [n, in_features] in the model dtype, and may then be a buffer of this backend.
        For a quantized matrix it is uint8 [n, row_bytes].
        """

    @property
    def write_matrix_alone(self) -> Callable[[Matrix, int, HostArray], None] | None:
        """`write_matrix` on the calling thread alone, or None if all writes need one thread.

        Any threads may call it and `upload` at once, for different rows.
        """

    def quantize(self, values: HostArray, format: str) -> HostArray:
        """Returns what `block_formats.quantize` does. Any threads may call this, and at once."""

    def matrix_group(self, matrices: Sequence[Matrix]) -> MatrixGroup:
        """Matrices of one shape and format, for `grouped_linear`. They can still be written."""

    def low_rank(
        self, num_slots: int, max_rank: int, out_features: int, in_features: int
    ) -> LowRank:
        """Empty slots for adapters' updates to one matrix."""

    def write_low_rank(
        self, low_rank: LowRank, slot: int, a: HostArray, b: HostArray, scale: float
    ) -> None:
        """Fill a slot in place, so that recorded programs see the change. Rank 0 empties it.

        `a` is [rank, in_features] and `b` is [out_features, rank], both in the model dtype.
        """

    def kv_block_bytes(self, num_layers: int, block_size: int, heads: Attention) -> int: ...

    def kv_caches(
        self, num_layers: int, num_blocks: int, block_size: int, heads: Attention
    ) -> Sequence[KVCache]:
        """Returns a cache for each layer. Any block size works; multiples of 16 are tuned."""

    def spare_device_bytes(self, utilization: float) -> int | None:
        """Returns the free bytes within that share of a GPU, or None if buffers are on the host."""

    def batch(self, max_sequences: int, max_rows: int) -> Batch: ...

    def record(self, body: Callable[[], None]) -> Callable[[], None]:
        """Return a fast way to run `body`, which calls the same ops on the same buffers always."""

    def merge(self, calls: Sequence[Callable[[], None]]) -> Sequence[Callable[[], None]]:
        """Returns calls with the same effect, of which some may run several ops in one launch.

        Only `functools.partial`s of this backend's ops are looked into. Where their buffers share
        memory, each row must share it only with the rows of the same number.
        """

    def self_check(self) -> None:
        """Raises RuntimeError if this device gets a small op wrong."""

    def close(self) -> None: ...

    # The forward pass. Where `rows` is None, an op works on every row of `out`.

    def lookup(self, out: Buffer, table: Buffer, batch: Batch) -> None:
        """int32: `out[row] = table[slot, position]`."""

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
        """float32 `out[row] (+)= table[ids[row] - first_id]`. Other ids leave the row alone."""

    def take_part(
        self, out: Buffer, parts: Buffer, ids: Buffer, ids_per_part: int, rows: Rows | None = None
    ) -> None:
        """`parts` is [rows, n * width]; `out[row]` becomes its part `ids[row] // ids_per_part`."""

    def copy_rows(
        self, out: Buffer, x: Buffer, rows: Rows | None = None, *, index: Buffer | None = None
    ) -> None:
        """`out[row] = x[index[row]]`, or `x[row]`. Equal dtypes, or float32 to the model dtype."""

    def take_columns(
        self, out: Buffer, x: Buffer, columns: Sequence[tuple[int, int]], rows: Rows | None = None
    ) -> None:
        """`out` becomes those ranges of the columns of `x`, side by side. Equal dtypes."""

    def norm(
        self,
        out: Buffer,
        x: Buffer,
        norm: Norm,
        rows: Rows | None = None,
        *,
        accumulate: bool = False,
    ) -> None:
        """Norm each group of `len(norm.weight)` columns of float32 `x` by itself.

        `out` is float32, where it may be `x`, or has the model dtype. To accumulate it is float32,
        and gets the bits of a norm and then an addition.
        """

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
        """`out = plus + activation(x + bias) * times`, with the bits of `linear`'s epilogue.

        Each step rounds to float32, which all inputs are. `bias` is [width]. A `times` buffer is
        [rows, n] or [n], and each factor serves width / n neighbouring columns. `out` is float32,
        where it may be any input of its width, or has the model dtype.
        """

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
        """`out (+)= activation(x @ matrix.T + bias) * partner * scale`, from left to right.

        A gated matrix's second half gives the partner. Each step after the sum rounds to float32.
        `x` has the model dtype; `out` has it too or is float32, as it must be to accumulate.
        `bias` is float32, one per row of the matrix. A column's bits do not depend on which other
        columns the matrix has, and it may have none. `reference/quantized.py` defines the product
        with a quantized matrix, to the bit. In a float16 model, one of integers also takes a
        float32 `x`, and first rounds each value to float16 unless that would make it infinite.
        """

    def add_low_rank(
        self, out: Buffer, x: Buffer, low_rank: LowRank, slots: Buffer, rows: Rows | None = None
    ) -> None:
        """float32 `out[row] += (x[row] @ a.T) @ b.T * scale`, with those of int32 `slots[row]`.

        The bits are those of `linear` into the model dtype, and then `linear` with `scale` and
        `accumulate`. A row whose slot is empty, or is none such as -1, is not touched.
        """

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
        """Turn the first r elements of each head of float32 `x`, and copy the rest.

        `rotary` is float32 [positions, r], cosines then sines, and r is even. Element i turns with
        i + r / 2, or 2i with 2i + 1 if interleaved. With `by_row`, `rotary` has a row for each row
        of `x` instead. `out` is float32, where it may be `x`, or has the model dtype.
        """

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
        """Norm each head, rotate queries and keys, and write keys and values to the cache.

        The bits are those of `norm`, then `rotate`, then a plain store. Queries stay in float32
        `qkv`, whose other columns may be overwritten. `block_table` is int32 [slots, blocks].
        Latent attention takes no norms and no rotary. Only the 8-bit cache takes a `key_shift`,
        float32 [num_kv_heads * head_dim], which is added to the keys after the rotary.
        """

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
        """Causal attention of float32 `q` over the cache. `out` has the model dtype or float32.

        What the cache and the table hold past a row's position may be anything, NaN too.
        `sinks` is float32 [num_heads]: one more score in each softmax, neither scaled nor capped,
        whose value is zero. `ahead` is int32 [rows], which only `upload` writes: each row also sees
        so many later rows of its chunk, and no row's sight ends before an earlier row's.
        """

    def encoder_attention(
        self,
        out: Buffer,
        qkv: Buffer,
        batch: Batch,
        heads: Attention,
        *,
        position_bias: Buffer | None = None,
    ) -> None:
        """Non-causal attention within each whole sequence. `qkv` has the model dtype.

        `out` has it too, or is float32.
        With a window w, position p sees p - w + 1 to p + w - 1. `position_bias` is finite float32
        [num_heads, 2 * reach + 1]: entry `clip(key - query, -reach, reach) + reach` is added to
        the scaled score, before any soft cap.
        """

    def all_gather(
        self, x: Buffer, columns: Sequence[tuple[int, int]], rows: Rows | None = None
    ) -> None:
        """Rank r holds the range `columns[r]` of `x`; afterwards every rank holds them all.

        Ranges may be uneven, empty or shared by several ranks. With one rank this does nothing.
        """

    # Experts. A row has k choices, and a part of its columns for each. Ids are whole numbers in
    # float32, so that they travel as any other value does.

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
        """Fill `ids` and `weights`, [rows, k], best first. The ids are valid whatever the logits.

        `bias` and `scales` are [experts]. A weight is multiplied last by its expert's scale.
        """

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
        """Part j of a row of `out` gets the bits of `linear` with the matrix `ids[row, j]`.

        `x` has a part for each choice, or one for all. `bias` holds the matrices' biases, one after
        another. An id outside the group leaves its part alone. No other matrix is read.
        """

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
        """`out = g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1)`, g = min(gate, limit).

        The inputs are float32, and NaN passes. `out` is float32 or has the model dtype.
        """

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
        """float32 `out (+)= (the sum of weights[row, j] * part j, from j = 0 up) * scale`.

        The sum, the product with the scale and the addition each round to float32.
        """

    # Recurrences, in float32, which take one position after another. `states` is [states, size],
    # and a state's layout is private. `routes` is int32 [rows, 2]. A chunk goes on from the state
    # in column 0 of its first row, or from zeros if it starts at position 0. The state after each
    # row is written to the one in column 1, unless that is -1. A chunk may write the state that it
    # read, but none that another chunk reads or writes. `out` overlaps no input.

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
        """`out[p] = activation(bias + sum of taps[j] * x[p - n + 1 + j])`, column by column.

        `taps` is [n, width], and a state has (n - 1) * width elements.
        """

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
        """The gated delta rule. Each value head has a state S, [key_dim, value_dim], and does

            S *= exp(-exp(log_rate) * softplus(a + step_bias))
            S += outer(k, (v - k @ S) * sigmoid(b))
            out = q @ S / sqrt(key_dim)

        with q and k each divided by sqrt(its squared length + 1e-6). A row of `gates` is every
        value head's a, then their b. `log_rates` and `step_biases` are [value heads].
        """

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
        """Mamba-2's scan, whose C, B and x are q, k and v. Each value head has a state S, and does

            step = softplus(a + step_bias)
            S = S * exp(-exp(log_rate) * step) + outer(k, v * step)
            out = q @ S + skip * v

        A row of `gates` is every value head's a. The three vectors are [value heads].
        """

    # Sampling. `logits` is float32 [rows, vocab], and no op makes a second array of that size.

    def scatter(
        self, table: Buffer, slots: HostArray, columns: HostArray, values: Buffer | HostArray
    ) -> None:
        """int32: `table[slots[i], columns[i]] = values[i]`, each place at most once."""

    def penalize(self, logits: Buffer, tokens: Buffer, penalties: Penalties) -> None: ...

    def add_bias(self, logits: Buffer, rows: HostArray, ids: HostArray, biases: HostArray) -> None:
        """`logits[rows[i], ids[i]] += biases[i]`, each place at most once; -inf bans a token."""

    def mask(self, logits: Buffer, rows: HostArray, allowed: HostArray) -> None:
        """Set -inf where bit `id % 32` of int32 `allowed[i, id // 32]` is clear."""

    def sample(self, out: Buffer, logits: Buffer, draws: Draws) -> None:
        """int32 `out[i]` becomes the token, or -1 if the row has NaN, +inf or only -inf."""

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
        """Score tokens of `logits[rows[i]]`. `ids`, `values` and `ranks` are [len(rows), width].

        The first `num_given` columns of `ids` are inputs, and negative ones are skipped. The next
        `num_top[i]` become the best tokens. Values are log-softmax where `normalize[i]` and plain
        logits elsewhere. Ranks count from 1 in the order (logit descending, id ascending).
        """

    # Pooling

    def pool(self, out: Buffer, x: Buffer, mode: PoolMode, segments: Segments) -> None:
        """Fold float32 rows into `out` one by one, so that chunking cannot change the result.

        Position 0 starts a sequence afresh, and its last position finishes the division. A
        weighted mean gives position p the weight p + 1.
        """

    def activate_rows(self, x: Buffer, activation: RowActivation) -> None:
        """Activates float32 rows in place. "normalize" divides by max(a row's length, 1e-12)."""
