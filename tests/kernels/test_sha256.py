import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samebit.kernels.cpu import _native, sha256

pytestmark = pytest.mark.skipif(not sha256.IS_AVAILABLE, reason="this CPU has no AVX-512")


def assert_like_hashlib(messages):
    arrays = [[np.frombuffer(piece, np.uint8) for piece in message] for message in messages]
    assert sha256.hex_digests(arrays) == [hashlib.sha256(b"".join(m)).hexdigest() for m in messages]


def test_every_length_around_the_padding_gives_hashlib_s_digest():
    data = np.random.default_rng(0).bytes(200)
    assert_like_hashlib([[data[:size]] for size in range(200)])


@given(st.lists(st.lists(st.binary(max_size=200), max_size=4), max_size=20))
def test_a_digest_depends_on_neither_the_pieces_nor_the_other_messages(messages):
    assert_like_hashlib(messages)


@pytest.mark.parametrize(("size", "problem"), [(128, "shorter"), (63, "whole blocks")])
def test_the_native_call_reads_nothing_past_a_message(size, problem):
    with pytest.raises(ValueError, match=problem):
        _native.sha256_blocks(np.zeros((8, 16), np.uint32), [np.zeros(64, np.uint8)] * 16, size)
