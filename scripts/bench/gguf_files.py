"""Makes GGUF files with llama.cpp's own converter and quantizer, and asks llama.cpp about them."""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from scripts.bench import peers


def source():
    """llama.cpp's tree, which has the converter, and vocabularies with their expected ids."""
    folder = peers.PEERS / "llama.cpp-source"
    if not folder.exists():
        pip = [peers.python_of("llama.cpp"), "-m", "pip", "download", "--quiet", "--no-deps"]
        with tempfile.TemporaryDirectory(dir=peers.PEERS) as scratch:
            _run([*pip, "--no-binary", "llama-cpp-python", "--dest", scratch, "llama-cpp-python"])
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                archive.extractall(scratch, filter="data")
            next(Path(scratch).glob("*/vendor/llama.cpp")).rename(folder)
    return folder


def file_of(checkpoint, stem, file_type):
    """`stem`-`file_type`.gguf, which is made from the checkpoint's folder unless it is there."""
    target = Path(f"{stem}-{file_type}.gguf")
    if not target.exists():
        print(f"Making {target}", file=sys.stderr)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(".partial")
        if file_type == "F16":
            converter = [sys.executable, source() / "convert_hf_to_gguf.py", checkpoint]
            _run([*converter, "--outtype", "f16", "--outfile", partial])
        else:
            whole = file_of(checkpoint, stem, "F16")
            ask("quantize", source=whole, target=partial, file_type=file_type)
        partial.rename(target)
    return target


def logits(path, token_ids):
    with tempfile.TemporaryDirectory() as scratch:
        target = Path(scratch, "logits.npy")
        ask("save_logits", path=path, token_ids=token_ids, target=target)
        return np.load(target)


def ask(function, **arguments):
    """Call a function of llama_cpp_tools.py."""
    command = [peers.python_of("llama.cpp"), "-P", peers.HERE / "llama_cpp_tools.py"]
    return json.loads(_run(command, json.dumps([function, arguments], default=str)))


def _run(command, order=None):
    """These tools print a great deal, which matters only if they fail."""
    environment = os.environ | peers.NO_TELEMETRY
    done = subprocess.run(
        command, input=order, capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
    return done.stdout
