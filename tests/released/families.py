"""Checkpoints of the families that releases added, and GGUF files of all that d449763 read.

Each line of a families.jsonl keeps the settings and the tensors' shapes of a tiny model, as
transformers saved it or as llama.cpp's converter wrote it. The values are noise.
"""

import itertools
import json
import re
from pathlib import Path

import numpy as np

from tests.released.files import all_floats, write_gguf, write_json, write_safetensors


def _rows(name):
    lines = (Path(__file__).parent / name).read_text().splitlines()
    return {row["name"]: row for row in map(json.loads, lines)}


FAMILIES, FAMILIES_OF_0_2 = _rows("families.jsonl"), _rows("0.2.0/families.jsonl")


def save_family(folder, name):
    row = (FAMILIES | FAMILIES_OF_0_2)[name]
    shapes = {each: shape for names, shape in row["shapes"].items() for each in _expand(names)}
    if name.endswith(".gguf"):
        rotary = {key: np.array(values, "<f4") for key, values in row.get("rotary", {}).items()}
        arrays = {n: -1 - x if n.endswith("ssm_a") else x for n, x in all_floats(shapes).items()}
        return write_gguf(folder / name, row["keys"], arrays | rotary)
    write_json(folder / "config.json", row["config"])
    write_safetensors(folder / "model.safetensors", all_floats(shapes))
    return str(folder)


def _expand(names):
    """Turns "a.{0,1}.b" into "a.0.b" and "a.1.b"."""
    parts = (part.split(",") for part in re.split("[{}]", names))
    return map("".join, itertools.product(*parts))
