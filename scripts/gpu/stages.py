"""The jobs of the GPU check, the most valuable first. Each job's name starts with its stage."""

import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from samebit.kernels.triton.backend import TritonBackend
from samebit.kernels.triton.device import family_of
from scripts.gpu import engine, families, speed
from scripts.gpu.jobs import Job
from scripts.gpu.tracking import tracking
from tests.checkpoints import DECODERS, ENCODERS
from tests.kernels import op_cases
from tests.kernels.triton import cases, definition, logit_hashes

TRAINED = ("llama", "qwen3_moe", "gemma3_text", "gpt2")


def all_jobs(interpret):
    def job(name, check, *arguments, **options):
        return Job(
            name.replace("_", " "), partial(_in_folder, check, *arguments, interpret), **options
        )

    def op_jobs(stage, chosen, dtypes, size):
        size = op_cases.SMALL if interpret else size
        for dtype in dtypes[: 1 if interpret else None]:
            for case in chosen:
                yield job(f"{stage}: {case.__name__}, {dtype}", _run_case, case, dtype, size)

    def hash_jobs(dtypes):
        for dtype in () if interpret else dtypes:  # their prompts would take the interpreter hours
            for name in logit_hashes.MODELS:
                yield Job(f"hashes: {name}, {dtype}", partial(_in_folder, _hash, name, dtype))

    dtypes = ("bfloat16", "float16", "float32")
    first, *others = (job(f"engine: {name}", engine.run, name) for name in engine.checks(interpret))
    yield first
    yield from op_jobs("definition", definition.CASES, dtypes, op_cases.FULL)
    yield from hash_jobs(dtypes[:1])
    for name in speed.MODELS:
        yield job(f"speed: {name}", speed.measure, name, alone=True)
    yield from others
    yield from (job(f"families: {name}", families.check, name) for name in DECODERS | ENCODERS)
    if not interpret:  # the trainer's tensors choose its device
        yield from (job(f"trainer: {name}", families.check_trainer, name) for name in TRAINED)
    yield from hash_jobs(dtypes[1:])
    exact = [*map(definition.to_the_bit, op_cases.CASES), *cases.CASES]
    yield from op_jobs("kernels", exact, dtypes, op_cases.SMALL)
    if not interpret:  # every odd shape is another compilation
        yield from op_jobs("odd shapes", op_cases.CASES, dtypes[:1], op_cases.FULL)


def _in_folder(check, *arguments):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        return check(Path(folder), *arguments)


def _run_case(folder, case, dtype, size, interpret):
    with tracking() if interpret else nullcontext():
        backend = TritonBackend(dtype, gpu_index=None if interpret else 0)
        case(backend, size)
        backend.close()


def _hash(folder, name, dtype):
    limits = dict(max_num_seqs=8, max_num_batched_tokens=512, num_gpu_blocks_override=128)
    found = logit_hashes.hashes(folder, name, dtype, device="cuda", **limits)
    family = family_of(10 * torch.cuda.get_device_capability()[0])
    pinned = logit_hashes.PINNED[logit_hashes.key(name, dtype, family)]
    assert found == pinned, f"the fingerprint and hash are {found}, and a CPU emulates {pinned}"
