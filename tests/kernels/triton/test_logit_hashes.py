"""The CPU's emulation gives the hashes that `scripts/gpu_check.py` holds a GPU to."""

import pytest

from tests.kernels.triton.logit_hashes import MODELS, PINNED, hashes, key


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("hopper", "bfloat16"),
        ("hopper", "float16"),
        pytest.param("hopper", "float32", marks=pytest.mark.slow),
        pytest.param("ampere", "bfloat16", marks=pytest.mark.slow),
        pytest.param("ampere", "float16", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", MODELS)
def test_the_emulation_gives_the_pinned_fingerprint_and_bits(tmp_path, name, family, dtype):
    assert hashes(tmp_path, name, dtype, emulate=family) == PINNED[key(name, dtype, family)]
