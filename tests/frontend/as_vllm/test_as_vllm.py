"""`samebit as-vllm` and `samebit.as_vllm()`, each in a process of its own."""

import subprocess
import sys

from tests.engines import greedy, one
from tests.programs import SAMEBIT

PROGRAM = """
import importlib, importlib.metadata, importlib.util, sys
import samebit, vllm
from samebit.frontend.as_vllm.modules import NAMES
from vllm import LLM, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM

assert (LLM, AsyncLLM) == (samebit.LLM, samebit.AsyncLLM)
assert importlib.metadata.version("vllm") == vllm.__version__
assert importlib.util.find_spec("vllm.model_executor") is None
for module, names in NAMES.items():
    for name in names.split():
        getattr(importlib.import_module(module), name)
try:
    vllm.sampling_params.BeamSearchParams(beam_width=2)
except NotImplementedError as error:
    print(error)
llm = LLM(model=sys.argv[1], num_threads=1, swap_space=0)
print(llm.generate("a", SamplingParams(temperature=0, max_tokens=4))[0].outputs[0].token_ids)
"""


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_program_written_for_vllm_runs_on_samebit(tiny, llm, tmp_path):
    done = run(*SAMEBIT, "as-vllm", sys.executable, "-c", PROGRAM, tiny(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    lacking, tokens = done.stdout.splitlines()
    assert "BeamSearchParams does not exist in Samebit" in lacking
    assert tokens == str(one(llm, "a", greedy(4)).outputs[0].token_ids)


def test_children_get_the_vllm_program_and_the_status_comes_back():
    script = "vllm --version; vllm serve m --kv-cache-dtype fp8; exit 7"
    done = run(*SAMEBIT, "as-vllm", "sh", "-c", script)
    assert (done.returncode, done.stdout.split()[0]) == (7, "samebit")
    assert "kv_cache_dtype is not supported" in done.stderr
    missing = run(*SAMEBIT, "as-vllm", "./no-such-program")
    assert missing.returncode == 2 and "cannot run ./no-such-program" in missing.stderr


def test_an_installed_vllm_is_shadowed_only_on_request(tmp_path):
    (tmp_path / "vllm.py").write_text("__version__ = 'the real one'")

    def version_after(code):
        return run(sys.executable, "-c", f"{code}; print(vllm.__version__)", cwd=tmp_path)

    assert version_after("import samebit, vllm").stdout == "the real one\n"
    assert version_after("import samebit; samebit.as_vllm(); import vllm").stdout == "0.35.0\n"
    assert "imported already" in version_after("import samebit, vllm; samebit.as_vllm()").stderr
