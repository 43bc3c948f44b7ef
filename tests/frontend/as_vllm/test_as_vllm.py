"""`samebit as-vllm` and `samebit.as_vllm()`, each in a process of its own.

tests/test_install.py has a program for vLLM generate, from the wheel.
"""

import sys

from tests.programs import SAMEBIT, run, run_python

# Prints the names that import, but that refuse to be called.
PROGRAM = """
import importlib, importlib.metadata, importlib.util
import samebit, vllm
from samebit.frontend.as_vllm.modules import NAMES

assert importlib.metadata.version("vllm") == vllm.__version__
assert importlib.util.find_spec("vllm.model_executor") is None
for module, names in NAMES.items():
    for name in names.split():
        found = getattr(importlib.import_module(module), name)
        assert name not in samebit.__all__ or found is getattr(samebit, name), name
        try:
            isinstance(found, type) and found(no_such_argument=1)
        except NotImplementedError as error:
            assert f"{name} does not exist in Samebit" in str(error)
            print(name)
        except (TypeError, ValueError):
            pass
"""
ONLY_IMPORT = "BeamSearchParams Histogram ModelRegistry Vector VllmConfig initialize_ray_cluster"


def test_each_of_vllms_names_works_or_is_known_to_say_that_it_does_not(tmp_path):
    printed = run(*SAMEBIT, "as-vllm", sys.executable, "-c", PROGRAM, cwd=tmp_path).stdout
    assert sorted(printed.split()) == ONLY_IMPORT.split()


def test_children_get_the_vllm_program_and_the_status_comes_back():
    script = "vllm --version; vllm serve m --kv-cache-dtype fp8; exit 7"
    done = run(*SAMEBIT, "as-vllm", "sh", "-c", script, status=7)
    assert done.stdout.split()[0] == "samebit"
    assert "kv_cache_dtype is not supported" in done.stderr
    missing = run(*SAMEBIT, "as-vllm", "./no-such-program", status=2)
    assert "cannot run ./no-such-program" in missing.stderr


def test_an_installed_vllm_is_shadowed_only_on_request(tmp_path):
    (tmp_path / "vllm.py").write_text("__version__ = 'the real one'")

    def version_after(code):
        return run_python("-c", f"{code}; print(vllm.__version__)", cwd=tmp_path)

    assert version_after("import samebit, vllm") == "the real one"
    assert version_after("import samebit; samebit.as_vllm(); import vllm") == "0.36.0"
    late = run(
        sys.executable, "-c", "import samebit, vllm; samebit.as_vllm()", cwd=tmp_path, status=1
    )
    assert "imported already" in late.stderr
