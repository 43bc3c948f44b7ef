"""The definition of a GPU's attention is an attention: it is near one in float64."""

import numpy as np
import pytest

from samebit.kernels.dtypes import convert
from samebit.kernels.interface import Attention
from samebit.kernels.reference.gpu_attention import attended
from samebit.kernels.reference.tensor_cores import TENSOR_CORES


@pytest.mark.parametrize("family", TENSOR_CORES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 4e-3), ("float16", 6e-4)])
@pytest.mark.parametrize("cap", [None, 3.0])
def test_it_is_near_the_softmax_of_biased_scores_and_a_sink(family, dtype, tolerance, cap):
    heads, random = (
        Attention(3, 1, 20, scale=0.4, soft_cap=cap, rope_dim=6),
        np.random.default_rng(0),
    )
    queries, keys = (convert(random.standard_normal((n, 26), np.float32), dtype) for n in (3, 400))
    biases, sinks = random.standard_normal((3, 400), np.float32), np.float32([-9, 4, 7])
    q, k, keys = convert(queries, "float32"), convert(keys, "float32"), keys[:, None]
    ours = attended(TENSOR_CORES[family], dtype, q, keys, keys[..., :20], 205, heads, biases, sinks)

    scores = q.astype(np.float64) @ k.T * heads.scale + biases
    weights = np.exp(cap * np.tanh(scores / cap) if cap else scores)
    expected = weights @ k[:, :20] / (weights.sum(1) + np.exp(sinks))[:, None]
    np.testing.assert_allclose(ours, expected, atol=tolerance * abs(expected).max(), rtol=0)
