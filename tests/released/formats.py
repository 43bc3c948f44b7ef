"""One Llama in each weight format that commit d449763 read. The codes and scales are noise."""

import gguf
import numpy as np

from tests.released.files import FP8, all_floats, noise, write_gguf, write_json, write_safetensors

VOCAB, WIDTH = 320, 256  # each matrix of the layer is square
_MATRICES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# Where each block of a GGML type holds a float16 scale.
GGML_TYPES = {
    **dict.fromkeys(["F16", "BF16", "MXFP4"], ()),
    **dict.fromkeys(["Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"], (0,)),
    **dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
# The types that came later. One file has them all, a type for each matrix.
REPACKED_TYPES = {
    **dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"], (0,)),
    **dict.fromkeys(["IQ1_M", "NVFP4"], ()),
}


def _scales(name, shape, dtype="<f2"):
    """Returns values from 2**-11 to 2**-10, which float16 holds exactly."""
    return ((noise(f"{name} scales", shape, "u1") + 256.0) / 2**19).astype(dtype)


def _blocks(name, rows, kind):
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = noise(name, (rows, WIDTH // weights, size), "u1").copy()
    for offset in (GGML_TYPES | REPACKED_TYPES)[kind]:
        scales = _scales(f"{name} {offset}", (*blocks.shape[:2], 1))
        blocks[..., offset : offset + 2] = scales.view("u1")
    if kind == "MXFP4":
        blocks[..., 0] = 119 + blocks[..., 0] % 4
    elif kind == "IQ1_M":  # the top four bits of its float16
        blocks[..., -1] = blocks[..., -1] & 0x0F | 0x10
    elif kind == "NVFP4":
        blocks[..., :4] &= 0x1F
    elif weights == 1:  # the high byte of a float keeps its sign, and gets a small exponent
        blocks[..., 1] = blocks[..., 1] & 0x81 | (0x2C if kind == "F16" else 0x3C)
    return blocks.reshape(rows, -1)


def _vocabulary(model):
    special = ["<unk>", "<s>", "</s>"]
    pairs = [(a, b) for a in "etaoins" for b in "etaoinshr"]
    if model == "gpt2":
        kept = [*range(33, 127), *range(161, 173), *range(174, 256)]
        tokens = [*special, *map(chr, [*kept, *range(256, 324)]), *map("".join, pairs)][:VOCAB]
        merges = [" ".join(pair) for pair in pairs if "".join(pair) in tokens]
        keys = dict(pre="llama-bpe", merges=merges, token_type=[3] * 3 + [1] * (VOCAB - 3))
    else:
        pieces = ["▁", *"etaoinshr", *map("".join, pairs)]
        tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces][:VOCAB]
        types = [2, 3, 3] + [6] * 256 + [1] * (VOCAB - 259)
        keys = dict(scores=[-float(i) for i in range(VOCAB)], token_type=types)
    keys |= dict(model=model, tokens=tokens, bos_token_id=1, eos_token_id=2)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def save_ggml(folder, kind, tokenizer=None):
    """`kind` is the type of all eight matrices, or a list of their types."""
    keys = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 320,
        "llama.embedding_length": WIDTH,
        "llama.feed_forward_length": WIDTH,
        "llama.attention.head_count": 4,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    heights = {"token_embd.weight": VOCAB} | {
        f"blk.0.{n}.weight": WIDTH for n in _MATRICES.values()
    }
    kinds = dict(zip(heights, [kind] * 8 if isinstance(kind, str) else kind, strict=True))
    matrices = {name: _blocks(name, rows, kinds[name]) for name, rows in heights.items()}
    norms = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
    arrays = matrices | all_floats({f"{name}.weight": (WIDTH,) for name in norms})
    keys |= _vocabulary(tokenizer) if tokenizer else {}
    return write_gguf(folder / "model.gguf", keys, arrays, kinds)


def _gptq(bits, group, checkpoint_format="gptq", reorders=False):
    def parts(name):
        columns = np.arange(WIDTH) * (77 if reorders else 1) % WIDTH
        return {
            "qweight": noise(name, (WIDTH * bits // 32, WIDTH), "<i4"),
            "qzeros": noise(f"{name} zeros", (WIDTH // group, WIDTH * bits // 32), "<i4"),
            "scales": _scales(name, (WIDTH // group, WIDTH)),
            "g_idx": (columns // group).astype("<i4"),
        }

    settings = dict(bits=bits, group_size=group, checkpoint_format=checkpoint_format)
    return dict(settings, quant_method="gptq"), parts


def _awq(name):
    return {
        "qweight": noise(name, (WIDTH, WIDTH // 8), "<i4"),
        "qzeros": noise(f"{name} zeros", (WIDTH // 64, WIDTH // 8), "<i4"),
        "scales": _scales(name, (WIDTH // 64, WIDTH)),
    }


def _fp8(scale_name, grid):
    def parts(name):
        codes = noise(name, (WIDTH, WIDTH), "u1") & 0xF7  # no NaN
        return {"weight": codes.view(FP8), scale_name: _scales(name, grid, "<f4")}

    return parts


def _packed_int4(name):
    return {
        "weight_packed": noise(name, (WIDTH, WIDTH // 8), "<i4"),
        "weight_scale": _scales(name, (WIDTH, WIDTH // 128)),
        "weight_zero_point": noise(f"{name} zeros", (WIDTH // 8, WIDTH // 128), "<i4"),
        "weight_shape": np.array([WIDTH, WIDTH], "<i8"),
    }


def _int8(name):
    return {"weight": noise(name, (WIDTH, WIDTH), "i1"), "weight_scale": _scales(name, (WIDTH, 1))}


def _mxfp4(name):
    exponents = 119 + noise(f"{name} scales", (WIDTH, WIDTH // 32), "u1") % 4
    return {"weight_packed": noise(name, (WIDTH, WIDTH // 2), "u1"), "weight_scale": exponents}


def _compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return dict(quant_method="compressed-tensors", format=format, config_groups=groups)


# `quantization_config`, and the function that gives a matrix's stored parts.
METHODS = {
    "gptq": _gptq(4, 128),
    "gptq, v2, groups of 32": _gptq(4, 32, "gptq_v2"),
    "gptq, 8 bits": _gptq(8, 128),
    "gptq, reordered": _gptq(4, 64, reorders=True),
    "awq": (dict(quant_method="awq", bits=4, group_size=64, version="GEMM"), _awq),
    "fp8, blocks": (
        dict(quant_method="fp8", weight_block_size=[128, 128]),
        _fp8("weight_scale_inv", (2, 2)),
    ),
    "fp8, one scale": (dict(quant_method="fp8"), _fp8("weight_scale", ())),
    "fbgemm_fp8": (dict(quant_method="fbgemm_fp8"), _fp8("weight_scale", (WIDTH, 1))),
    "compressed int4": (_compressed("pack-quantized", num_bits=4, group_size=128), _packed_int4),
    "compressed int8": (_compressed("int-quantized", num_bits=8), _int8),
    "compressed fp8": (
        _compressed("float-quantized", type="float", num_bits=8),
        _fp8("weight_scale", (WIDTH, 1)),
    ),
    "compressed mxfp4": (
        _compressed("mxfp4-pack-quantized", type="float", num_bits=4, group_size=32),
        _mxfp4,
    ),
}


def _nvfp4(codes_name, global_name, global_scale):
    def parts(name):
        scales = 0x30 + noise(f"{name} scales", (WIDTH, WIDTH // 16), "u1") % 16
        return {
            codes_name: noise(name, (WIDTH, WIDTH // 2), "u1"),
            "weight_scale": scales.view(FP8),
            global_name: _scales(name, (1,), "<f4") * np.float32(global_scale),
        }

    return parts


METHODS_OF_0_2 = {
    "compressed nvfp4": (
        _compressed("nvfp4-pack-quantized", type="float", num_bits=4, group_size=16),
        _nvfp4("weight_packed", "weight_global_scale", 2**16),
    ),
    "modelopt nvfp4": (
        dict(quant_method="modelopt", quant_algo="NVFP4"),
        _nvfp4("weight", "weight_scale_2", 2**5),
    ),
}


def save_packed(folder, method=None):
    """Without a method the matrices are floats, for `quantization=` to work on."""
    floats = None, lambda _: all_floats({"weight": (WIDTH, WIDTH)})
    settings, parts = (METHODS | METHODS_OF_0_2).get(method, floats)
    config = dict(
        model_type="llama",
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=320,
        tie_word_embeddings=True,
    )
    write_json(
        folder / "config.json", config | ({"quantization_config": settings} if method else {})
    )
    norms = ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm")
    shapes = {f"model.{name}.weight": (WIDTH,) for name in norms}
    arrays = all_floats(shapes | {"model.embed_tokens.weight": (VOCAB, WIDTH)})
    for name in _MATRICES:
        arrays |= {f"model.layers.0.{name}.{part}": x for part, x in parts(name).items()}
    write_safetensors(folder / "model.safetensors", arrays)
    return str(folder)
