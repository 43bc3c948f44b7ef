import ast
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.programs import ROOT

LAYERS = ["frontend", "engine_core", "executor", "workers", "kernels"]
_HTTP = ["starlette", "uvicorn", "http", "samebit.frontend.server"]


def imports_of(path):
    """Those inside functions and for type checkers count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """Pairs of a module of Samebit and a module that it imports, by their full names."""
    paths = {
        "samebit." + ".".join(path.relative_to(base).with_suffix("").parts): path
        for base, folder in [(ROOT / "samebit", "training"), *((ROOT, layer) for layer in LAYERS)]
        for path in (base / folder).rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    return {
        (module, owner if name not in paths and owner in paths else name)
        for module, path in paths.items()
        for name in imports_of(path)
        for owner in [name.rpartition(".")[0]]
    }


def between(imports, package, forbidden):
    def is_in(module, package):
        return f"{module}.".startswith(f"{package}.")

    own = [(module, name) for module, name in imports if is_in(module, package)]
    assert own
    return [(module, name) for module, name in own if any(is_in(name, f) for f in forbidden)]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way_and_only_through_the_package_name(imports, layer):
    above = [f"samebit.{name}" for name in ["training", *LAYERS[: LAYERS.index(layer)]]]
    assert not between(imports, f"samebit.{layer}", [*LAYERS, *above])


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [("chat", ["samebit.frontend.protocols", *_HTTP]), ("protocols", _HTTP), ("batch", _HTTP)],
)
def test_chat_knows_no_protocol_and_only_the_server_knows_http(imports, package, forbidden):
    assert not between(imports, f"samebit.frontend.{package}", forbidden)


def siblings(module, name):
    """Returns the two packages or modules of one folder that an import runs between, if any."""
    first, second = module.split("."), name.split(".")
    for depth, (a, b) in enumerate(zip(first, second, strict=False), 1):
        if a != b:
            return ".".join(first[:depth]), ".".join(second[:depth])
    return None


def test_no_modules_and_no_packages_import_each_other_in_a_circle(imports):
    for edges in (imports, filter(None, (siblings(*pair) for pair in imports))):
        graph = defaultdict(set)
        for importer, imported in edges:
            graph[importer].add(imported)
        TopologicalSorter(graph).prepare()  # its error lists the circle


def test_the_kernels_folder_does_not_shadow_the_package_that_transformers_uses():
    assert not (ROOT / "kernels" / "__init__.py").exists()
    assert str(ROOT) in sys.path  # as in any program that runs from the checkout
    from transformers import LlamaForCausalLM

    assert LlamaForCausalLM.__name__ == "LlamaForCausalLM"
