"""How each method stores a layer's codes, scales and zero points."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from samebit.kernels.dtypes import HostArray, convert
from samebit.workers.loading.packed.layer import Layer, Rows, join
from samebit.workers.loading.packed.settings import Settings
from samebit.workers.loading.tensors import ELEMENT_TYPES, FLOAT_TYPES, StoredTensor, Tensor
from samebit.workers.protocol import CheckpointError

# They calibrate activations or the KV cache, which are never scaled from a checkpoint here.
_CALIBRATION = (
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "k_zero_point",
    "v_zero_point",
    "k_bias",
    "v_bias",
)
# transformers stacks the parts of a layer's experts, under these endings.
_STACK = re.compile(r"(?P<base>.*\.experts)\.(?P<projection>\w+_proj)(?P<ending>\w*)")
_STACKED_PARTS: Mapping[str, str] = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_activation_scale": "activation_scale",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight neighbouring rows lies in a word


def _whole(tensor: StoredTensor) -> HostArray:
    return tensor.read_raw(0, tensor.shape[0])


def _scales(tensor: StoredTensor) -> HostArray:
    if tensor.stored_type in FLOAT_TYPES:
        return convert(_whole(tensor), "float32")
    return np.asarray(np.ldexp(np.float32(1), _whole(tensor).astype(np.int32) - 127))


def _split(words: HostArray, bits: int) -> HostArray:
    """Returns the 4- or 8-bit fields along each row, the lowest first."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    wide = data.astype("<u2")
    return np.asarray((wide | wide << 4) & 0x0F0F).view(np.uint8)


def _gptq(layer: Layer) -> Tensor:
    codes, scales = layer.take("qweight", "I32"), layer.take("scales", *FLOAT_TYPES)
    num_words, height = codes.shape
    zeros = layer.take("qzeros", "I32")
    bits = layer.bits(zeros.shape[1], height)
    width, grid = num_words * 32 // bits, (height, zeros.shape[0])
    if scales.shape != grid[::-1]:
        raise layer.refuse(f"its scales have shape {list(scales.shape)}, not {list(grid[::-1])}")
    groups = _whole(layer.take("g_idx", "I32", shape=(width,))) if "g_idx" in layer.unused else None
    ones = (2**32 - 1) // (2**bits - 1) if layer.settings.zeros_are_less_one else 0
    middle = 2 ** (bits - 1) if layer.settings.is_symmetric(layer.name) else None

    def stored_points() -> HostArray:
        return _split(_whole(zeros).view("<u4") + np.uint32(ones), bits).T

    # As in vLLM, a symmetric layer's zero is the middle code. Files store it in either format.
    if middle and (stored_points() != middle).any():
        layer.meaning += " symmetric"

    def unpack(start: int, stop: int) -> Rows:
        words, points = _whole(codes)[:, start:stop], middle or stored_points()
        return Rows(lambda a, b: _split(words[:, a:b].T, bits), _scales(scales).T, points)

    return join(layer, f"INT{bits}", (height, width), grid, unpack, groups)


def _awq(layer: Layer) -> Tensor:
    codes, scales = layer.take("qweight", "I32"), layer.take("scales", *FLOAT_TYPES)
    (width, num_words), (num_groups, height) = codes.shape, scales.shape
    zeros = layer.take("qzeros", "I32", shape=(num_groups, num_words))
    if layer.bits(num_words, height) != 4:
        raise layer.refuse("it has 8 bits a weight, not 4")

    def rows_of(words: HostArray, start: int, stop: int) -> HostArray:
        first, rows = start // 8, np.arange(start, stop)
        fields = _split(words[:, first : -(-stop // 8)], 4).T
        return np.asarray(
            fields[(rows // 8 - first) * 8 + np.take(_AWQ_NIBBLES, rows % 8)], order="C"
        )

    def unpack(start: int, stop: int) -> Rows:
        words, points = _whole(codes), rows_of(_whole(zeros), 0, height)
        return Rows(lambda a, b: rows_of(words, start + a, start + b), _scales(scales).T, points)

    return join(layer, "INT4", (height, width), (height, num_groups), unpack)


def _by_rows(codes: StoredTensor, start: int, bits: int) -> Callable[[int, int], HostArray]:
    return lambda first, last: _split(codes.read_raw(start + first, start + last), bits)


def _packed_integers(layer: Layer) -> Tensor:
    """Reads compressed-tensors' pack-quantized, whose codes and zero points have an offset."""
    codes, scales = layer.take("weight_packed", "I32"), layer.take("weight_scale", *FLOAT_TYPES)
    height, width = _whole(layer.take("weight_shape", "I64", "I32", shape=(2,))).tolist()
    if height != codes.shape[0] or width <= 0:
        raise layer.refuse(
            f"weight_shape is {[height, width]}, but there are {codes.shape[0]} rows"
        )
    bits, zeros, groups = layer.bits(codes.shape[1], width), None, None
    if "weight_zero_point" in layer.unused:
        shape = (-(-scales.shape[0] * bits // 32), scales.shape[1])
        zeros = layer.take("weight_zero_point", "I32", shape=shape)
    if "weight_g_idx" in layer.unused:
        groups = _whole(layer.take("weight_g_idx", "I32", "I64", shape=(width,)))

    def unpack(start: int, stop: int) -> Rows:
        points = _split(_whole(zeros).T, bits).T[: scales.shape[0]] if zeros else 2 ** (bits - 1)
        return Rows(_by_rows(codes, start, bits), _scales(scales), points)

    return join(layer, f"INT{bits}", (height, width), scales.shape, unpack, groups)


def _plain_integers(layer: Layer) -> Tensor:
    """Reads compressed-tensors' int-quantized: a signed byte for each weight."""
    codes, scales = layer.take("weight", "I8"), layer.take("weight_scale", *FLOAT_TYPES)
    zeros = layer.take("weight_zero_point", "I8") if "weight_zero_point" in layer.unused else None
    if zeros and zeros.shape != scales.shape:
        raise layer.refuse("its zero points and scales differ in shape")

    def unpack(start: int, stop: int) -> Rows:
        signed = _by_rows(codes, start, 8)
        points = _whole(zeros).astype(np.int16) + 128 if zeros else 128
        return Rows(lambda a, b: signed(a, b) ^ 0x80, _scales(scales), points)

    return join(layer, "INT8", (codes.shape[0], codes.shape[1]), scales.shape, unpack)


def _fp8(layer: Layer) -> Tensor:
    codes = layer.take("weight", "F8_E4M3")
    # Despite its name, this one multiplies too.
    name = "weight_scale_inv" if "weight_scale_inv" in layer.unused else "weight_scale"
    if stored := layer.unused.get(name):
        match stored.shape:  # as ModelOpt stores those of rows, and those of blocks
            case (rows,) if rows == codes.shape[0]:
                layer.unused[name] = replace(stored, shape=(rows, 1))
            case (rows, 1, columns, 1):
                layer.unused[name] = replace(stored, shape=(rows, columns))
    scales = layer.take(name, *FLOAT_TYPES, "F8_E8M0", "U8")

    def unpack(start: int, stop: int) -> Rows:
        return Rows(_by_rows(codes, start, 8), _scales(scales))

    return join(layer, "FP8_32", (codes.shape[0], codes.shape[1]), scales.shape, unpack)


def _mxfp4(layer: Layer) -> Tensor:
    codes = layer.take("weight_packed", "U8")
    height, width = codes.shape[0], 2 * codes.shape[1]
    scales = layer.take("weight_scale", "U8", "F8_E8M0", shape=(height, -(-width // 32)))

    def unpack(start: int, stop: int) -> Rows:
        return Rows(_by_rows(codes, start, 4), _whole(scales))

    return join(layer, "MXFP4", (height, width), scales.shape, unpack)


def _nvfp4(layer: Layer, codes_name: str, global_name: str, *, divides: bool) -> Tensor:
    """Each 16 weights have an E4M3 scale, which the layer's global scale multiplies or divides."""
    codes = layer.take(codes_name, "U8")
    height, width = codes.shape[0], 2 * codes.shape[1]
    scales = layer.take("weight_scale", "F8_E4M3", shape=(height, -(-width // 16)))
    if (global_scale := layer.take(global_name, *FLOAT_TYPES)).shape != (1, 1):
        raise layer.refuse(f"{global_name} has shape {list(global_scale.shape)}, not one number")

    def unpack(start: int, stop: int) -> Rows:
        of_groups, of_layer = _whole(scales), _scales(global_scale).item()
        if of_groups.max() >= 0x7F:
            raise layer.refuse("weight_scale holds NaN or a negative number")
        if not math.isfinite(of_layer) or (divides and not of_layer):
            raise layer.refuse(f"{global_name} is {of_layer}")
        common = {"scale": of_layer, "divides": divides}
        return Rows(_by_rows(codes, start, 4), of_groups, common=common)

    return join(layer, "NVFP4_SCALED", (height, width), scales.shape, unpack)


def _compressed_fp4(layer: Layer) -> Tensor:
    scales = layer.unused.get("weight_scale")
    if scales and scales.stored_type == "F8_E4M3":
        return _nvfp4(layer, "weight_packed", "weight_global_scale", divides=True)
    return _mxfp4(layer)


def _modelopt_fp4(layer: Layer) -> Tensor:
    return _nvfp4(layer, "weight", "weight_scale_2", divides=False)


# By `quant_method`, and then by the name and type of the tensor that holds the codes.
_READERS: Mapping[str, Mapping[tuple[str, str], Callable[[Layer], Tensor]]] = {
    "gptq": {("qweight", "I32"): _gptq},
    "awq": {("qweight", "I32"): _awq},
    "fp8": {("weight", "F8_E4M3"): _fp8},
    "fbgemm_fp8": {("weight", "F8_E4M3"): _fp8},
    "mxfp4": {("weight_packed", "U8"): _mxfp4},
    "compressed-tensors": {
        ("weight_packed", "I32"): _packed_integers,
        ("weight_packed", "U8"): _compressed_fp4,
        ("weight", "I8"): _plain_integers,
        ("weight", "F8_E4M3"): _fp8,
    },
    "modelopt": {("weight", "U8"): _modelopt_fp4, ("weight", "F8_E4M3"): _fp8},
}


def _parts(name: str, tensor: StoredTensor) -> Iterator[tuple[str, str, StoredTensor]]:
    """Yields a module, a part and its tensor. A quantized stack gives them for each expert."""
    match = _STACK.fullmatch(name)
    part = match and _STACKED_PARTS.get(match["ending"])
    if not match or not part or (part == "weight" and tensor.stored_type in FLOAT_TYPES):
        module, _, part = name.rpartition(".")
        yield module, part, tensor
    elif part not in _CALIBRATION:
        if len(tensor.shape) < 3 or 0 in tensor.shape or tensor.stored_type not in ELEMENT_TYPES:
            raise CheckpointError(
                f"{name} is {tensor.stored_type} {list(tensor.shape)}, and so no stack of "
                "quantized experts"
            )
        count, height, *row = tensor.shape  # MXFP4 has an axis for the bytes of a block
        stack = replace(tensor, shape=(count, height, math.prod(row)))
        for expert in range(count):
            yield f"{match['base']}.{expert}.{match['projection']}", part, stack.entry(expert)


def join_layers(
    stored: Mapping[str, StoredTensor], settings: Settings, is_used: Callable[[str], object]
) -> dict[str, Tensor]:
    """Joins each quantized layer's parts into one `weight`, or drops them if it is unused."""
    layers: dict[str, dict[str, StoredTensor]] = {}
    for name, tensor in stored.items():
        for module, part, own in _parts(name, tensor):
            if (other := layers.setdefault(module, {}).setdefault(part, own)) is not own:
                raise CheckpointError(f"{other.name} and {own.name} name the same weight")
    tensors: dict[str, Tensor] = {}
    for module, parts in layers.items():
        if not is_used(f"{module}.weight"):  # such as a tower's, whose widths we may not take
            continue
        for (part, stored_type), reader in _READERS[settings.quant_method].items():
            if part in parts and parts[part].stored_type == stored_type:
                tensors[f"{module}.weight"] = reader(Layer(module, parts, settings))
        rest = {part: tensor for part, tensor in parts.items() if part not in _CALIBRATION}
        tensors |= {f"{module}.{part}".lstrip("."): tensor for part, tensor in rest.items()}
    return tensors
