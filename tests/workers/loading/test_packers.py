"""GPTQ and AWQ weights, against the dequantization of AutoGPTQ and AutoAWQ themselves."""

import runpy

import numpy as np
import pytest
import torch

from tests.environments import PEERS, environment, packages_of
from tests.workers.loading.files import SIZES, loaded_weights
from tests.workers.loading.packing import awq, gptq, quantize

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def libraries():
    """Only a file of each is run: the packages need older versions of transformers."""
    packages = "auto-gptq==0.7.1", "autoawq==0.2.7.post3"
    return packages_of(environment(PEERS / "packers", "--no-deps", *packages))


def assert_loaded_as(dequantize, method, source, folder):
    def pack(weight):
        parts, _ = method[1](weight)
        return parts, dequantize(parts, *weight.shape)

    model, _, expected = quantize(source, folder, (method[0], pack))
    np.testing.assert_equal(loaded_weights(model), expected)


@pytest.mark.parametrize(("bits", "act_order"), [(4, False), (4, True), (8, True)])
def test_gptq_weights_are_autogptq_s(libraries, tiny, tmp_path, bits, act_order):
    path = libraries / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py"
    layer_class = runpy.run_path(str(path))["QuantLinear"]

    def dequantize(parts, height, width):
        layer = layer_class(bits, 64, width, height, True, weight_dtype=torch.float32)
        layer.load_state_dict(parts)
        return layer(torch.eye(width)).T

    method = gptq(bits, 64, act_order=act_order)
    assert_loaded_as(dequantize, method, tiny("llama", "bfloat16", **SIZES), tmp_path)


def test_awq_weights_are_autoawq_s(libraries, tiny, tmp_path):
    unpack = runpy.run_path(str(libraries / "awq/utils/packing_utils.py"))["dequantize_gemm"]

    def dequantize(parts, height, width):
        return unpack(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 64).T

    assert_loaded_as(dequantize, awq(64), tiny("llama", "bfloat16", **SIZES), tmp_path)
