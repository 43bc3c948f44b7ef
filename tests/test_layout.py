import ast
import sys

import psutil
import pytest

from samebit import SamplingParams
from tests.engines import generate, start
from tests.programs import ROOT

LAYERS = ["frontend", "engine_core", "executor", "workers", "kernels"]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way_and_only_through_the_package_name(layer):
    forbidden = {*LAYERS, *(f"samebit.{above}" for above in LAYERS[: LAYERS.index(layer)])}
    paths = list((ROOT / layer).rglob("*.py"))
    assert paths
    assert not [
        (path.name, name)
        for path in paths
        for name in imports_of(path)
        if {name.split(".")[0], ".".join(name.split(".")[:2])} & forbidden
    ]


def test_a_core_that_has_served_a_request_has_loaded_no_torch(tiny):
    others = set(psutil.Process().children())
    with start(tiny(), multiprocess=True) as llm:
        generate(llm, "a", SamplingParams(max_tokens=2, logprobs=1, return_logits=True))
        (core,) = set(psutil.Process().children()) - others
        libraries = " ".join(area.path for area in core.memory_maps())
    assert "numpy" in libraries and "libtorch" not in libraries


def test_the_kernels_folder_does_not_shadow_the_package_that_transformers_uses():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    assert str(ROOT) in sys.path  # as in any program that runs from the checkout
    from transformers import LlamaForCausalLM

    assert LlamaForCausalLM.__name__ == "LlamaForCausalLM"
