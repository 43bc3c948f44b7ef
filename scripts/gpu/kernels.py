"""Each op against the reference and against itself: the cases that the tests run."""

import traceback
from contextlib import nullcontext
from typing import NamedTuple

import torch

from samebit.kernels.triton.backend import TritonBackend
from scripts.gpu.tracking import tracking
from tests.kernels import op_cases
from tests.kernels.triton import cases

CASES = [*cases.CASES, *op_cases.CASES]


class Job(NamedTuple):
    index: int
    dtype: str
    size: op_cases.Size
    gpu_index: int | None


def jobs(interpret):
    """Every odd shape is another compilation, so only the usual type gets all of them."""
    if interpret:
        return [Job(index, "bfloat16", op_cases.SMALL, None) for index in range(len(CASES))]
    sizes = {"bfloat16": op_cases.FULL, "float16": op_cases.SMALL, "float32": op_cases.SMALL}
    return [Job(index, *pair, 0) for pair in sizes.items() for index in range(len(CASES))]


def run(job):
    case = CASES[job.index]

    def check():
        with tracking() if job.gpu_index is None else nullcontext():
            backend = TritonBackend(job.dtype, gpu_index=job.gpu_index)
            case(backend, job.size)
            backend.close()

    return f"{job.dtype}: {case.__name__.replace('_', ' ')}", error_of(check)


def error_of(check):
    try:
        check()
    except Exception:
        return traceback.format_exc(limit=-4) + _lasting_damage()
    return None


def _lasting_damage():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return (
            "CUDA is now broken in this process, which fails its later checks too: see the first."
        )
    return ""
