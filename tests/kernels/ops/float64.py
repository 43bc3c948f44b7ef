"""The oracle for accuracy: each op by its textbook formula, in float64 and with NumPy's functions.

It rounds when it stores, and to float32 between the steps of a fused op. It takes from the
reference backend only the ops that move data, and the product with a quantized matrix.
"""

import math

import numpy as np

from samebit.kernels.dtypes import convert
from samebit.kernels.reference.backend import DenseMatrix, ReferenceBackend


class Float64Backend(ReferenceBackend):
    def norm(self, out, x, norm, rows=None, *, accumulate=False):
        for row in row_numbers(out, rows):
            groups = widen(x[row]).reshape(-1, norm.weight.shape[0])
            store(out[row], normalized(groups, norm).ravel(), accumulate)

    def pointwise(
        self, out, x, rows=None, *, bias=None, activation="identity", times=None, plus=None
    ):
        for row in row_numbers(out, rows):
            y = activated(biased(widen(x[row]), bias), activation)
            if times is not None:
                factors = np.asarray(times, np.float32)
                factors = factors[row] if factors.ndim == 2 else factors
                y = rounded(y.reshape(factors.size, -1) * factors.reshape(-1, 1)).ravel()
            store(out[row], y if plus is None else plus[row] + y)

    def linear(
        self,
        out,
        x,
        matrix,
        rows=None,
        *,
        bias=None,
        activation="identity",
        scale=1.0,
        accumulate=False,
    ):
        x = x[: len(row_numbers(out, rows))]
        if isinstance(matrix, DenseMatrix):
            products = rounded(np.vecdot(widen(matrix.stored), widen(x)[:, None]))
        else:
            products = widen(matrix.product(x))
        for row, sums in enumerate(biased(products, bias)):
            gate, partner = np.split(sums, 2) if matrix.gated else (sums, np.ones(1))
            y = rounded(activated(gate, activation) * partner)
            store(out[row], rounded(y * np.float32(scale)), accumulate)

    def rotate(self, out, x, rotary, batch, head_dim, *, interleaved=False):
        for row, (_, position) in enumerate(batch.places()):
            by_head = widen(x[row]).reshape(-1, head_dim)
            store(out[row], _rotated(by_head, rotary[position], interleaved).ravel())

    def store_kv(
        self,
        qkv,
        cache,
        block_table,
        batch,
        heads,
        *,
        rotary=None,
        interleaved=False,
        q_norm=None,
        k_norm=None,
        v_norm=None,
    ):
        for row, (slot, position) in enumerate(batch.places()):
            block, offset = divmod(position, cache.shape[1])
            entry = cache[block_table[slot, block], offset]
            if heads.rope_dim:
                store(entry, widen(qkv[row, heads.query_width :]))
                continue
            queries, keys, values = _split_heads(widen(qkv[row]), heads)
            if q_norm is not None:
                queries = normalized(queries, q_norm)
            if k_norm is not None:
                keys = normalized(keys, k_norm)
            if v_norm is not None:
                values = normalized(values, v_norm)
            if rotary is not None:
                queries = _rotated(queries, rotary[position], interleaved)
                keys = _rotated(keys, rotary[position], interleaved)
            store(qkv[row, : queries.size], queries.ravel())
            store(entry, np.stack([keys, values]).ravel())

    def attention(self, out, q, cache, block_table, batch, heads, *, sinks=None, ahead=None):
        count, dim = heads.num_heads, heads.head_dim
        for row, (slot, position) in enumerate(batch.places()):
            first = 0 if heads.window is None else max(0, position - heads.window + 1)
            last = position if ahead is None else position + ahead[row]
            blocks, offsets = np.divmod(np.arange(first, last + 1), cache.shape[1])
            seen = widen(cache[block_table[slot, blocks], offsets])
            if heads.rope_dim:
                keys, values = seen[:, None], seen[:, None, :dim]
            else:
                keys, values = np.split(seen.reshape(len(seen), -1, dim), 2, axis=1)
            parts = np.split(widen(q[row, : heads.query_width]), [count * dim])
            queries = np.hstack([part.reshape(count, -1) for part in parts])
            store(out[row], _attended(queries, keys, values, heads, sinks=sinks))

    def encoder_attention(self, out, qkv, batch, heads, *, position_bias=None):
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
                store(out[first + position], attended)
            first += count

    def route(self, ids, weights, logits, routing, rows=None, *, bias=None, scales=None):
        score = softmax if routing.scoring == "softmax" else sigmoid
        for row in row_numbers(ids, rows):
            with np.errstate(invalid="ignore"):
                scores = rounded(score(widen(logits[row])))
            chosen = _chosen(scores if bias is None else rounded(scores + bias), routing)
            shares = scores[chosen]
            shares = shares / (shares.sum() + routing.epsilon if routing.normalize else 1)
            ids[row] = chosen
            store(weights[row], shares * routing.scale * (1 if scales is None else scales[chosen]))

    def clamped_gate(self, out, gate, up, rows=None, *, alpha, limit):
        for row in row_numbers(out, rows):
            g, u = widen(gate[row]).clip(None, limit), widen(up[row]).clip(-limit, limit)
            with np.errstate(invalid="ignore"):
                store(out[row], rounded(g * sigmoid(alpha * g) * (u + 1)))

    def combine(self, out, parts, weights, rows=None, *, scale=1.0, accumulate=False):
        for row in row_numbers(out, rows):
            by_choice = widen(parts[row]).reshape(weights.shape[1], out.shape[1])
            total = rounded((weights[row, :, None] * by_choice).sum(axis=0))
            store(out[row], rounded(total * np.float32(scale)), accumulate)

    def causal_conv(self, out, x, taps, states, routes, batch, *, bias=None, activation="identity"):

        def advance(state, row):
            inputs = np.concatenate([state, x[row]]).reshape(taps.shape)
            sums = (inputs * taps).sum(axis=0) + (0 if bias is None else bias)
            store(out[row], activated(rounded(sums), activation))
            return inputs[1:]

        _recur(advance, states, routes, batch)

    def delta_rule(self, out, qkv, gates, log_rates, step_biases, states, routes, batch, heads):

        def unit_heads(x):
            """[value heads, key_dim, 1]"""
            x = x.reshape(heads.num_key_heads, heads.key_dim, 1)
            x = x / np.sqrt(np.square(x).sum(axis=1, keepdims=True) + 1e-6)
            return np.repeat(x, heads.num_value_heads // heads.num_key_heads, axis=0)

        def advance(state, row):
            q, k, v = np.split(widen(qkv[row]), np.cumsum(heads.widths[:2]))
            q, k, v = unit_heads(q), unit_heads(k), v.reshape(-1, 1, heads.value_dim)
            steps, logits = np.split(widen(gates[row]), 2)
            decays = np.exp(-np.exp(widen(log_rates)) * np.logaddexp(0, steps + step_biases))
            state = state.reshape(-1, heads.key_dim, heads.value_dim) * decays[:, None, None]
            recalled = (k * state).sum(axis=1, keepdims=True)
            state = rounded(state + k * (v - recalled) * sigmoid(logits)[:, None, None])
            store(out[row], (q * state).sum(axis=1).ravel() / np.sqrt(heads.key_dim))
            return state

        _recur(advance, states, routes, batch)

    def selective_scan(
        self, out, qkv, gates, log_rates, step_biases, skips, states, routes, batch, heads
    ):
        groups = heads.num_key_heads

        def advance(state, row):  # as [groups, heads of a group, value_dim, key_dim]
            c, b, x = np.split(widen(qkv[row]), np.cumsum(heads.widths[:2]))
            c, b = (each.reshape(groups, 1, 1, -1) for each in (c, b))
            x = x.reshape(groups, -1, heads.value_dim, 1)
            steps = np.logaddexp(0, widen(gates[row]) + step_biases).reshape(groups, -1, 1, 1)
            decays = np.exp(-np.exp(widen(log_rates)).reshape(steps.shape) * steps)
            state = rounded(state.reshape(*x.shape[:3], -1) * decays + steps * x * b)
            y = (state * c).sum(axis=3, keepdims=True) + skips.reshape(steps.shape) * x
            store(out[row], y.ravel())
            return state

        _recur(advance, states, routes, batch)

    def penalize(self, logits, tokens, penalties):
        for i, row in enumerate(penalties.rows):
            history = tokens[penalties.slots[i], : penalties.lengths[i]]
            output = history[penalties.prompt_lengths[i] :]
            values, factor = widen(logits[row]), penalties.repetition[i]
            seen = np.unique(history[history >= 0])
            values[seen] = np.where(values[seen] > 0, values[seen] / factor, values[seen] * factor)
            used, uses = np.unique(output[output >= 0], return_counts=True)
            values[used] -= uses * penalties.frequency[i] + penalties.presence[i]
            store(logits[row], values)

    def sample(self, out, logits, draws):
        for i, row in enumerate(draws.rows):
            if not np.isfinite(logits[row].max()):
                out[i] = -1
            elif draws.temperatures[i] == 0:
                out[i] = logits[row].argmax()
            else:
                scaled = widen(logits[row]) / draws.temperatures[i]
                kept = _survivors(scaled, draws.min_ps[i], draws.top_ks[i], draws.top_ps[i])
                key = [int(part[i]) for part in (draws.seeds, draws.choices, draws.positions)]
                noise = np.random.default_rng(key).gumbel(size=len(scaled))
                out[i] = kept[(scaled + noise)[kept].argmax()]
                if draws.write_back[i]:
                    logits[row] = -np.inf
                    logits[row, kept] = scaled[kept]

    def logprobs(self, ids, values, ranks, logits, rows, *, num_given, num_top, normalize):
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

    def pool(self, out, x, mode, segments):
        for i, target in enumerate(segments.targets):
            for offset in range(segments.counts[i]):
                position = int(segments.starts[i]) + offset
                row = widen(x[segments.first_rows[i] + offset])
                total = row if position == 0 else _folded(widen(out[target]), row, position, mode)
                if position == segments.lengths[i] - 1:
                    total /= _pool_divisor(position + 1, mode)
                store(out[target], total)

    def activate_rows(self, x, activation):
        for row in x:
            values = widen(row)
            if activation == "softmax":
                store(row, softmax(values))
            elif activation == "sigmoid":
                store(row, sigmoid(values))
            else:
                store(row, values / max(math.sqrt(np.square(values).sum()), 1e-12))

    def add_low_rank(self, out, x, low_rank, slots, rows=None):
        for row in row_numbers(out, rows):
            if update := low_rank.get(int(slots[row])):
                inner = convert(rounded(widen(update.a) @ widen(x[row])), self.dtype)
                sums = rounded(widen(update.b) @ widen(inner))
                store(out[row], rounded(sums * update.scale), accumulate=True)


def row_numbers(out, rows):
    return range(len(out) if rows is None else rows.count)


def widen(values):
    """An exact float64 copy of an array of any of the float types."""
    return convert(values, "float32").astype(np.float64)


def rounded(values):
    with np.errstate(over="ignore"):
        return values.astype(np.float32).astype(np.float64)


def store(out, values, accumulate=False):
    values = convert(values + out if accumulate else values, "float32")
    with np.errstate(over="ignore"):
        out[...] = convert(values, "bfloat16") if out.dtype == np.uint16 else values


def normalized(x, norm):
    if norm.kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    size = np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + norm.eps)
    bias = 0 if norm.bias is None else np.asarray(norm.bias)
    return rounded(x / size * np.asarray(norm.weight) + bias)


def biased(x, bias):
    return x if bias is None else rounded(x + bias)


def sigmoid(x):
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def softmax(x):
    weights = np.exp(x - x.max())
    return np.asarray(weights / weights.sum())


def activated(x, activation):
    match activation:
        case "silu":
            x = x * sigmoid(x)
        case "gelu":
            x = x / 2 * np.array([math.erfc(-value / math.sqrt(2)) for value in x])
        case "gelu_tanh":
            x = x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        case "relu":
            x = np.maximum(x, 0)
        case "sigmoid":
            x = sigmoid(x)
        case "tanh":
            x = np.tanh(x)
    return rounded(x)


def _split_heads(qkv, heads):
    """[..., width] becomes queries, keys and values, each [..., heads, head_dim]."""
    by_head = qkv.reshape(*qkv.shape[:-1], -1, heads.head_dim)
    return np.split(by_head, [heads.num_heads, heads.num_heads + heads.num_kv_heads], axis=-2)


def _rotated(x, angles, interleaved):
    """`x` is [heads, head_dim]."""
    cos, sin = np.split(angles, 2)
    turning = np.arange(len(angles))
    low, high = (turning[::2], turning[1::2]) if interleaved else np.split(turning, 2)
    out = x.copy()
    out[:, low] = x[:, low] * cos - x[:, high] * sin
    out[:, high] = x[:, high] * cos + x[:, low] * sin
    return out


def _attended(queries, keys, values, heads, biases=None, sinks=None):
    """`queries` is [heads, width]; `keys` and `values` are [positions, kv_heads, width]."""
    out = np.empty((heads.num_heads, heads.head_dim))
    for head, query in enumerate(queries):
        kv_head = head // (heads.num_heads // heads.num_kv_heads)
        scores = (keys[:, kv_head] * query).sum(axis=1) * heads.scale
        if biases is not None:
            scores += biases[head]
        if heads.soft_cap is not None:
            scores = heads.soft_cap * np.tanh(scores / heads.soft_cap)
        weights = softmax(scores) if sinks is None else softmax(np.append(scores, sinks[head]))[:-1]
        out[head] = (weights[:, None] * values[:, kv_head]).sum(axis=0)
    return out.ravel()


def _chosen(merits, routing):
    members = np.arange(len(merits)).reshape(routing.groups, -1)
    totals = np.array([merits[ids][_best(merits[ids], 2)].sum() for ids in members])
    offered = np.sort(members[_best(rounded(totals), routing.top_groups)], axis=None)
    return offered[_best(merits[offered], routing.top_k)]


def _best(merits, count):
    return np.argsort(-np.where(np.isnan(merits), np.inf, merits), kind="stable")[:count]


@np.errstate(invalid="ignore")
def _recur(advance, states, routes, batch):
    """`advance` computes one row from a flat state, and returns the next state."""
    first = 0
    for _, start, count in batch.chunks:
        state = widen(states[routes[first, 0]]) if start else np.zeros(states.shape[1])
        for row in range(first, first + count):
            state = advance(state, row).ravel()
            if routes[row, 1] >= 0:
                store(states[routes[row, 1]], state)
        first += count


def _best_first(logits):
    return np.argsort(-logits, kind="stable")


def _survivors(scaled, min_p, top_k, top_p):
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


def _folded(total, row, position, mode):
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


def _pool_divisor(length, mode):
    divisors = {
        "mean": length,
        "mean_sqrt_len": math.sqrt(length),
        "weighted_mean": length * (length + 1) / 2,
    }
    return divisors.get(mode, 1)
