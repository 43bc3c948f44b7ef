"""Each format's weights are those that its own library gives."""

import gguf
import numpy as np
import pytest

from samebit.kernels.block_formats import FORMATS
from samebit.kernels.cpu.backend import CpuBackend
from samebit.kernels.reference.backend import ReferenceBackend
from samebit.workers.loading.gguf.repacking import REPACKED, repack
from tests.kernels.ops.harness import assert_same_bits, ints
from tests.kernels.ops.quantized import quantized_matrix, random_blocks
from tests.workers.loading.files import random_ggml_blocks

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


@pytest.mark.parametrize("kind", REPACKED)
def test_repacked_weights_are_those_of_the_gguf_package(backend, kind):
    stored = random_ggml_blocks(kind, 70, 2048)  # enough to meet nearly all of a grid
    expected = gguf.dequantize(stored, gguf.GGMLQuantizationType[kind])
    blocks = repack(stored, kind).view(np.uint8)
    assert_same_bits(embedded(backend, REPACKED[kind].format, blocks, 2048), expected, kind)


@pytest.mark.parametrize(("divides", "join"), [(0, np.multiply), (1, np.divide)])
def test_nvfp4_rounds_a_groups_scale_once_and_then_each_weight(backend, divides, join):
    blocks, whole = np.zeros((32, 1), FORMATS["NVFP4_SCALED"].dtype), np.float32(2688 / 0.37)
    blocks["scale"], blocks["divides"] = whole, divides
    blocks["scales"], blocks["codes"] = np.arange(128).reshape(32, 1, 4), np.arange(32) % 16 * 0x11
    e4m3 = np.float32([0, *(2.0 ** (np.arange(127) // 8).clip(1) / 1024).cumsum()])
    e2m1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
    found = embedded(backend, "NVFP4_SCALED", blocks.view(np.uint8), 64)
    np.testing.assert_array_equal(found.reshape(128, 16), np.outer(join(e4m3, whole), e2m1))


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


def awkward_blocks():
    """Blocks of every size that float32 has, with ties, zeros of both signs and equal extremes."""
    random = np.random.default_rng(0)
    sizes = 2.0 ** random.uniform(-118, 124, (4096, 1))
    sizes[::2] = 2.0 ** random.uniform(-22, 24, (2048, 1))  # where a scale is a float16
    halves = random.integers(-254, 255, (512, 32)) / 2
    halves[:, 7] = 127
    below = np.nextafter(halves.astype(np.float32), np.float32(0))
    below[:, 7] = 127
    steps = random.integers(-16, 17, (512, 32)) / 2
    between_float16s = np.arange(1, 4097)[:, None] * np.ones(32)
    scales = [between_float16s * factor * 2.0**power for factor in (8, 127) for power in (-25, 4)]
    zeros = [np.zeros(32), -np.zeros(32)]
    normal = random.standard_normal((4096, 32)) * sizes
    return np.vstack([normal, halves, below, steps, *scales, *zeros], dtype=np.float32)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_quantizing_gives_the_bytes_of_the_gguf_package(backend, format):
    values = awkward_blocks().reshape(-1, 64)
    expected = gguf.quantize(values, gguf.GGMLQuantizationType[format])
    np.testing.assert_array_equal(backend.quantize(values, format), expected)


@pytest.mark.parametrize("format", ["Q8_0", "Q4_0"])
def test_a_block_whose_scale_has_no_inverse_gets_zeros(format):
    values = np.linspace(-1e-39, 0, 32, dtype=np.float32)[None]
    assert not CpuBackend("float32", num_threads=1).quantize(values, format).any()


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_quantizing_refuses_what_has_no_code(backend, bad):
    values = np.ones((2, 64), np.float32)
    values[1, 40] = bad
    with pytest.raises(ValueError, match="NaN or infinity"):
        backend.quantize(values, "Q8_0")
