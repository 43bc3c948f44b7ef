"""GPTQ and AWQ layers that AutoGPTQ and AutoAWQ have packed, against their own unpacking."""

import runpy
import sys
import types

import numpy as np
import pytest
import torch

from tests.environments import PEERS, environment, packages_of
from tests.workers.loading.files import SIZES, loaded_weights
from tests.workers.loading.packing import awq, integer_groups, quantize
from tests.workers.published import QUANTIZATIONS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def libraries():
    """Only a few files of each are run: the packages need older versions of transformers."""
    packages = "auto-gptq==0.7.1", "autoawq==0.2.7.post3"
    return packages_of(environment(PEERS / "packers", "--no-deps", *packages))


@pytest.mark.parametrize(
    ("bits", "sym", "act_order"), [(4, True, False), (4, False, True), (8, True, True)]
)
def test_gptq_weights_are_autogptq_s(libraries, tiny, tmp_path, bits, sym, act_order):
    files = ("nn_modules/qlinear/qlinear_cuda.py", "quantization/quantizer.py")
    layers, quantizers = (runpy.run_path(str(libraries / "auto_gptq" / file)) for file in files)

    def pack(weight):
        height, width = weight.shape
        order = torch.randperm(width) if act_order else torch.arange(width)
        quantizer = quantizers["Quantizer"]()
        quantizer.configure(bits, perchannel=True, sym=sym)
        quantizer.find_params(groups := weight[:, order].reshape(-1, 128), weight=True)
        rounded = quantizer.quantize(groups).reshape(weight.shape)[:, order.argsort()]
        layer = layers["QuantLinear"](bits, 128, width, height, True, weight_dtype=torch.float32)
        scales, zeros = (x.reshape(height, -1) for x in (quantizer.scale, quantizer.zero))
        layer.pack(linear_of(rounded), scales, zeros, (order.argsort() // 128).int())
        return layer.state_dict(), layer(torch.eye(width)).T

    changes = dict(bits=bits, sym=sym, desc_act=act_order)
    method = (QUANTIZATIONS["Qwen2.5-Coder-1.5B-Instruct-GPTQ-Int4"] | changes, pack)
    model, _, expected = quantize(tiny("llama", "bfloat16", **SIZES), tmp_path, method)
    np.testing.assert_equal(loaded_weights(model), expected)


def test_awq_weights_are_autoawq_s(libraries, tiny, tmp_path, monkeypatch):
    package = types.ModuleType("awq")  # without its __init__, which imports every model
    package.__path__ = [str(libraries / "awq")]
    monkeypatch.setitem(sys.modules, "awq", package)
    gemm = runpy.run_path(str(libraries / "awq/modules/linear/gemm.py"))

    def pack(weight):
        _, scales, zeros, rounded = integer_groups(weight, 4, 64)
        layer = gemm["WQLinear_GEMM"].from_linear(
            linear_of(rounded), 4, 64, False, scales.T, zeros.T
        )
        values = gemm["dequantize_gemm"](layer.qweight, layer.qzeros, layer.scales.float(), 4, 64)
        return layer.state_dict(), values.T

    model, _, expected = quantize(tiny("llama", "bfloat16", **SIZES), tmp_path, (awq(64)[0], pack))
    np.testing.assert_equal(loaded_weights(model), expected)


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight.float()
    return linear
