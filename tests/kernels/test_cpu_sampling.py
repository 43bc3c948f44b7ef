"""The noise, against an independent model of it, and the filters on awkward rows."""

import numpy as np
import pytest

from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.interface import Draws
from tests.kernels.ops.harness import floats, ints, normal


def threefry(key, counter):
    a, b = (np.array(word, np.uint32, ndmin=1) for word in counter)
    keys = [*key, key[0] ^ key[1] ^ 0x1BD11BDA]
    a, b = a + np.uint32(keys[0]), b + np.uint32(keys[1])
    for round_number in range(20):
        turn = (13, 15, 26, 6, 17, 29, 16, 24)[round_number % 8]
        a = a + b
        b = ((b << turn) | (b >> (32 - turn))) ^ a
        if round_number % 4 == 3:
            group = round_number // 4 + 1
            a, b = a + np.uint32(keys[group % 3]), b + np.uint32(keys[(group + 1) % 3]) + group
    return a, b


def gumbel(seed, choice, position, ids):
    key = [int(word[0]) for word in threefry((seed % 2**32, seed >> 32), (choice, position))]
    a, b = threefry(key, (ids, 0))
    uniform = ((a >> 8) + ((b >> 8) + 0.5) / 2**24) / 2**24
    return -np.log(-np.log1p(-uniform))


def draw(logits, count=1, *, seeds=0, choices=0, positions=0, write_back=False, **filters):
    """`count` draws from row 0."""
    filters = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0} | filters
    settings = (0, *filters.values(), seeds, choices, positions, write_back)
    types = ("i4", "f4", "i4", "f4", "f4", "u8", "i4", "i4", "?")
    out = np.zeros(count, np.int32)
    draws = Draws(*(np.full(count, *pair) for pair in zip(settings, types, strict=True)))
    CpuBackend("float32", num_threads=2).sample(out, logits, draws)
    return out


def test_the_model_of_the_generator_gives_the_published_vectors():
    assert np.ravel(threefry((0, 0), (0, 0))).tolist() == [0x6B200159, 0x99BA4EFE]
    words = threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3))
    assert np.ravel(words).tolist() == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize("top_k", [0, 700, 40])
def test_the_winner_has_the_largest_logit_plus_noise(top_k):
    logits = normal(0, 1, 2001)
    ids = np.argsort(-logits[0])[: top_k or None]
    keys = [(2**64 - 1 - 977 * i, i % 5, 31 * i) for i in range(200)]
    seeds, choices, positions = zip(*keys, strict=True)
    chosen = draw(logits, 200, seeds=seeds, choices=choices, positions=positions, top_k=top_k)
    assert chosen.tolist() == [ids[(logits[0, ids] + gumbel(*key, ids)).argmax()] for key in keys]


def test_the_noise_stays_exact_far_into_its_upper_tail():
    """Noise from 24 random bits stops at 17.3, and moves in steps of 0.4 or more up there."""
    vocab, seed = 2**18, 122
    noise = gumbel(seed, 0, 0, np.arange(vocab))
    assert noise.max() > 17.5
    rare, logits = noise.argmax(), np.full((1, vocab), -np.inf, np.float32)
    logits[0, 0] = 0
    for margin, winner in ((1e-4, rare), (-1e-4, 0)):
        logits[0, rare] = noise[0] - noise[rare] + margin
        assert draw(logits, seeds=seed)[0] == winner


@pytest.mark.parametrize("varied", ["seeds", "choices", "positions"])
def test_common_and_rare_tokens_are_drawn_at_their_rates(varied):
    count, shares = 400_000, 0.5 ** np.arange(1, 15)
    chosen = draw(np.log(floats([shares])), count, **{varied: np.arange(count)})
    expected = count * shares / shares.sum()
    chi_square = ((np.bincount(chosen, minlength=14) - expected) ** 2 / expected).sum()
    assert chi_square < 41  # passed once in 10,000 times, with 13 degrees of freedom
    assert abs(np.corrcoef(chosen[1:], chosen[:-1])[0, 1]) < 4 / count**0.5


@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.95, 0.999])
@pytest.mark.parametrize("temperature", [1e-5, 0.8, 1e30])
@pytest.mark.parametrize("spread", [0, 1e-4, 3, 1e30])
def test_top_p_keeps_the_shortest_prefix_however_flat_or_steep_the_row(spread, temperature, top_p):
    logits = (normal(1, 1, 20_011) * 8).round() / 8 * np.float32(spread)  # with many ties
    order = np.argsort(-logits[0], kind="stable")
    weights = np.exp((logits[0, order].astype(float) - logits.max()) / temperature)
    shares = np.concatenate([[0], weights.cumsum() / weights.sum()])
    draw(logits, temperature=temperature, top_p=top_p, write_back=True)
    kept = np.flatnonzero(logits[0] > -np.inf)
    assert kept.tolist() == sorted(order[: len(kept)])
    assert shares[len(kept) - 1] - 1e-6 < top_p < shares[len(kept)] + 1e-6


def test_top_tokens_of_a_row_with_nan_are_still_real_ids():
    logits = normal(2, 1, 500)
    logits[0, ::3] = np.nan
    ids, ranks, values = (np.zeros((1, 20), dtype) for dtype in ("i4", "i4", "f4"))
    options = {"num_given": 0, "num_top": ints([20]), "normalize": np.array([True])}
    CpuBackend("float32", num_threads=1).logprobs(ids, values, ranks, logits, ints([0]), **options)
    assert len(set(ids[0].tolist()) & set(range(500))) == 20
    assert np.isnan(values).all()


def test_a_row_that_is_written_back_cannot_serve_a_second_draw():
    with pytest.raises(ValueError, match="row 0 is written back, so it can serve one draw only"):
        draw(normal(3, 1, 50), 2, write_back=[False, True])
