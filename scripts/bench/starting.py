"""The time from starting Python to the first token of a text prompt, as a user's script sees it."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from statistics import median

from samebit.frontend.model.hub import find_folder
from scripts.bench import gguf_files
from scripts.bench.report import Figure, paired_ratio
from tests.checkpoints import LARGE_SMOL
from tests.environments import OFFLINE

NO_DRAFTS = {"speculative_config": False}
PROMPT = "Once upon a time, in a small village by the sea, there lived an old fisherman who"
# A virtual machine may hand memory back to its host a few seconds after a program frees it, and the
# next use of such a gigabyte costs seconds. So an engine never inherits memory from another: it
# starts after this pause, or right after a start of its own.
PAUSE_SECONDS = 6

# A program gets a model, a number of threads, the prompt and options as JSON. It prints the token.
SAMEBIT = """
import json, sys
from samebit import LLM, SamplingParams
model, threads, prompt, options = sys.argv[1:]
llm = LLM(model, device="cpu", num_threads=int(threads), **json.loads(options))
(output,) = llm.generate(prompt, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
print(repr(output.outputs[0].text), flush=True)
"""
# Repacking its weights is llama.cpp's default. Without it, it starts sooner and then runs slower.
LLAMA_CPP = """
import json, sys, llama_cpp
model, threads, prompt, options = sys.argv[1:]
params = llama_cpp.llama_model_default_params()
params.use_extra_bufts = json.loads(options)["repacks"]
llama_cpp.llama_cpp.llama_model_default_params = lambda: params
threads = dict(n_threads=int(threads), n_threads_batch=int(threads))
llm = llama_cpp.Llama(model, flash_attn=True, verbose=False, **threads)
print(repr(llm(prompt, max_tokens=1, temperature=0)["choices"][0]["text"]), flush=True)
"""


def first_token(bench):
    """SmolLM2-1.7B at Q4_K_M, against llama-cpp-python. Both tokenize a text."""
    path = gguf_files.file_of(_folder(bench), "Q4_K_M")
    peer = bench.llama_cpp_python or gguf_files.python()
    entrants = {
        "Samebit": (sys.executable, SAMEBIT, path, NO_DRAFTS),
        "llama-cpp-python": (peer, LLAMA_CPP, path, {"repacks": True}),
        "llama-cpp-python without repacking": (peer, LLAMA_CPP, path, {"repacks": False}),
    }
    if bench.against:
        entrants["the other"] = bench.other_python, SAMEBIT, path, {}
    for when, timer in (("after a pause", _time_after_pause), ("at once again", _time_again)):
        (_, ours), *others = _time_all(bench, entrants, timer).items()
        for title, theirs in others:
            most = 1.1 if "llama" in title else None
            yield _slowdown(f"{when}, against {title}", ours, theirs, most)


def quantizing(bench):
    """The same from SmolLM2-1.7B's own checkpoint, with `quantization` and without."""
    entrants = {
        kind: (sys.executable, SAMEBIT, _folder(bench), {"quantization": kind})
        for kind in (None, "q8_0", "q4_0")
    }
    (_, plain), *others = _time_all(bench, entrants, _time_again).items()
    for kind, seconds in others:
        yield _slowdown(f"{kind}, against floats", seconds, plain, 2 if kind == "q8_0" else None)


def _folder(bench):
    return find_folder(bench.model or LARGE_SMOL, weights=True).path


def _time_all(bench, entrants, timer):
    """The warm-up brings each engine's files into the page cache."""
    starts = [partial(_time_program, bench.threads, *entrant) for entrant in entrants.values()]
    runs = [partial(timer, start) for start in starts]
    return dict(zip(entrants, bench.take_turns(runs), strict=True))


def _time_after_pause(start, seed):
    time.sleep(PAUSE_SECONDS)
    return start()


def _time_again(start, seed):
    start()
    return start()


def _time_program(threads, python, program, model, options):
    command = [python, "-P", "-c", program, model, str(threads), PROMPT, json.dumps(options)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | OFFLINE) as process:
        token = process.stdout.readline()
        seconds = time.perf_counter() - began
    if process.returncode or token.strip() == b"''":
        raise RuntimeError(f"{python} printed {token}, and exited with {process.returncode}")
    return seconds


def _slowdown(what, ours, theirs, most):
    ratio, low, high = paired_ratio(theirs, ours)
    measured = f"{ratio:.2f}× the time ({low:.2f} to {high:.2f}, {len(ours)} rounds)"
    measured += f": {median(ours):.2f} s against {median(theirs):.2f} s"
    return (
        Figure(what, measured, f"at most {most}×", ratio <= most)
        if most
        else Figure(what, measured)
    )


BENCHMARKS = first_token, quantizing
