"""Environments for the built wheel and for other people's programs, and a way to cut them off."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from tests.programs import ROOT, run_python

PEERS = ROOT / ".peers"  # environments and converted models, kept from one run to the next

# Each of these programs reports its use, or sends traces, unless it is told not to.
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "NNCF_CI": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
}
OFFLINE = NO_TELEMETRY | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def environment(folder, *requirements, **variables):
    """Returns a Python that has the packages that Samebit depends on, and `requirements`.

    It has neither Samebit nor the tests' packages. `requirements` are arguments of `pip install`,
    which runs with `variables` set, and is skipped if `folder` has them already, unless one is
    `--upgrade`.
    """
    python, links, installed = folder / "venv/bin/python", folder / "links", folder / "installed"
    if not python.exists():
        venv.create(folder / "venv", symlinks=True)
    # The links lie outside the environment, where pip may shadow a package but never removes one.
    shutil.rmtree(links, ignore_errors=True)
    links.mkdir()
    for path in _dependencies():
        (links / path.name).symlink_to(path)
    (packages_of(python) / "dependencies.pth").write_text(str(links))
    has_them = installed.exists() and installed.read_text() == repr(requirements)
    if requirements and (not has_them or "--upgrade" in requirements):
        print(f"Installing {' '.join(map(str, requirements))} into {folder}", file=sys.stderr)
        pip(python, "install", *requirements, **variables)
        installed.write_text(repr(requirements))
    return python


def build(kind, source, folder, *settings):
    """Builds a "wheel" or an "sdist" into `folder`, and returns its path."""
    flags = f"--{kind}", "--no-isolation", "--outdir", folder, *(f"-C{each}" for each in settings)
    run_python("-P", "-m", "build", *flags, source)
    (built,) = Path(folder).glob("*.whl" if kind == "wheel" else "*.tar.gz")
    return built


def install_wheel(python):
    """Installs a wheel of this checkout, built from the objects that scripts/setup compiled."""
    with tempfile.TemporaryDirectory() as folder:
        wheel = build("wheel", ROOT, folder, f"build-dir={sys.prefix}/build")
        pip(python, "install", "--no-deps", "--force-reinstall", wheel)


def packages_of(python):
    (folder,) = python.parent.parent.glob("lib/*/site-packages")
    return folder


def pip(python, *arguments, **variables):
    run_python("-m", "pip", "--python", python, "--quiet", *arguments, variables=variables)


def _dependencies():
    """The files and folders, in site-packages, of all that pyproject.toml requires at run time."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted, seen, paths = [*map(Requirement, project["dependencies"])], set(), set()
    while wanted:
        requirement = wanted.pop()
        for extra in ("", *requirement.extras):
            if (requirement.name, extra) in seen:
                continue
            seen.add((requirement.name, extra))
            found = distribution(requirement.name)
            tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
            paths |= {Path(found.locate_file(top)) for top in tops}
            needs = map(Requirement, found.requires or ())
            wanted += [r for r in needs if not r.marker or r.marker.evaluate({"extra": extra})]
    return paths


def run_without_network(*command, **options):
    """Runs it with loopback as its only network, ends all that it starts, and returns its status.

    This needs Linux, iproute2, and root or user namespaces.
    """
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    with_loopback = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    # unshare ignores SIGTERM. As an exception, the signal makes subprocess kill the namespace.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    return subprocess.run([*unshare, *with_loopback, *command], **options).returncode
