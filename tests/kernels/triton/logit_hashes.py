"""Tiny checkpoints of every family and format, and the hashes that a GPU and its emulation give.

Run as a module, this adds the emulation's hashes for new checkpoints. It never changes one.
"""

import hashlib
import json
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

from samebit import LoRARequest
from samebit.kernels.interface import arithmetic_for
from tests.released import checkpoints
from tests.released.files import all_floats, write_json, write_safetensors
from tests.released.formats import REPACKED_TYPES, save_ggml
from tests.released.test_bits import ADDED, ADDED_IN_0_2, DTYPES, measure

_FILE = Path(__file__).with_suffix(".json")
PINNED = json.loads(_FILE.read_text())  # by `key`
_INT8 = dict(kv_cache_dtype="int8")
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
    **ADDED_IN_0_2,
    **{name: (partial(checkpoints.save, name=name), {}) for name in checkpoints.MODELS},
    **{name: row for name, row in ADDED.items() if not name.endswith((".gguf", "vocabulary"))},
    "IQ types and NVFP4": (partial(save_ggml, kind=list(REPACKED_TYPES)), {}),
    # The first has the CPU's own fingerprint. The others add key biases, and windows and sinks.
    "Q4_K with the 8-bit cache": (ADDED["Q4_K"][0], _INT8),
    "qwen2 with the 8-bit cache": (partial(checkpoints.save, name="qwen2"), _INT8),
    "gpt_oss with the 8-bit cache": (ADDED["gpt_oss"][0], _INT8),
}


def key(name, dtype, family):
    return f"{name}, {dtype}, {arithmetic_for(dtype, family)}"


def hashes(folder, name, dtype, **args):
    """Returns the fingerprint, and a hash of the logits and of every other kind of result."""
    save, own = MODELS[name]
    adapter = _save_adapter(folder / "adapter") if "enable_lora" in own else None
    args |= own | dict(dtype=dtype, skip_tokenizer_init=True)
    found = measure(save(folder), adapter=adapter, **args)
    fingerprint, results = found.pop("fingerprint"), repr(sorted(found.items()))
    return f"{fingerprint} {hashlib.sha256(results.encode()).hexdigest()[:16]}"


def _save_adapter(folder):
    shapes = {}
    for module, (height, width) in _ADAPTED.items():
        shapes[f"base_model.model.{module}.lora_A.weight"] = (_RANK, width)
        shapes[f"base_model.model.{module}.lora_B.weight"] = (height, _RANK)
    write_json(folder / "adapter_config.json", dict(r=_RANK, lora_alpha=6))
    write_safetensors(folder / "adapter_model.safetensors", all_floats(shapes))
    return LoRARequest("noise", 1, str(folder))


if __name__ == "__main__":
    for family, dtype, name in product(("hopper", "ampere"), DTYPES, MODELS):
        if key(name, dtype, family) not in PINNED:
            with tempfile.TemporaryDirectory() as folder:
                PINNED[key(name, dtype, family)] = hashes(Path(folder), name, dtype, emulate=family)
    _FILE.write_text(json.dumps(PINNED, indent=0, sort_keys=True) + "\n")
