"""Runs the interpreted tests in other processes: Triton chooses its mode once, at import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux only")


def run(*arguments):
    environment = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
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
