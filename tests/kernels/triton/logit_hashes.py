"""Tiny checkpoints of every family and format, and the hashes of their results on a real GPU.

`scripts/gpu_check.py --only hashes --pin` writes a family's hashes, on a GPU of that family.
"""

import json
from functools import partial
from pathlib import Path

from samebit import LoRARequest
from tests.released import checkpoints
from tests.released.files import all_floats, write_json, write_safetensors
from tests.released.test_bits import ADDED, measure

_RANK = 4
_ADAPTED = {
    "model.layers.0.self_attn.v_proj": (16, checkpoints.HIDDEN),
    "model.layers.1.mlp.down_proj": (checkpoints.HIDDEN, checkpoints.INNER),
    "lm_head": (checkpoints.VOCAB, checkpoints.HIDDEN),
}
# The function that saves each checkpoint, and the engine's arguments. A family's GGUF file would
# run the same kernels as its safetensors.
MODELS = {
    "llama with an adapter": (partial(checkpoints.save, name="llama"), dict(enable_lora=True)),
    **{name: (partial(checkpoints.save, name=name), {}) for name in checkpoints.MODELS},
    **{name: row for name, row in ADDED.items() if not name.endswith((".gguf", "vocabulary"))},
}


def hashes(folder, name, dtype, **args):
    """Returns the fingerprint, and a hash of each kind of result."""
    save, own = MODELS[name]
    adapter = _save_adapter(folder / "adapter") if "enable_lora" in own else None
    args |= own | dict(dtype=dtype, skip_tokenizer_init=True)
    return measure(save(folder), adapter=adapter, **args)


def path_of(family):
    return Path(__file__).with_name(f"{family}.json")


def pinned(family):
    """Returns what `hashes` gave on a GPU, by "name, dtype"."""
    return json.loads(path_of(family).read_text()) if path_of(family).exists() else {}


def pin(key, arithmetic, found):
    if arithmetic != "cpu":
        known = sorted((pinned(arithmetic) | {key: found}).items())
        lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in known)
        path_of(arithmetic).write_text(f"{{\n{lines}\n}}\n")


def _save_adapter(folder):
    shapes = {}
    for module, (height, width) in _ADAPTED.items():
        shapes[f"base_model.model.{module}.lora_A.weight"] = (_RANK, width)
        shapes[f"base_model.model.{module}.lora_B.weight"] = (height, _RANK)
    write_json(folder / "adapter_config.json", dict(r=_RANK, lora_alpha=6))
    write_safetensors(folder / "adapter_model.safetensors", all_floats(shapes))
    return LoRARequest("noise", 1, str(folder))
