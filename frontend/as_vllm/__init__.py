"""Stands in for vLLM, on request. `site/` holds its package, its version and its program."""

import os
import sys
from pathlib import Path

SITE = Path(__file__).absolute().parent / "site"


def as_vllm() -> None:
    """From now on `import vllm` and the `vllm` program are Samebit, here and in child processes."""
    present = sys.modules.get("vllm")
    if present is not None and not Path(present.__file__ or "").is_relative_to(SITE):
        raise RuntimeError(
            "vllm has been imported already; call samebit.as_vllm() before any import that "
            "brings it in"
        )
    if sys.path[:1] != [str(SITE)]:
        sys.path.insert(0, str(SITE))
    for name, folder in (("PYTHONPATH", SITE), ("PATH", SITE / "bin")):
        given = os.environ.get(name, os.defpath if name == "PATH" else "")
        others = [path for path in given.split(os.pathsep) if given and path != str(folder)]
        os.environ[name] = os.pathsep.join([str(folder), *others])
    os.environ["SAMEBIT_PYTHON"] = sys.executable  # for the `vllm` program
