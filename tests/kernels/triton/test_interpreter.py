"""Runs the interpreted tests in other processes: Triton chooses its mode once, at import."""

import sys

import pytest

from tests.programs import ROOT, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")


def run(*arguments):
    variables = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    return run_python(*arguments, cwd=ROOT, variables=variables)


@pytest.mark.parametrize(
    "marks", ["not slow", pytest.param("slow", marks=[pytest.mark.slow, pytest.mark.timeout(3600)])]
)
@pytest.mark.parametrize("part", ["ops", "engine", "start_up"])
def test_under_the_interpreter(part, marks):
    run("-m", "pytest", "-q", "-m", marks, f"tests/kernels/triton/interpreted_{part}.py")


@pytest.mark.slow
def test_the_gpu_check_rehearses_with_none_of_the_packages_that_it_does_without():
    # The kernels' stage runs the cases that the tests above have run.
    missing = ["samebit.kernels.cpu._native", "llguidance", "starlette", "uvloop", "ray"]
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({missing}));"
        "runpy.run_path('scripts/gpu_check.py', run_name='__main__')"
    )
    output = run("-c", program, "--interpret", "--only", "^engine", "^speed")
    assert "engine: ranks in processes change no bit" in output
    assert "weights read at batch 1" in output
