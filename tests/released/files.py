"""Writes checkpoints' files from noise that no machine or library version can change."""

import hashlib
import json
import math

import gguf
import numpy as np

_TYPE_NAMES = {"<f4": "F32", "<f2": "F16", "<i4": "I32", "<i8": "I64", "|i1": "I8", "|u1": "U8"}
FP8 = np.dtype("V1")  # E4M3, which NumPy lacks


def noise(name, shape, dtype):
    size = np.dtype(dtype).itemsize * math.prod(shape)
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(size), dtype).reshape(shape)


def floats(name, shape):
    """Returns values within 1/4 of zero, or of one for a norm's scale."""
    is_scale = len(shape) == 1 and name.endswith(("weight", "scalar", "scale"))
    return (noise(name, shape, "<i2") / 2**17 + is_scale).astype("<f4")


def all_floats(shapes):
    return {name: floats(name, shape) for name, shape in shapes.items()}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_safetensors(path, arrays):
    header, data = {}, b""
    for name, array in arrays.items():
        dtype = "F8_E4M3" if array.dtype == FP8 else _TYPE_NAMES[array.dtype.str]
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = dict(dtype=dtype, shape=array.shape, data_offsets=offsets)
        data += array.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def write_gguf(path, keys, arrays, types=None):
    """`types` names the GGML type of each array that holds raw blocks."""
    keys = dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in arrays.items():
        raw_dtype = gguf.GGMLQuantizationType[types[name]] if name in (types or ()) else None
        writer.add_tensor(name, array, raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)
