"""The package as users get it: built, installed elsewhere, and run from a bare script."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from samebit import SamplingParams
from tests.engines import generate, start
from tests.environments import environment, packages_of

ROOT = Path(__file__).parent.parent
SCRIPT = """from samebit import LLM, SamplingParams
llm = LLM({model!r})
print(llm.generate("Hello", SamplingParams(temperature=0))[0].outputs[0].token_ids)
"""

pytestmark = pytest.mark.slow


def check_install(requirement, folder, model):
    python = environment(folder / "env")
    packages = packages_of(python)
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    subprocess.run([*pip, "--no-deps", "--ignore-installed", requirement], check=True)
    installed = {path.name.split("-")[0] for path in packages.iterdir()}
    assert installed == {"samebit", "dependencies.pth"}
    (folder / "script.py").write_text(SCRIPT.format(model=model))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.check_output(command, cwd=folder, env=variables, text=True).strip()

    assert run(python, "-c", "import samebit; print(samebit.__file__)").startswith(str(packages))
    with start(model) as llm:
        (expected,) = generate(llm, "Hello", SamplingParams(temperature=0))
    assert run(python, "script.py") == str(expected.outputs[0].token_ids)
    assert "run-batch" in run(python.with_name("samebit"), "--help")


def test_a_wheel_built_from_the_source_distribution_runs(tmp_path, tiny):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert "samebit/py.typed" in zipfile.ZipFile(wheel).namelist()
    check_install(wheel, tmp_path, tiny())


def test_an_install_from_a_git_url_runs(tmp_path, tiny):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    check_install(f"git+{ROOT.as_uri()}", tmp_path, tiny())
