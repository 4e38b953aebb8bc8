"""The notebooks that ship with the package."""

from __future__ import annotations

import hashlib
import os
import sys
from functools import cache
from pathlib import Path

from .. import __version__
from ..store.files import writable_folder, write_file

PACKAGE = Path(__file__).parent.parent
NOTEBOOKS = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"


@cache
def code_version() -> str:
    """The version, with a digest that any change to the code, profiles or notebooks moves."""
    digest = hashlib.sha256()
    for folder, pattern in (PACKAGE, "**/*.py"), (PACKAGE, "model/profiles/*.json"), (NOTEBOOKS, "*.ipynb"):
        for path in sorted(folder.glob(pattern), key=Path.as_posix):
            digest.update(path.name.encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{__version__}+{digest.hexdigest()[:12]}"


def copy_notebooks(folder: str | Path) -> Path:
    """Copy those that are missing; one that is there is the user's."""
    target = writable_folder(folder)
    for notebook in NOTEBOOKS.glob("*.ipynb"):
        if not os.path.lexists(target / notebook.name):
            write_file(target / notebook.name, notebook.read_bytes())
    return target


def open_lab(folder: str | Path, arguments: list[str]) -> None:
    """JupyterLab on the start notebook, with this interpreter as its kernel and its own token and loopback defaults."""
    from jupyterlab.labapp import LabApp

    os.chdir(copy_notebooks(folder))
    # Otherwise a `python3` kernel of another environment, which lacks this package, could win.
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    LabApp.launch_instance(["--LabApp.default_url=/lab/tree/start.ipynb", *arguments])
