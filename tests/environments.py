"""A Python that has this one's packages, but not its Samebit."""

import site
import venv


def bare_python(folder):
    """Returns the interpreter and its own site-packages, where only Samebit need be installed.

    Folders that a .pth file names are searched last, and their own .pth files are not read. So an
    editable install of Samebit, which would take over every import of it, is left behind.
    """
    venv.create(folder, symlinks=True)
    (packages,) = (folder / "lib").glob("*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "bin" / "python", packages
