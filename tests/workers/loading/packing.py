"""A method is its settings, and a function from a matrix to its stored parts and its values.

A mixed method has a function for each part of a name instead, of which the first that fits is used.
"""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.checkpoints import edited, tensors_of


def quantize(source, folder, method, change=lambda tensors: None, modules="_proj|_mqa"):
    """Save the quantized model, and beside it a float32 one with the values that it stands for."""
    settings, pack = method
    tensors = tensors_of(source)
    stored, values = dict(tensors), {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name in (name for name in tensors if re.search(rf"({modules})\.weight$", name)):
            own = pack if callable(pack) else next(f for key, f in pack.items() if key in name)
            parts, values[name] = own(stored.pop(name).float())
            stored |= {name.replace("weight", part): x.contiguous() for part, x in parts.items()}
    change(stored)
    model = edited(source, folder / "quantized", quantization_config=settings)
    save_file(stored, Path(model, "model.safetensors"))
    plain = shutil.copytree(source, folder / "plain")
    save_file(tensors | {n: x.contiguous() for n, x in values.items()}, plain / "model.safetensors")
    return model, plain, {name: x.numpy() for name, x in values.items()}


def unstack_experts(tensors, inside=""):
    """As ModelOpt saves Gemma 4's."""
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        base, projections = name.removesuffix("_proj").split("experts.")
        for expert, whole in enumerate(tensors.pop(name)):
            kinds = projections.split("_")
            for kind, part in zip(kinds, whole.chunk(len(kinds)), strict=True):
                tensors[f"{base}{inside}experts.{expert}.{kind}_proj.weight"] = part.clone()


def mxfp4_stacks(source, folder):
    """As `quantize`, for gpt-oss's experts: random codes, with transformers' values for them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = tensors_of(source)
    stored, values, generator = dict(tensors), {}, torch.Generator().manual_seed(0)
    for name in (name for name in tensors if name.endswith("_proj")):
        count, width, height = stored.pop(name).shape
        blocks = torch.randint(256, (count, height, width // 32, 16), generator=generator).byte()
        scales = torch.randint(119, 123, blocks.shape[:3], generator=generator).byte()
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales)
    model = edited(source, folder / "quantized", quantization_config=dict(quant_method="mxfp4"))
    save_file(stored, Path(model, "model.safetensors"))
    plain = shutil.copytree(source, folder / "plain")
    save_file(tensors | values, plain / "model.safetensors")
    return model, plain, values


def integer_groups(weight, bits, group, symmetric=False):
    """Codes [out, in], float16 scales and zero points [out, groups], and the values."""
    groups = weight.reshape(len(weight), -1, group)
    low, high = groups.amin(-1), groups.amax(-1)
    if symmetric:
        high = groups.abs().amax(-1)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 2**bits - 1)
    values = (codes - zeros[..., None]) * scales[..., None]
    return codes.reshape(weight.shape).long(), scales, zeros.long(), values.reshape(weight.shape)


def words(fields, bits, order=None):
    """Along each row, with the first field in the lowest bits."""
    fields = fields.reshape(len(fields), -1, 32 // bits)
    fields = fields if order is None else fields[..., order]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def gptq(bits, group, version="gptq", act_order=False, symmetric=False):
    def pack(weight):
        width = weight.shape[1]
        order = torch.randperm(width) if act_order else torch.arange(width)
        codes, scales, zeros, values = integer_groups(weight[:, order], bits, group, symmetric)
        places = order.argsort()
        return {
            "qweight": words(codes[:, places], bits).T,
            "qzeros": words(zeros.T - int(version == "gptq"), bits),
            "scales": scales.T,
            "g_idx": (places // group).int(),
            "bias": torch.zeros(len(weight)).half(),  # AutoGPTQ saves one even if there is none
        }, values[:, places]

    return dict(quant_method="gptq", bits=bits, group_size=group, checkpoint_format=version), pack


def awq(group):
    def pack(weight):
        codes, scales, zeros, values = integer_groups(weight, 4, group)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        packed = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order)}
        return packed | {"scales": scales.T}, values

    return dict(quant_method="awq", bits=4, group_size=group, version="GEMM"), pack


def fp8(block):
    """Values by transformers' dequantizer, which takes only whole blocks, so rows are padded."""

    def pack(weight):
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        rows, columns = block or weight.shape
        padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % rows))
        tiles = padded.reshape(-1, rows, weight.shape[1] // columns, columns)
        scales = tiles.abs().amax((1, 3)) / 448
        codes = (tiles / scales[:, None, :, None]).reshape(padded.shape).to(torch.float8_e4m3fn)
        values = Fp8Dequantize(None)._dequantize_one(codes, scales)[: len(weight)]
        named = {"weight_scale_inv": scales} if block else {"weight_scale": scales.reshape(())}
        return {"weight": codes[: len(weight)], "input_scale": torch.ones(()), **named}, values

    return dict(quant_method="fp8", weight_block_size=block), pack


def nvfp4(format="nvfp4-pack-quantized"):
    """Packed by compressed-tensors. Its dequantizer gives the values, before it rounds them."""

    def pack(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import preset_name_to_scheme
        from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

        scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
        groups = weight.reshape(len(weight), -1, 16)
        whole = generate_gparam(weight.min(), weight.max()) * (0.5 + torch.rand(1) / 2)
        scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, whole)
        state = {"weight": weight, "weight_scale": scales, "weight_global_scale": whole}
        with torch.compiler.set_stance("force_eager"):
            parts = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
        values = nvfp4_values(parts["weight_packed"], parts["weight_scale"].float(), whole)
        return parts | {"input_global_scale": torch.ones(1)}, values

    weights = dict(type="float", num_bits=4, strategy="tensor_group", group_size=16)
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups), pack


def nvfp4_values(packed, scales, global_scale=None):
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize, preset_name_to_scheme

    with torch.compiler.set_stance("force_eager"):
        codes = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        args = preset_name_to_scheme("NVFP4A16", ["Linear"]).weights
        return dequantize(codes, scales, args=args, global_scale=global_scale)


def modelopt_nvfp4():
    """The same codes under ModelOpt's names. Its global scale multiplies the groups' first."""

    def pack(weight):
        parts, _ = nvfp4()[1](weight)
        codes, scales = parts["weight_packed"], parts["weight_scale"]
        whole = 1 / parts["weight_global_scale"].reshape(())
        stored = dict(weight=codes, weight_scale=scales, weight_scale_2=whole)
        return stored | {"input_scale": torch.ones(())}, nvfp4_values(codes, scales.float() * whole)

    return dict(quant_method="modelopt", quant_algo="NVFP4", ignore=["lm_head"]), pack


def modelopt_fp8(algorithm, block, shape):
    """`shape` makes the stored scales of the matrix that has one for each block."""

    def pack(weight):
        parts, values = fp8(block or (1, weight.shape[1]))[1](weight)
        return {"weight": parts["weight"], "weight_scale": shape(parts["weight_scale_inv"])}, values

    return dict(quant_method="modelopt", quant_algo=algorithm), pack


def compressed(format, **weights):
    """Packed and unpacked by compressed-tensors itself."""

    def pack(weight):
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
        from compressed_tensors.quantization.utils import calculate_qparams

        is_mx = format.startswith("mx")
        args = QuantizationArgs(**weights, **({"scale_dtype": torch.uint8} if is_mx else {}))
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        tiles = weight.reshape(-1, rows, weight.shape[1] // columns, columns)
        scales, zeros = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args)
        compressor = BaseCompressor.get_value_from_registry(format)
        scheme = QuantizationScheme(targets=["Linear"], weights=args)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
        with torch.compiler.set_stance("force_eager"):
            parts = compressor.compress(state, scheme)
            return parts, compressor.decompress(parts, scheme)["weight"].float()

    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups), pack
