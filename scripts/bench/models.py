"""The benchmarks' models in the peers' formats, which are made once and kept in .peers/."""

import hashlib
import json
import math
import sys
import tempfile
from copy import deepcopy
from functools import cache
from importlib.metadata import version
from pathlib import Path

from safetensors import safe_open

from tests.checkpoints import GRANITE, SMOL
from tests.environments import OFFLINE, PEERS, environment, pip
from tests.programs import run
from tests.workers.published import PUBLISHED

MODELS = PEERS / "models"
LLAMA_3_2_1B = dict(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    rms_norm_eps=1e-5,
    rope_theta=500000.0,
    tie_word_embeddings=True,
)


def made_once(name, make):
    """Returns the path of a file or folder, which `make(path)` writes unless it is there."""
    target = MODELS / name
    if not target.exists():
        print(f"Making {target}", file=sys.stderr)
        MODELS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=MODELS) as scratch:
            make(Path(scratch, name))
            Path(scratch, name).rename(target)
    return target


def converted(folder, kind, convert):
    """As `made_once`, under a name that changes whenever the checkpoint in `folder` does."""
    files = [(str(path.resolve()), path.stat().st_mtime_ns) for path in sorted(folder.iterdir())]
    return made_once(f"{hashlib.sha256(repr(files).encode()).hexdigest()[:12]}-{kind}", convert)


@cache
def openvino_python():
    # Left free, pip would replace torch with a build that brings gigabytes of CUDA.
    packages = f"torch=={version('torch')}", "openvino-genai", "optimum-intel"
    python = environment(PEERS / "openvino", *packages)
    pip(python, "uninstall", "--yes", "torchvision")  # it fails to import beside the CPU build
    return python


def for_openvino(folder):
    def export(target):
        command = openvino_python().with_name("optimum-cli"), "export", "openvino"
        task = "--task=text-generation-with-past"
        run(*command, "--model", folder, task, target, variables=OFFLINE)

    return converted(folder, "openvino", export)


def _random_model(name, config, tokenizer):
    def make(folder):
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

        set_seed(0)
        parsed = AutoConfig.for_model(**deepcopy(config))
        AutoModelForCausalLM.from_config(parsed, dtype="bfloat16").save_pretrained(folder)
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
        # llama.cpp's converter knows only the published words for the kinds of layers.
        (folder / "config.json").write_text(json.dumps(read_config(folder) | config))

    return made_once(name, make)


def large_model():
    """Random weights in the shape of Llama 3.2 1B, with SmolLM2's smaller tokenizer."""
    return _random_model("llama-1b-shape", dict(LLAMA_3_2_1B, model_type="llama"), SMOL)


def hybrid_model():
    """Random weights in the shape of Granite-4.0-H-1B."""
    return _random_model("granite-h-1b-shape", PUBLISHED["granite-4.0-h-1b"], GRANITE)


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def count_weights(folder, part):
    """The number of weights in the tensors that have `part` in their names."""
    total = 0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            names = [name for name in file.keys() if part in name]  # noqa: SIM118
            total += sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    return total
