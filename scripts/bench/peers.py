"""Installs each peer in its own environment and gives it the model in its own format.

All of it is kept under .peers/ and used again.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
PEERS = HERE.parents[1] / ".peers"
TITLES = {
    "samebit": "Samebit",
    "llama.cpp": "llama.cpp",
    "openvino": "OpenVINO GenAI",
    "transformers": "transformers",
    "vllm": "vLLM",
}
# OpenVINO's tools and vLLM report their use unless they are told not to.
NO_TELEMETRY = {
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
CPU_TORCH = "torch==2.13.0+cpu"

# The shape of Llama 3.2 1B.
LARGE_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "tie_word_embeddings": True,
}


def python_of(name):
    """transformers is one of Samebit's own dependencies, so it needs no other environment."""
    installers = {"llama.cpp": _install_llama_cpp, "openvino": _install_openvino}
    if name not in installers:
        return sys.executable
    folder = PEERS / name
    if not (folder / "installed").exists():
        print(f"Installing {TITLES[name]} into {folder}", file=sys.stderr)
        _run(sys.executable, "-m", "venv", folder)
        installers[name]([folder / "bin/python", "-m", "pip", "--quiet"])
        (folder / "installed").touch()
    return str(folder / "bin/python")


def _install_llama_cpp(pip):
    # A wheel, even one from pip's cache, may have been built for another CPU.
    source = ["--no-binary", "llama-cpp-python", "--no-cache-dir"]
    flags = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF"
    # GCC 12 takes the stores that configure AMX's tiles for dead, and llama.cpp then crashes.
    has_amx = "amx_tile" in Path("/proc/cpuinfo").read_text()
    keep_stores = {"CXXFLAGS": "-fno-tree-dse -fno-dse"} if has_amx else {}
    _run(*pip, "install", *source, "llama-cpp-python", "gguf", CMAKE_ARGS=flags, **keep_stores)


def _install_openvino(pip):
    # Only the export uses torch, whose default build brings gigabytes of CUDA.
    if subprocess.run([*pip, "install", CPU_TORCH], capture_output=True).returncode:
        _run(*pip, "install", CPU_TORCH, "--index-url", "https://download.pytorch.org/whl/cpu")
    _run(*pip, "install", CPU_TORCH, "openvino-genai", "optimum-intel")
    _run(*pip, "uninstall", "--yes", "torchvision")  # it fails to import beside the CPU build


def model_for(name, folder):
    """The checkpoint in `folder`, as the engine reads it. No conversion changes a weight."""
    if name not in ("llama.cpp", "openvino"):
        return str(folder)
    files = [(str(path.resolve()), path.stat().st_mtime_ns) for path in sorted(folder.iterdir())]
    key = hashlib.sha256(repr(files).encode()).hexdigest()[:12]
    target = PEERS / "models" / f"{key}.{'gguf' if name == 'llama.cpp' else 'openvino'}"
    if not target.exists():
        python, partial = Path(python_of(name)), target.with_suffix(".partial")
        print(f"Converting {folder} for {TITLES[name]}", file=sys.stderr)
        target.parent.mkdir(exist_ok=True)
        _remove(partial)
        if name == "llama.cpp":
            _run(python, "-P", HERE / "to_gguf.py", folder, partial)
        else:
            export = [python.with_name("optimum-cli"), "export", "openvino", "--model", folder]
            _run(*export, "--task", "text-generation-with-past", partial, PYTHONWARNINGS="ignore")
        partial.rename(target)
    return str(target)


def large_model():
    """A folder with random weights in the shape of LARGE_CONFIG."""
    folder = PEERS / "models" / "large"
    if not (folder / "config.json").exists():
        import torch
        from safetensors.torch import save_file

        print(f"Writing 2.5 GB of random weights to {folder}", file=sys.stderr)
        folder.mkdir(parents=True, exist_ok=True)
        generator, tensors = np.random.default_rng(0), {}
        for name, shape in tensor_shapes(LARGE_CONFIG).items():
            values = torch.from_numpy(generator.random(shape, np.float32)).sub_(0.5).mul_(0.07)
            tensors[name] = values.add_(len(shape) == 1).bfloat16()  # norms scale by about 1
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(LARGE_CONFIG))
    return folder


def tensor_shapes(config):
    """Of a Llama whose output matrix is its embedding table."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = (config[f"num_{kind}_heads"] * head_dim for kind in ("attention", "key_value"))
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def _remove(path):
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def _run(*command, **environment):
    environment = os.environ | NO_TELEMETRY | environment
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment)
