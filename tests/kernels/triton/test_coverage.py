"""No op is missing from the backend, and no kernel from the launches that are compiled."""

import inspect
import pkgutil
from importlib import import_module

import pytest

pytest.importorskip("triton", reason="Triton runs on Linux only")

from triton import JITFunction

from samebit.kernels import triton as package
from samebit.kernels.interface import Backend
from samebit.kernels.triton.backend import TritonBackend
from scripts.gpu.compiling import PARTS, Compiler


def test_every_op_of_the_interface_takes_its_arguments():
    def arguments(function):
        parameters = inspect.signature(function).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters][1:]

    for name, op in vars(Backend).items():
        if inspect.isfunction(op) and not name.startswith("_"):
            wanted = arguments(op)
            assert arguments(getattr(TritonBackend, name))[: len(wanted)] == wanted, name


def test_the_start_up_check_notes_every_op_that_computes_in_a_forward_pass():
    for name, op in vars(Backend).items():
        if inspect.isfunction(op) and name not in ("all_gather", "add_bias", "mask", "logprobs"):
            takes_rows = {"rows", "batch"} & set(inspect.signature(op).parameters)
            assert hasattr(getattr(TritonBackend, name), "__wrapped__") == bool(takes_rows), name


def test_the_gpu_check_compiles_every_kernel():
    unseen = {
        id(value): f"{module.name}.{name}"
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for name, value in vars(import_module(module.name)).items()
        if isinstance(value, JITFunction) and value.do_not_specialize  # which no inline one has
    }
    assert unseen
    device = Compiler(90)
    device.launch = lambda kernel, *_: unseen.pop(id(kernel), None)
    for dtype, parts in (("float32", PARTS), ("bfloat16", ["experts"])):
        backend = TritonBackend(dtype, gpu_index=None, device=device)
        for part in parts:
            for _, launch in PARTS[part](backend):
                launch()
    assert not unseen
