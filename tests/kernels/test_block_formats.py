"""Each format's weights are those that its own library gives."""

import gguf
import numpy as np
import pytest

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.reference.backend import ReferenceBackend
from tests.kernels.ops.harness import assert_same_bits, ints
from tests.kernels.ops.quantized import quantized_matrix, random_blocks

GGML_FORMATS = [name for name in FORMATS if name in gguf.GGMLQuantizationType.__members__]


def embedded(backend, format, stored, width):
    out = backend.zeros((len(stored), width), "float32")
    backend.embed(out, quantized_matrix(backend, format, stored), ints(range(len(stored))))
    return out


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    if request.param == "cpu":
        return CpuBackend("float32", num_threads=1)
    return ReferenceBackend("float32")


@pytest.mark.parametrize("format", GGML_FORMATS)
def test_weights_are_those_of_the_gguf_package(backend, format):
    stored = random_blocks(format, 70, 1024)
    expected = gguf.dequantize(stored, gguf.GGMLQuantizationType[format])
    assert_same_bits(embedded(backend, format, stored, 1024), expected, format)


def test_every_fp8_code_has_its_e4m3_value(backend):
    blocks = np.zeros((8, 1), FORMATS["FP8_32"].dtype)
    blocks["scale"], blocks["codes"] = 0.5, np.arange(256).reshape(8, 1, 32)
    positive, negative = 2 * embedded(backend, "FP8_32", blocks.view(np.uint8), 32).reshape(2, 128)
    # Sixteen steps of 2^-9 from zero, and then the step doubles after every eight.
    steps = 2.0 ** (np.arange(126) // 8).clip(1) / 1024
    np.testing.assert_array_equal(positive, [0, *steps.cumsum(), np.nan])
    np.testing.assert_array_equal(negative, -positive)
    assert positive[126] == 448


@pytest.mark.parametrize(
    ("format", "zero", "byte", "low", "high"),
    [
        ("INT4_32", 16, 0xF0, -16, -1),
        ("INT4_128", 3, 0x2F, 12, -1),
        ("INT8_32", 128, -128, -256, -256),
        ("INT8_128", -128, 127, 255, 255),
    ],
)
def test_a_zero_point_is_taken_from_each_code(backend, format, zero, byte, low, high):
    block, width = np.zeros((1, 1), FORMATS[format].dtype), FORMATS[format].weights
    block["scale"], block["zero"], block["codes"] = 0.1, zero, byte
    expected = np.float32(0.1) * np.resize(np.repeat(np.float32([low, high]), 16), (1, width))
    assert_same_bits(embedded(backend, format, block.view(np.uint8), width), expected, format)
