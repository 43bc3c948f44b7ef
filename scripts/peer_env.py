"""An environment in .peers/ for packages that the checks drive, and that Samebit does not need."""

import site
import subprocess
import sys
import venv
from pathlib import Path

PEERS = Path(__file__).resolve().parent.parent / ".peers"


def peer_python(name, *requirements):
    """It sees this Python's packages behind its own, so it has this Samebit and this torch."""
    folder = PEERS / name
    python, installed = folder / "bin" / "python", folder / "installed"
    if not python.exists():
        venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "samebit.pth").write_text("".join(lines))
    if not installed.exists() or installed.read_text() != " ".join(requirements):
        print(f"Installing {', '.join(requirements)} into {folder}", file=sys.stderr)
        subprocess.run([python, "-m", "pip", "--quiet", "install", *requirements], check=True)
        installed.write_text(" ".join(requirements))
    return python
