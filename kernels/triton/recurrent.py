"""The convolution, the delta rule and the selective scan: the CPU's arithmetic, step for step.

A program owns some columns of one chunk and walks its rows in order. So no other program touches
its part of a state, and the chunk may write the state that it read.
"""

import triton.language as tl

from samebit.kernels.interface import Activation, StateHeads
from samebit.kernels.triton.elementary import activate, exp, softplus, times_sigmoid
from samebit.kernels.triton.language import dot, inline, kernel, live_rows, multiply
from samebit.kernels.triton.launcher import AnyBatch, Launcher, Tensor, ceil_div, power_of_two
from samebit.kernels.triton.norms import sum_in_lanes

COLUMNS = tl.constexpr(64)  # of a convolution, in a program
STATE_COLUMNS = tl.constexpr(32)  # of a head's state, in a program
HEADS = tl.constexpr(32)  # (row, value head) pairs in a program
EPSILON = tl.constexpr(1e-6)


@inline
def _own_chunk(
    first_rows: tl.tensor, positions: tl.tensor, routes: tl.tensor, routes_stride: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Returns the first and end rows of this program's chunk, and its initial state or -1."""
    first, end = tl.load(first_rows + tl.program_id(0)), tl.load(first_rows + tl.program_id(0) + 1)
    state = tl.load(routes + first * routes_stride, mask=tl.load(positions + first) > 0, other=-1)
    return first, end, state.to(tl.int64)


@kernel("out", "x", "taps", "bias", "states", "width", "out_stride", "x_stride", "states_stride")
def _causal_conv(
    out: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    routes: tl.tensor,
    header: tl.tensor,
    first_rows: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    taps_stride: tl.tensor,
    states_stride: tl.tensor,
    routes_stride: tl.tensor,
    REACH: tl.constexpr,
    ROWS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A state is the last REACH inputs, the oldest first. Only the first ROWS rows reach it."""
    if tl.program_id(0) >= tl.load(header + 1):
        return
    first, end, state = _own_chunk(first_rows, positions, routes, routes_stride)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside, history = columns < width, states + state * states_stride + columns
    for start in range(first, end, ROWS):
        rows = (start + tl.arange(0, ROWS))[:, None]
        mask = (rows < end) & inside
        sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        if bias is not None:
            sums = tl.broadcast_to(tl.load(bias + columns, mask=inside), sums.shape)
        inputs = ()
        for tap in tl.static_range(REACH + 1):
            sources = rows - REACH + tap
            is_new = sources >= first
            new = tl.load(x + sources.to(tl.int64) * x_stride + columns, mask=mask & is_new)
            is_old = mask & (tl.where(is_new, -1, state) >= 0)
            old = tl.load(history + (sources - first + REACH) * width, mask=is_old, other=0.0)
            inputs += (tl.where(is_new, new, old),)  # type: ignore[assignment]
            weights = tl.load(taps + tap * taps_stride + columns, mask=inside)
            sums = tl.fma(weights, inputs[tap], sums)
        tl.store(out + rows.to(tl.int64) * out_stride + columns, activate(sums, ACTIVATION), mask)

        kept = tl.load(routes + rows * routes_stride + 1, mask=rows < end, other=-1)
        # If several rows name one state, only the last writes it.
        is_last = tl.max(tl.where(kept == tl.trans(kept), tl.trans(rows), 0), 1)[:, None] == rows
        places, mask = states + kept.to(tl.int64) * states_stride + columns, mask & (kept >= 0)
        tl.debug_barrier()  # every warp has read the history, and made its earlier stores
        for age in tl.static_range(REACH):
            tl.store(places + age * width, inputs[age + 1], mask & is_last)


@kernel()
def _factors(
    factors: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    log_rates: tl.tensor,
    step_biases: tl.tensor,
    skips: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    num_key_heads: tl.tensor,
    qkv_stride: tl.tensor,
    gates_stride: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
) -> None:
    """Computes `_advance_heads`' factors that need no state, as [rows, value heads, 4]."""
    numbers = (tl.program_id(0) * HEADS + tl.arange(0, HEADS))[:, None]
    num_heads = num_key_heads * GROUP
    rows, heads = (numbers // num_heads).to(tl.int64), numbers % num_heads
    live = rows < live_rows(count, limit)
    gates += rows * gates_stride + heads
    steps = softplus(tl.load(gates, mask=live) + tl.load(step_biases + heads))
    decay = exp(0.0 - multiply(exp(tl.load(log_rates + heads)), steps))
    if skips is None:
        queries = qkv + rows * qkv_stride + heads // GROUP * KEY_DIM
        q_squares = sum_in_lanes(queries, live, 0.0, KEY_DIM, "squares")
        k_squares = sum_in_lanes(queries + num_key_heads * KEY_DIM, live, 0.0, KEY_DIM, "squares")
        q_scale = tl.div_rn(1.0, tl.sqrt_rn((q_squares + EPSILON) * KEY_DIM))
        k_scale = tl.div_rn(1.0, tl.sqrt_rn(k_squares + EPSILON))
        strength = times_sigmoid(1.0, tl.load(gates + num_heads, mask=live))
        values = (decay, strength * k_scale, q_scale, decay * k_scale)
    else:
        values = (decay, steps, tl.load(skips + heads))  # type: ignore[assignment]
    for i in tl.static_range(len(values)):
        tl.store(factors + 4 * numbers + i, values[i], mask=live)


@inline
def _read_state(
    state: tl.tensor, probes: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the state's products with the two vectors that `probes` [2, dims] points to."""
    vectors = tl.load(probes, mask=real[None, :], other=0.0)
    products = dot(vectors, state, tl.full((2, state.shape[1]), 0.0, tl.float32))
    first, second = tl.split(tl.trans(products))
    return first, second


@kernel("qkv", "states", "qkv_stride", "states_stride")
def _advance_heads(
    out: tl.tensor,
    qkv: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    routes: tl.tensor,
    header: tl.tensor,
    first_rows: tl.tensor,
    positions: tl.tensor,
    out_stride: tl.tensor,
    qkv_stride: tl.tensor,
    states_stride: tl.tensor,
    routes_stride: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    IS_DELTA: tl.constexpr,
) -> None:
    """Runs the delta rule or the scan. A state is [key heads, KEY_DIM, the key's values]."""
    if tl.program_id(0) >= tl.load(header + 1):
        return
    first, end, source = _own_chunk(first_rows, positions, routes, routes_stride)
    WIDTH: tl.constexpr = GROUP * VALUE_DIM
    key_head, num_key_heads = tl.program_id(2), tl.num_programs(2)
    columns = tl.program_id(1) * STATE_COLUMNS + tl.arange(0, STATE_COLUMNS)
    # The padding comes first, where it leaves each chain of FMAs at +0.
    dims = tl.arange(0, PADDED_KEY_DIM) - (PADDED_KEY_DIM - KEY_DIM)
    real, inside, to_keys = dims >= 0, columns < WIDTH, num_key_heads * KEY_DIM
    dims += key_head * KEY_DIM
    states, in_state = states + (dims[:, None] * WIDTH + columns), real[:, None] & inside
    columns += key_head * WIDTH
    state = tl.full(in_state.shape, 0.0, tl.float32)
    if source >= 0:
        state = tl.load(states + source * states_stride, mask=in_state, other=0.0)

    qkv += first.to(tl.int64) * qkv_stride
    is_key = tl.arange(0, 2)[:, None]  # a state is read with a query and with the next key
    _, recalled = _read_state(state, qkv + dims + is_key * to_keys, real)
    for row in range(first.to(tl.int64), end.to(tl.int64)):
        own = factors + 4 * (row * (num_key_heads * GROUP) + columns // VALUE_DIM)
        decay, change_scale = tl.load(own, mask=inside), tl.load(own + 1, mask=inside)
        out_scale = tl.load(own + 2, mask=inside)  # of the sums, or in the scan of the value
        value = tl.load(qkv + 2 * to_keys + columns, mask=inside)
        if IS_DELTA:
            value -= multiply(recalled, tl.load(own + 3, mask=inside))
        change = value * change_scale
        key = tl.load(qkv + to_keys + dims, mask=real)
        state = tl.where(real[:, None], tl.fma(key[:, None], change, state * decay), 0.0)
        to_next_key = to_keys + tl.where(row + 1 < end, qkv_stride, 0)
        sums, recalled = _read_state(state, qkv + dims + is_key * to_next_key, real)
        sums = sums * out_scale if IS_DELTA else tl.fma(out_scale, value, sums)
        tl.store(out + row * out_stride + columns, sums, mask=inside)
        kept = tl.load(routes + row * routes_stride + 1)
        if kept >= 0:
            tl.store(states + kept.to(tl.int64) * states_stride, state, mask=in_state)
        qkv += qkv_stride


def causal_conv(
    launcher: Launcher,
    out: Tensor,
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    routes: Tensor,
    batch: AnyBatch,
    *,
    bias: Tensor | None = None,
    activation: Activation = "identity",
) -> None:
    header, _ = launcher.extent(batch.rows, out)
    reach, width = len(taps) - 1, out.shape[1]
    launcher.launch(
        _causal_conv,
        (batch.chunk_limit, ceil_div(width, COLUMNS.value)),
        *(out, x, taps, bias, states, routes, header, batch.first_rows, batch.positions, width),
        *(buffer.stride(0) for buffer in (out, x, taps, states, routes)),
        REACH=reach,
        ROWS=max(16, power_of_two(reach)),
        ACTIVATION=activation,
    )


def delta_rule(
    launcher: Launcher,
    out: Tensor,
    qkv: Tensor,
    gates: Tensor,
    log_rates: Tensor,
    step_biases: Tensor,
    states: Tensor,
    routes: Tensor,
    batch: AnyBatch,
    heads: StateHeads,
) -> None:
    by_head = (log_rates, step_biases, None)
    _launch_heads(launcher, out, qkv, gates, by_head, states, routes, batch, heads)


def selective_scan(
    launcher: Launcher,
    out: Tensor,
    qkv: Tensor,
    gates: Tensor,
    log_rates: Tensor,
    step_biases: Tensor,
    skips: Tensor,
    states: Tensor,
    routes: Tensor,
    batch: AnyBatch,
    heads: StateHeads,
) -> None:
    by_head = (log_rates, step_biases, skips)
    _launch_heads(launcher, out, qkv, gates, by_head, states, routes, batch, heads)


def _launch_heads(
    launcher: Launcher,
    out: Tensor,
    qkv: Tensor,
    gates: Tensor,
    by_head: tuple[Tensor, Tensor, Tensor | None],
    states: Tensor,
    routes: Tensor,
    batch: AnyBatch,
    heads: StateHeads,
) -> None:
    """`by_head` is the log rates, the step biases and the skips, which the delta rule lacks."""
    extent = launcher.extent(batch.rows, out)
    if heads.num_key_heads == 0:
        return
    group = heads.num_value_heads // heads.num_key_heads
    factors = launcher.borrow((extent.limit, heads.num_value_heads, 4), out.dtype)
    launcher.launch(
        _factors,
        (ceil_div(extent.limit * heads.num_value_heads, HEADS.value),),
        *(factors, qkv, gates, *by_head, *extent, heads.num_key_heads),
        *(qkv.stride(0), gates.stride(0)),
        GROUP=group,
        KEY_DIM=heads.key_dim,
    )
    padded_key_dim = max(power_of_two(heads.key_dim), 16)
    parts = ceil_div(group * heads.value_dim, STATE_COLUMNS.value)
    launcher.launch(
        _advance_heads,
        (batch.chunk_limit, parts, heads.num_key_heads),
        *(out, qkv, factors, states, routes, batch.header, batch.first_rows, batch.positions),
        *(buffer.stride(0) for buffer in (out, qkv, states, routes)),
        GROUP=group,
        KEY_DIM=heads.key_dim,
        VALUE_DIM=heads.value_dim,
        PADDED_KEY_DIM=padded_key_dim,
        IS_DELTA=by_head[2] is None,
        num_warps=max(4, padded_key_dim // 32),
    )
