"""GGUF files in the types that are repacked as they load, and NVFP4's separate scales."""

import gguf
import numpy as np
import pytest

from samebit.workers.loading.gguf.repacking import REPACKED
from samebit.workers.protocol import CheckpointError
from tests.released.files import all_floats, write_gguf
from tests.workers.loading.files import logits_of, random_ggml_blocks, relative_error

VOCAB, WIDTH, EXPERTS = 320, 256, 3
KEYS = {
    "general.architecture": "llama",
    "llama.block_count": 1,
    "llama.context_length": 320,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.expert_count": EXPERTS,
    "llama.expert_used_count": EXPERTS,  # so that a rounding error cannot change their choice
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}
ROWS = {
    "token_embd": (VOCAB,),
    **{f"blk.0.attn_{x}": (WIDTH,) for x in ("q", "k", "v", "output")},
    **{f"blk.0.ffn_{x}_exps": (EXPERTS, WIDTH) for x in ("gate", "up", "down")},
}


def save_twice(folder, kinds, **extra):
    """Returns a Mixtral of noise in these types, and the same in the `gguf` package's floats."""
    norms = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
    small = all_floats({f"{name}.weight": (WIDTH,) for name in norms})
    small |= all_floats({"blk.0.ffn_gate_inp.weight": (EXPERTS, WIDTH)})
    stored, floats, types = dict(small), dict(small), {}
    for seed, ((module, rows), kind) in enumerate(zip(ROWS.items(), kinds, strict=True)):
        name, types[f"{module}.weight"] = f"{module}.weight", kind
        stored[name] = random_ggml_blocks(kind, np.prod(rows), WIDTH, seed).reshape(*rows, -1)
        floats[name] = gguf.dequantize(stored[name], gguf.GGMLQuantizationType[kind])
        if kind == "NVFP4":
            scales = np.float32([3e-5, 1e-4, 2e-4][: rows[0] if len(rows) > 1 else 1]) + seed * 1e-5
            stored |= {f"{module}.scale": scales, f"{module}.input_scale": 7 * scales}
            floats[name] = (floats[name].T * scales).T.copy()
    return (
        write_gguf(folder / "blocks.gguf", KEYS, stored | extra, types),
        write_gguf(folder / "floats.gguf", KEYS, floats, {}),
    )


@pytest.mark.parametrize("kinds", [list(REPACKED), ["NVFP4"] * 8], ids=["each", "NVFP4"])
def test_a_file_gives_the_logits_of_its_values_and_the_same_bits_on_two_ranks(tmp_path, kinds):
    blocks, floats = save_twice(tmp_path, kinds)
    logits = logits_of(blocks)
    assert relative_error(logits, logits_of(floats)) < 0.03
    assert logits_of(blocks, tensor_parallel_size=2).tobytes() == logits.tobytes()


@pytest.mark.parametrize(
    ("name", "scale", "message"),
    [
        ("attn_q", [1, 2], r"attn_q.scale is F32 \[2\], but blk.0.attn_q.weight needs F32 \[1\]"),
        ("ffn_up_exps", [1, 2], r"ffn_up_exps.weight needs F32 \[3\]"),
        ("ffn_up_exps", [1, np.inf, 2], r"ffn_up_exps.scale\[1\] holds NaN or infinity"),
        ("attn_v", [2], "no place for blk.0.attn_v.scale"),  # which is not NVFP4
    ],
)
def test_a_scale_that_cannot_be_followed_is_refused(tmp_path, name, scale, message):
    kinds = ["IQ2_S" if "attn_v" in module else "NVFP4" for module in ROWS]
    blocks, _ = save_twice(tmp_path, kinds, **{f"blk.0.{name}.scale": np.float32(scale)})
    with pytest.raises(CheckpointError, match=message):
        logits_of(blocks)
