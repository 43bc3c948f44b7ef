"""Logit processing, sampling and logprobs.

Each backend has its own noise, so random draws are checked by support and by distribution.
"""

import numpy as np

from samebit.kernels.interface import Draws, Penalties
from tests.kernels.ops.harness import (
    FULL,
    Device,
    assert_like_reference,
    assert_same_bits,
    floats,
    ints,
    normal,
)

# A fair sampler passes this, on five outcomes, in all but one run in 200,000.
CHI_SQUARED_LIMIT = 30


def _sample(device, logits, rows=None, **given):
    """Return the tokens and what became of the logits. A setting is one value or one a draw."""
    rows = np.arange(len(logits)) if rows is None else rows
    fields = {
        "temperatures": (1, np.float32),
        "top_ks": (0, np.int32),
        "top_ps": (1, np.float32),
        "min_ps": (0, np.float32),
        "seeds": (np.arange(len(rows)), np.uint64),
        "choices": (0, np.int32),
        "positions": (0, np.int32),
        "write_back": (False, np.bool_),
    }
    settings = {
        name: np.broadcast_to(np.array(given.pop(name, default), dtype), len(rows)).copy()
        for name, (default, dtype) in fields.items()
    }
    out, buffer = device.filled(len(rows), "int32"), device.put(logits)
    device.backend.sample(out, buffer, Draws(ints(rows), **settings, **given))
    return device.get(out), device.get(buffer)


def _tied(seed, num_rows, vocab):
    """Logits on a coarse grid, so that most values occur many times."""
    return np.round(normal(seed, num_rows, vocab) * 3) + np.float32(0)


def scatter_writes_host_and_device_values(backend, size=FULL):
    def run(device):
        table = device.filled((4, 9), "int32")
        device.backend.scatter(table, ints([3, 0, 3]), ints([8, 0, 1]), ints([5, 6, 7]))
        device.backend.scatter(table, ints([1, 3]), ints([4, 1]), device.put(ints([11, 12])))
        device.backend.scatter(table, ints([]), ints([]), ints([]))
        return device.get(table)

    assert_like_reference(backend, run, what="scatter")


def penalties_count_each_token_rightly(backend, size=FULL):
    def run(device, vocab):
        tokens = np.random.default_rng(0).integers(vocab - 30, vocab, (3, 150), np.int32)
        tokens[:, ::7], tokens[1, 30] = 0, -1  # -1 is what a failed draw leaves
        logits = device.put(normal(1, 5, vocab) * 3)
        penalties = Penalties(
            rows=ints([4, 0, 1, 3]),
            slots=ints([0, 2, 1, 1]),
            prompt_lengths=ints([10, 5, 20, 20]),
            lengths=ints([150, 5, 40, 41]),
            repetition=floats([1.3, 2, 1, 0.5]),
            frequency=floats([0.2, 1, -0.5, 0]),
            presence=floats([0.7, 1, 0, -2]),
        )
        for _ in range(2):  # the second call finds any scratch space that the first left dirty
            device.backend.penalize(logits, device.put(tokens), penalties)
        return device.get(logits)

    for vocab in size.vocabs:
        assert_like_reference(backend, run, vocab, what=f"penalties, vocabulary {vocab}")


def biases_and_masks_touch_only_their_places(backend, size=FULL):
    def run(device, vocab):
        logits = device.put(normal(2, 4, vocab))
        rows, ids = ints([0, 0, 3, 2]), ints([0, vocab - 1, 7, 7])
        device.backend.add_bias(logits, rows, ids, floats([1.5, -np.inf, -100, 0.1]))
        words = np.random.default_rng(3).integers(-(2**31), 2**31, (2, -(-vocab // 32)), np.int32)
        device.backend.mask(logits, ints([3, 1]), words)
        return device.get(logits)

    for vocab in size.vocabs:
        assert_like_reference(backend, run, vocab, what=f"vocabulary {vocab}", exact=True)


def greedy_takes_the_lowest_of_the_best_ids(backend, size=FULL):
    for vocab in size.vocabs:
        logits = np.minimum(_tied(4, 6, vocab), 4)
        logits[1, -1] = np.nextafter(np.float32(4), np.float32(5))
        logits[2] = -1e30
        logits[3, :-2] = -np.inf
        logits[4], logits[4, 20], logits[4, 33] = -1, -0.0, 0.0
        settings = {"temperatures": 0, "top_ks": 3, "top_ps": 0.5, "write_back": [True, False] * 3}
        what = f"greedy, vocabulary {vocab}"
        assert_like_reference(
            backend, _sample, logits, [5, 1, 2, 3, 4, 0], what=what, exact=True, **settings
        )


def rows_without_a_distribution_give_minus_one(backend, size=FULL):
    for vocab in size.vocabs:
        logits = normal(5, 6, vocab)
        logits[0, 0] = logits[1, -1] = np.nan
        logits[2, vocab // 2], logits[3], logits[4] = np.inf, -np.inf, np.nan
        logits[5], logits[5, 9] = -np.inf, -1e4
        for settings in ({"temperatures": 0}, {}, {"top_ks": 5, "top_ps": 0.9, "min_ps": 0.01}):
            tokens, _ = _sample(Device(backend), logits, **settings)
            assert tokens.tolist() == [-1] * 5 + [9], f"{settings}, vocabulary {vocab}: {tokens}"


def _filters(row, temperature):
    """(top_k, top_p, min_p), with each cut halfway between two tokens, clear of any rounding."""
    weights = np.exp((np.sort(row)[::-1].astype(np.float64) - row.max()) / temperature)
    levels = np.unique(weights)[::-1]
    min_p = (levels[3] * levels[4]) ** 0.5

    def top_p(keep, among):
        return (weights[:keep].sum() - weights[keep - 1] / 2) / weights[:among].sum()

    many, passing = min(len(row) // 3, 300), int((weights >= min_p).sum())
    return [
        *[(top_k, 1, 0) for top_k in (0, 1, 7, many, len(row), 2**31 - 1)],
        *[(0, top_p(keep, len(row)), 0) for keep in (1, 6, many)],
        (0, 1e-9, 0),
        (0, 1, min_p),
        (0, 1, 1),
        (many, top_p(9, many), 0),
        (many, top_p(3, min(many, passing)), min_p),
    ]


def filters_keep_exactly_the_right_tokens(backend, size=FULL):
    for vocab in size.vocabs:
        banned = normal(6, vocab) * 2
        banned[::3] = -np.inf
        for row, temperature in ((banned, 0.8), (_tied(7, 1, vocab)[0], 2.5)):
            top_ks, top_ps, min_ps = zip(*_filters(row, temperature), strict=True)
            logits = np.tile(row, (len(top_ks), 1))
            settings = {"temperatures": temperature, "top_ks": top_ks}
            settings |= {"top_ps": top_ps, "min_ps": min_ps}

            def run(device, logits=logits, settings=settings):
                return _sample(device, logits, write_back=True, **settings)[1]

            kept = assert_like_reference(backend, run, what=f"filters, vocabulary {vocab}")
            tokens, untouched = _sample(Device(backend), logits, **settings)
            assert np.isfinite(kept[np.arange(len(kept)), tokens]).all(), "drew a filtered token"
            assert_same_bits(untouched, logits, "logits without write_back")
            written, _ = _sample(Device(backend), logits, write_back=True, **settings)
            assert_same_bits(written, tokens, "tokens with write_back")


def draws_follow_the_distribution_along_every_key(backend, size=FULL):
    ids, shares = [3, 4, 19, 35, 36], np.array([0.4, 0.1, 0.25, 0.15, 0.1])
    logits = np.full((size.draws, 37), -np.inf, np.float32)
    logits[:, ids] = np.log(shares) * 0.7
    logits[:, 10] = np.log(0.05) * 0.7  # top-k removes it
    counter = np.arange(size.draws, dtype=np.uint64)
    keys = {
        "seed": {"seeds": counter},
        "the seed's high half": {"seeds": (counter << np.uint64(40)) + np.uint64(2**63)},
        "choice": {"seeds": 7, "choices": counter},
        "position": {"seeds": 7, "positions": counter},
    }
    for name, key in keys.items():
        tokens, _ = _sample(Device(backend), logits, temperatures=0.7, top_ks=5, **key)
        counts, expected = np.bincount(tokens, minlength=37)[ids], shares * size.draws
        assert counts.sum() == size.draws, f"by {name}: drew {set(tokens.tolist()) - set(ids)}"
        chi_squared = ((counts - expected) ** 2 / expected).sum()
        assert chi_squared < CHI_SQUARED_LIMIT, f"by {name}: {counts}, expected {expected}"


def noise_belongs_to_the_token_id_not_its_rank(backend, size=FULL):
    device, vocab = Device(backend), size.vocabs[-1]
    logits = normal(8, 8, vocab)
    winners, _ = _sample(device, logits)
    assert (winners != logits.argmax(axis=1)).any(), "every draw was greedy"
    losers = np.random.default_rng(9).random(logits.shape) < 0.5
    losers[np.arange(8), winners] = False
    assert_same_bits(
        _sample(device, np.where(losers, -np.inf, logits))[0], winners, "losers banned"
    )
    ranks = (logits >= logits[np.arange(8), winners, None]).sum(axis=1)
    assert_same_bits(_sample(device, logits, top_ks=ranks)[0], winners, "losers filtered")


def a_draw_is_the_same_alone_and_among_others(backend, size=FULL):
    device, logits = Device(backend), normal(10, 6, size.vocabs[-1]) * 2
    settings = {
        "temperatures": [1, 0, 0.8, 1.5, 1e-4, 1],
        "top_ks": [0, 0, 0, 40, 0, 0],
        "top_ps": [1, 1, 0.95, 0.9, 1, 1],
        "min_ps": [0, 0, 0, 0, 0, 0.05],
        "seeds": [2**64 - 1, 1, 2, 3, 4, 5],
        "choices": [0, 1, 2, 0, 0, 0],
        "positions": [9, 100_000, 0, 3, 3, 3],
        "write_back": [True] * 6,
    }
    tokens, written = _sample(device, logits, **settings)
    assert tokens[4] == logits[4].argmax(), "a tiny temperature was not greedy"
    for row in range(6):
        token, values = _sample(
            device, logits[row : row + 1], **{k: v[row] for k, v in settings.items()}
        )
        assert_same_bits(token, tokens[row : row + 1], f"draw {row} alone")
        assert_same_bits(values[0], written[row], f"the scaled logits of draw {row} alone")


def _logprobs(device, logits, rows, given, num_top, normalize):
    """Return ids, values and ranks, with 0 in the places that the op need not write."""
    given, num_top = ints(given), ints(num_top)
    num_given, width = given.shape[1], given.shape[1] + num_top.max()
    ids = device.put(np.pad(given, ((0, 0), (0, width - num_given)), constant_values=-1))
    values, ranks = device.filled(ids.shape, "float32"), device.filled(ids.shape, "int32")
    buffer = device.put(logits)
    options = {"num_given": num_given, "num_top": num_top, "normalize": np.array(normalize)}
    device.backend.logprobs(ids, values, ranks, buffer, ints(rows), **options)
    assert_same_bits(device.get(buffer), logits, "logits after logprobs")
    used = np.hstack([given >= 0, np.arange(width - num_given) < num_top[:, None]])
    return tuple(np.where(used, device.get(part), 0) for part in (ids, values, ranks))


def logprobs_and_ranks_match_float64(backend, size=FULL):
    for vocab in size.vocabs:
        logits = np.vstack([normal(11, 2, vocab) * 4, _tied(12, 2, vocab)])
        logits[1] += 500
        logits[3, 3:] = -np.inf
        given = [[0, -1], [vocab - 1, 5], [-1, 17], [1, 30], [8, 8], [2, 3]]
        arguments = [2, 1, 0, 3, 2, 0], given, [20, 0, 5, 6, 3, 1], [True] * 4 + [False] * 2
        what = f"logprobs, vocabulary {vocab}"
        assert_like_reference(backend, _logprobs, logits, *arguments, what=what)
    everything = _tied(13, 1, 40), [0], [[]], [40], [True]
    assert_like_reference(backend, _logprobs, *everything, what="the whole vocabulary")


def a_logprob_has_the_same_bits_however_it_is_asked_for(backend, size=FULL):
    device, logits = Device(backend), normal(14, 5, size.vocabs[-1]) * 4
    ids, values, _ = _logprobs(device, logits, range(5), [[0]] * 5, [4] * 5, [True] * 5)
    for row in range(5):
        _, alone, _ = _logprobs(device, logits[row : row + 1], [0], [ids[row]], [0], [True])
        assert_same_bits(alone[0], values[row], f"row {row} alone, by id")


CASES = [
    scatter_writes_host_and_device_values,
    penalties_count_each_token_rightly,
    biases_and_masks_touch_only_their_places,
    greedy_takes_the_lowest_of_the_best_ids,
    rows_without_a_distribution_give_minus_one,
    filters_keep_exactly_the_right_tokens,
    draws_follow_the_distribution_along_every_key,
    noise_belongs_to_the_token_id_not_its_rank,
    a_draw_is_the_same_alone_and_among_others,
    logprobs_and_ranks_match_float64,
    a_logprob_has_the_same_bits_however_it_is_asked_for,
]
